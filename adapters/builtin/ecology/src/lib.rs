//! `builtin:ecology`: approvals in Weaver e-cology 9.
//!
//! A submit names no node and has no idempotency key, so a repeat could also approve the next
//! node. Each remark therefore contains a marker. `decision` finds the log row with that marker,
//! and `progress` builds the output from it. `session` authenticates, and `workflow` reads a
//! request. The manual is `docs/bpm.md`.

mod decision;
mod id;
mod log;
mod progress;
mod server_key;
mod session;
mod settings;
#[cfg(test)]
mod tests;
mod workflow;

use std::time::Duration;

use assent_adapter::{Call, Description, Json, Outcome, Resolution, Result, http, json};
use builtin_bpm::{BpmAdapter, BpmEngine, Verdict};
use serde::Deserialize;

use crate::decision::Decision;
use crate::id::Id;
use crate::settings::Settings;
use crate::workflow::{Workflow, list_pending_users};

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

impl BpmEngine for Settings {
    /// A submit runs the node's actions, which often call other systems, before it is logged.
    const MINIMUM_SETTLE: Duration = Duration::from_mins(5);

    /// Requests the secret, the token cache and the base URL, and validates `app_id` and `url`.
    fn build_description(&self) -> Description {
        let description = Description::new().needs_secret(&self.secret).needs_cache().reusable();
        let description = match http::header_problem("appid", &self.app_id) {
            Some(problem) => description.problem(format!("app_id: {problem}")),
            None => description,
        };
        builtin_bpm::describe_base_url(description, &self.url)
    }

    /// Returns `ecology URL ID`, or `None` if `request_id` is not a valid id.
    fn build_lock_key(&self, request_id: Json) -> Option<String> {
        let request_id = Id::from_json(&request_id)?;
        Some(format!("ecology {} {request_id}", self.build_url("").to_ascii_lowercase()))
    }

    /// Submits or rejects the e-cology workflow request in `call`, according to `verdict`.
    fn perform_decision(&self, call: &Call, verdict: Verdict) -> Result<Outcome> {
        Decision::new(self, call, verdict)?.perform()
    }

    /// Asks e-cology whether an earlier attempt of `call` applied `verdict`.
    fn resolve_decision(&self, call: &Call, verdict: Verdict) -> Result<Resolution> {
        Decision::new(self, call, verdict)?.resolve()
    }

    /// Reads the status and current operators of the workflow request in the input of `call`.
    fn read_reviewers(&self, call: &Call) -> Result<Outcome> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Input {
            request_id: Id,
            user: Option<Id>,
        }
        let input: Input = call.input()?;
        let user = self.get_acting_user(call, input.user)?;
        let workflow = Workflow::new(self, call, input.request_id, user);
        let status = workflow.get_status(workflow.lookup_user())?;
        let is_archived = status.is_archived();
        let operators = workflow.list_operators()?;
        let current = operators.iter().rfind(|operator| {
            if is_archived { operator.is_in_archive() } else { operator.is_pending() }
        });
        let reviewers = if is_archived { Vec::new() } else { list_pending_users(&operators, None) };
        let node = current.and_then(|operator| operator.node).unwrap_or(status.user_node);
        Ok(Outcome::applied(json!({"ended": is_archived, "node": node, "reviewers": reviewers})))
    }
}

assent_adapter::export!(BpmAdapter<Settings>);
