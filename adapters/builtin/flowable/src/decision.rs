//! `approve` and `reject`: completes one task, and builds the output from the history.
//!
//! The output describes this decision's effect, however late it is read. The process's current
//! state cannot be used for that, because a later approval may have ended the process.

use std::collections::BTreeMap;

use assent_adapter::http::Request;
use assent_adapter::{Call, Error, Json, Outcome, Resolution, Result, Value, encode, json};
use builtin_bpm::Verdict;
use serde::Deserialize;

use crate::history::{self, History, LAST_STEP_VARIABLE, STEP_VARIABLE};
use crate::id::Id;
use crate::number;
use crate::process::Process;
use crate::settings::Settings;

/// The engine's message for an optimistic locking failure, which rolls the request back.
const OPTIMISTIC_LOCK_MESSAGE: &str = "was updated by another transaction concurrently";

/// The input of `approve` and `reject`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    /// The process instance id.
    request_id: Id,
    user: Option<Id>,
    /// The `taskDefinitionKey` that selects one of the user's open tasks.
    node: Option<Id>,
    remark: Option<String>,
    /// Process variables to set.
    #[serde(default)]
    fields: BTreeMap<String, Value>,
}

/// One `approve` or `reject` step on one process instance.
pub struct Decision<'a> {
    process: Process<'a>,
    verdict: Verdict,
    input: Input,
    user: String,
    /// Identifies the step in variables: `{transaction}/{step}`.
    marker: String,
}

impl<'a> Decision<'a> {
    /// Parses the input of `call`. Refuses reserved field names and numbers that would be rounded.
    pub fn new(settings: &'a Settings, call: &'a Call, verdict: Verdict) -> Result<Self> {
        let input: Input = call.input()?;
        let is_reserved = |name: &&String| {
            **name == settings.verdict_variable || history::is_marker_variable(name)
        };
        if let Some(name) = input.fields.keys().find(is_reserved) {
            return Err(Error::refused(format!("bad input: fields.{name} is set by the adapter")));
        }
        let mut fields = input.fields.iter();
        if let Some((name, _)) = fields.find(|(_, value)| number::has_inexact_number(value)) {
            return Err(Error::refused(format!(
                "bad input: fields.{name} has a number that the engine would round to a binary \
                 float; pass it as a string"
            )));
        }
        Ok(Self {
            process: Process { settings, call, id: input.request_id.clone() },
            verdict,
            user: settings.get_acting_user(call, input.user.as_ref())?,
            marker: format!("{}/{}", call.transaction, call.step),
            input,
        })
    }

    /// Completes the user's task unless the history already has this step's completion.
    pub fn perform(&self) -> Result<Outcome> {
        let Process { settings, call, .. } = self.process;
        // Select the task before reading the history. If an earlier attempt takes effect in
        // between, the history shows it; if it takes effect later, both name the same task.
        let task_id = self.select_open_task();
        let mut history = History::fetch(&self.process)?;
        if let Some(output) = self.find_output(history.as_ref())? {
            return Ok(Outcome::applied(output));
        }
        let task_id = task_id?;
        if !history.as_ref().is_some_and(History::has_last_step_variable) {
            self.create_last_step_variable()?;
            history = History::fetch(&self.process)?;
        }
        // Without the history, the outcome of a completion could not be read.
        let Some(history) = history.filter(|history| history.can_record_completion(&task_id))
        else {
            return Ok(Outcome::retry(format!(
                "the history does not show task {task_id} and its process variables; set the \
                 engine's history level to `audit` or `full`"
            )));
        };
        let url = settings.build_url(&format!("runtime/tasks/{}", encode::segment(&task_id)?));
        let completion = self.build_completion(history.build_record(&task_id));
        let response = settings.send(call, Request::post(url).json(completion))?;
        let exception = response.output().pointer("/exception").map(Json::into_string);
        let is_from_engine = exception.is_some();
        let delay = response.retry_after();
        Ok(match response.status {
            200 => match self.find_output(History::fetch(&self.process)?.as_ref())? {
                Some(output) => Outcome::applied(output),
                None => Outcome::unknown(format!(
                    "task {task_id} was completed, but the history does not show it"
                )),
            },
            // After a 404 someone else has completed the task, and a retry could take the next.
            400 | 404 if is_from_engine => Outcome::refused(response.summary()),
            // Flowable documents these as permanent. A 403 without the engine's error body
            // comes from authentication, which an operator can correct.
            403 | 405 | 415 if is_from_engine || response.status != 403 => {
                Outcome::rejected(response.summary()).with_retry_delay(delay)
            }
            401 | 403 | 404 | 429 => Outcome::retry_after(response.summary(), delay),
            409 if is_from_engine => Outcome::retry_after(response.summary(), delay),
            500 if exception.is_some_and(|text| text.contains(OPTIMISTIC_LOCK_MESSAGE)) => {
                Outcome::retry_after(response.summary(), delay).with_participant_available(true)
            }
            _ => Outcome::unknown_after(response.summary(), delay),
        })
    }

