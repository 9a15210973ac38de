//! `builtin:http`: one HTTP request for each phase of a step.
//!
//! `settings` routes each phase, `request` builds the request and `reply` interprets the
//! response; `dtm` implements the DTM dialect. The input is parsed only when a path placeholder
//! refers to it. The manual is `docs/shipped-adapters.md`.

mod describe;
mod dtm;
mod path;
mod reply;
mod request;
mod settings;
#[cfg(test)]
mod tests;

use assent_adapter::{Adapter, Call, Description, Outcome, Resolution, Result};

use crate::settings::{Dialect, Settings};

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

impl Adapter for Settings {
    /// Lists the configured operations and required capabilities, and reports invalid settings.
    fn describe(&self) -> Description {
        describe::describe(self)
    }

    /// Sends the HTTP request for the phase of `call`, and interprets the reply in `dialect`.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        let route = self.get_route(&call.operation, call.phase);
        let response = self.auth.send(request::build_phase_request(self, route, call)?)?;
        Ok(match self.dialect {
            Dialect::Assent => reply::interpret_reply(route, call, &response),
            Dialect::Dtm => dtm::interpret_reply(route, call, &response),
        })
    }

    /// Sends the route's status request, to find out whether the phase of `call` was applied.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        let route = self.get_route(&call.operation, call.phase);
        let response = self.auth.send(request::build_status_request(self, route, call)?)?;
        Ok(reply::interpret_status_reply(&response))
    }
}

assent_adapter::export!(Settings);
