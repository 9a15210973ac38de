//! The participant's `settings` table.

use assent_adapter::auth::Auth;
use assent_adapter::http::{Request, Response};
use assent_adapter::{Call, Result};
use serde::Deserialize;

use crate::id::Id;

/// The settings of one Flowable participant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub url: String,
    #[serde(default)]
    pub auth: Auth,
    /// The process variable that is set to `true` by `approve` and to `false` by `reject`.
    #[serde(default = "default_verdict_variable")]
    pub verdict_variable: String,
    /// Whether a step's input may name the acting user.
    #[serde(default)]
    user_in_input: bool,
}

fn default_verdict_variable() -> String {
    "approved".to_owned()
}

impl Settings {
    /// Appends `/` and `path` to the base URL.
    pub fn build_url(&self, path: &str) -> String {
        format!("{}/{path}", self.url.trim_end_matches('/'))
    }

    /// Sends `request` with the credentials and the `traceparent` of `call`.
    pub fn send(&self, call: &Call, request: Request) -> Result<Response> {
        let request = request.header("accept", "application/json");
        self.auth.send(request.header("traceparent", &call.traceparent))
    }

    /// Returns `input_user` if the settings allow it, or else the user in the context of `call`.
    pub fn get_acting_user(&self, call: &Call, input_user: Option<&Id>) -> Result<String> {
        let input_user = input_user.map(|Id(user)| user.clone());
        let context = call.context.as_deref().filter(|context| !context.is_empty());
        builtin_bpm::select_acting_user(input_user, self.user_in_input, context, |user| {
            Some(user.to_owned())
        })
    }
}