    /// Determines from the history and the runtime variables whether the completion took effect.
    pub fn resolve(&self) -> Result<Resolution> {
        let history = History::fetch(&self.process)?;
        if let Some(output) = self.find_output(history.as_ref())? {
            return Ok(Resolution::applied(output));
        }
        if history.as_ref().is_some_and(History::has_ended) {
            return Ok(Resolution::NotApplied);
        }
        // An asynchronous history can lag by any time, and a history can be off or deleted.
        let record_name = history::build_record_name(&self.marker);
        match self.process.get_runtime_variables()? {
            Some(variables) if variables.get_text(&record_name).is_none() => {
                Ok(Resolution::NotApplied)
            }
            None if history.is_none() => Err(self.process.build_missing_error()),
            _ => Err(Error::retry("the history lags behind the process instance")),
        }
    }

    /// Returns the id of the user's open task, at the input's `node` if set. Refuses unless
    /// exactly one task matches.
    fn select_open_task(&self) -> Result<String> {
        let mut tasks = self.process.list_open_tasks(&self.user)?;
        let node = self.input.node.as_ref().map(|Id(node)| node);
        tasks.retain(|task| node.is_none_or(|node| task.node == *node));
        let user = &self.user;
        let node_suffix = node.map(|node| format!(" at {node}")).unwrap_or_default();
        match &tasks[..] {
            [task] => Ok(task.id.clone()),
            [] => {
                Err(Error::refused(format!("{user} has no open task{node_suffix} in this process")))
            }
            _ => Err(Error::refused(format!(
                "{user} has several open tasks{node_suffix}; give `node`"
            ))),
        }
    }

    /// Creates `LAST_STEP_VARIABLE` if it is missing, which shows whether the history keeps
    /// variables. Updates of its row conflict, so it also orders the completions that the lock
    /// does not cover, such as another installation's.
    fn create_last_step_variable(&self) -> Result<()> {
        let Process { settings, call, id: Id(id) } = &self.process;
        let path = format!("runtime/process-instances/{}/variables", encode::segment(id)?);
        let variables = json!([{"name": LAST_STEP_VARIABLE, "value": "none"}]);
        let request = Request::post(settings.build_url(&path)).json(variables).has_effect(false);
        let response = settings.send(call, request)?;
        match response.status {
            201 | 409 => Ok(()),
            _ => Err(Error::retry_after(response.summary(), response.retry_after())),
        }
    }

    /// Builds the body that completes the task. `record` is the step's record variable's value.
    fn build_completion(&self, record: String) -> Value {
        let local = |name, value: &str| json!({"name": name, "value": value, "scope": "local"});
        let global = |name: &str, value| json!({"name": name, "value": value, "scope": "global"});
        let mut variables = vec![
            local(STEP_VARIABLE, &self.marker),
            local("assentUser", &self.user),
            global(LAST_STEP_VARIABLE, json!(self.marker)),
            global(&history::build_record_name(&self.marker), json!(record)),
            global(
                &self.process.settings.verdict_variable,
                json!(self.verdict == Verdict::Approve),
            ),
        ];
        variables.extend(self.input.remark.iter().map(|remark| local("remark", remark)));
        variables.extend(self.input.fields.iter().map(|(name, value)| global(name, value.clone())));
        json!({"action": "complete", "variables": variables})
    }

    /// Returns the step's output, or `None` if `history` does not have this decision.
    fn find_output(&self, history: Option<&History>) -> Result<Option<Json>> {
        history.map_or(Ok(None), |history| {
            history.build_output(&self.process, &self.marker, self.verdict)
        })
    }
}
