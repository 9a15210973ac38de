//! `builtin:grpc`: one unary call of `participant.proto` for each phase of a step.
//!
//! `unary` makes the call, `messages` converts it to and from the SDK's types, and
//! `protobuf` declares the messages. The manual is `docs/shipped-adapters.md`.

mod messages;
mod protobuf;
#[cfg(test)]
mod tests;
mod unary;

use std::collections::BTreeMap;

use assent_adapter::auth::Auth;
use assent_adapter::{Adapter, Call, Description, Operation, Outcome, Phase, Resolution};
use assent_adapter::{Result, http};
use serde::Deserialize;

use crate::unary::{FailureKind, Reply};

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// The settings of one gRPC participant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `url` and `idempotent`")]
struct Settings {
    url: String,
    /// Required. It is an `Option` so that `describe` can give a more helpful error than serde.
    idempotent: Option<bool>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    auth: Auth,
}

impl Adapter for Settings {
    /// Accepts any operation, requests `url` and what `auth` needs, and reports invalid settings.
    fn describe(&self) -> Description {
        let idempotent = Phase::ALL.into_iter().filter(|_| self.idempotent == Some(true));
        let description = Description::new().operation(Operation::any().idempotent(idempotent));
        let mut description = self.auth.describe(description.reusable());
        let query = self.url.contains('?').then_some("must not have a query");
        description = match http::url_problem(&self.url).or(query) {
            Some(problem) => description.problem(format!("url: {problem}")),
            None => description.needs_url(&self.url),
        };
        if self.idempotent.is_none() {
            description = description.problem(
                "idempotent: has no default; set it to true only if the service absorbs a repeated \
                 call and a compensation blocks a late action, and otherwise to false",
            );
        }
        for (name, value) in &self.headers {
            let reserved = unary::is_reserved(name).then_some("is set for each call; remove it");
            if let Some(problem) = reserved.or_else(|| http::header_problem(name, value)) {
                description = description.problem(format!("headers.{name}: {problem}"));
            }
        }
        description
    }

    /// Calls the participant's gRPC method for `call.phase`, and maps its reply to an outcome.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        let method = match call.phase {
            Phase::Prepare => "Prepare",
            Phase::Commit => "Commit",
            Phase::Compensate => "Compensate",
        };
        Ok(match self.call_method(method, call)? {
            Reply::Message { message, delay } => messages::decode_outcome(&message, delay)
                .unwrap_or_else(|| {
                    Outcome::unknown_after("the reply is not a valid Outcome", delay)
                }),
            Reply::Failed { kind, reason, delay, is_available } => {
                let outcome = match kind {
                    FailureKind::NoSuchMethod | FailureKind::Denied => {
                        Outcome::retry_after(reason, delay)
                    }
                    FailureKind::InvalidRequest => {
                        Outcome::rejected(reason).with_retry_delay(delay)
                    }
                    FailureKind::Indeterminate => Outcome::unknown_after(reason, delay),
                };
                match is_available {
                    Some(is_available) => outcome.with_participant_available(is_available),
                    None => outcome,
                }
            }
        })
    }

    /// Calls the participant's `Resolve` method. Returns `CannotTell` if it has no such method.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        Ok(match self.call_method("Resolve", call)? {
            Reply::Message { message, delay } => messages::decode_resolution(&message, delay)
                .unwrap_or_else(|| Resolution::cannot_tell("the reply is not a valid Resolution")),
            Reply::Failed { kind: FailureKind::NoSuchMethod, reason, .. } => {
                Resolution::cannot_tell(reason)
            }
            Reply::Failed { reason, delay, is_available: Some(is_available), .. } => {
                Resolution::retry_after(reason, delay).with_participant_available(is_available)
            }
            Reply::Failed { reason, delay, .. } => Resolution::retry_after(reason, delay),
        })
    }
}

impl Settings {
    /// Sends `call` to the `Participant` service's `method`, at the step's endpoint or `url`.
    fn call_method(&self, method: &str, call: &Call) -> Result<Reply> {
        let base = call.endpoint_url.as_deref().unwrap_or(&self.url);
        let base = base.split(['?', '#']).next().unwrap_or(base).trim_end_matches('/');
        let url = [base, "/assent.participant.v1.Participant/", method].concat();
        let mut request = unary::build_request(url, &messages::encode_call(call));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        unary::send(request.header("traceparent", &call.traceparent), &self.auth)
    }
}

assent_adapter::export!(Settings);
