//! The secrets capability.

use std::sync::Arc;

use assent_capabilities::Grants;

use crate::bindings::secrets::Host;

impl Host for Arc<Grants> {
    /// Returns the secret `name`, and registers its value for redaction.
    /// The inner error means that it is not granted or cannot be read.
    fn get(&mut self, name: String) -> wasmtime::Result<Result<String, String>> {
        let Some(secret) = self.secrets.get(&name) else {
            return Ok(Err(format!(
                "the secret {name:?} is not granted; add it to participants.{}.secrets",
                self.participant
            )));
        };
        let value = secret.get().inspect(|value| self.egress.register_secret(value));
        Ok(value.map(|value| value.to_string()))
    }
}
