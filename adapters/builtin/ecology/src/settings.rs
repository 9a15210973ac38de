//! The participant's `settings` table.

use assent_adapter::{Call, Result};
use serde::Deserialize;

use crate::id::Id;
use crate::server_key::ServerKey;

/// The settings of one e-cology participant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub url: String,
    pub app_id: String,
    pub public_key: ServerKey,
    /// The name of the secret that holds the application secret.
    pub secret: String,
    /// The user who reads the log and the operators. Defaults to the acting user.
    pub lookup_user: Option<Id>,
    /// Whether a step's input may name the acting user.
    #[serde(default)]
    user_in_input: bool,
}

impl Settings {
    /// Appends `path`, which starts with `/`, to the base URL.
    pub fn build_url(&self, path: &str) -> String {
        format!("{}{path}", self.url.trim_end_matches('/'))
    }

    /// Returns the cache key for `subject`. It includes the URL and app id, because open
    /// transactions keep older settings but share the cache.
    pub fn build_cache_key(&self, subject: &str) -> String {
        format!("{} {} {subject}", self.url, self.app_id)
    }

    /// Returns `input_user` if the settings allow it, or else the user in the context of `call`.
    pub fn get_acting_user(&self, call: &Call, input_user: Option<Id>) -> Result<Id> {
        let context = call.context.as_deref();
        builtin_bpm::select_acting_user(input_user, self.user_in_input, context, Id::parse)
    }
}
