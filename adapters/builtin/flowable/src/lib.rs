//! `builtin:flowable`: approvals in Flowable, through its REST API.
//!
//! A completion sets a process variable that names its step and its task, and `history` builds
//! the output from that task. `decision` completes a task, and `process` reads an instance.
//! The manual is `docs/bpm.md`.

mod decision;
mod history;
mod id;
mod instant;
mod number;
mod process;
mod settings;
#[cfg(test)]
mod tests;

use std::time::Duration;

use assent_adapter::{Call, Description, Json, Outcome, Resolution, Result, json};
use builtin_bpm::{BpmAdapter, BpmEngine, Verdict};
use serde::Deserialize;

use crate::decision::Decision;
use crate::id::Id;
use crate::process::Process;
use crate::settings::Settings;

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

impl BpmEngine for Settings {
    /// A completion runs every synchronous service task that follows, in one transaction.
    const MINIMUM_SETTLE: Duration = Duration::from_mins(2);

    /// Requests the base URL and what `auth` needs, and validates both.
    fn build_description(&self) -> Description {
        let description = self.auth.describe(Description::new().reusable());
        builtin_bpm::describe_base_url(description, &self.url)
    }

    /// Returns `flowable URL ID`, or `None` if `request_id` is not a valid process instance id.
    fn build_lock_key(&self, request_id: Json) -> Option<String> {
        let Id(instance_id) = Id::try_from(request_id).ok()?;
        Some(format!("flowable {} {instance_id}", self.build_url("").to_ascii_lowercase()))
    }

    /// Applies `verdict` to the task of the Flowable process instance in `call`.
    fn perform_decision(&self, call: &Call, verdict: Verdict) -> Result<Outcome> {
        Decision::new(self, call, verdict)?.perform()
    }

    /// Asks Flowable whether an earlier attempt of `call` applied `verdict`.
    fn resolve_decision(&self, call: &Call, verdict: Verdict) -> Result<Resolution> {
        Decision::new(self, call, verdict)?.resolve()
    }

    /// Reads whether the process instance in the input of `call` has ended, and its open tasks.
    fn read_reviewers(&self, call: &Call) -> Result<Outcome> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Input {
            request_id: Id,
        }
        let Input { request_id } = call.input()?;
        let process = Process { settings: self, call, id: request_id };
        let instance = process.fetch_instance()?.ok_or_else(|| process.build_missing_error())?;
        let tasks = process.list_tasks()?;
        let open_tasks: Vec<_> = tasks.iter().filter(|task| task.end_time.is_none()).collect();
        Ok(Outcome::applied(json!({
            "ended": instance.end_time.is_some(),
            "node": open_tasks.first().map(|task| &task.node).or(instance.end_activity_id.as_ref()),
            "reviewers": process.list_reviewers(&open_tasks)?,
        })))
    }
}

assent_adapter::export!(BpmAdapter<Settings>);
