//! Finds the marker variables of a completion in the history, and builds the step's output.

use assent_adapter::{Error, Json, Result};
use builtin_bpm::{DecisionOutput, Verdict};

use crate::instant::Instant;
use crate::process::{Instance, Process, Task};

/// A task variable: the step that completed it. Flowable 6.5 and older put it on the process.
pub const STEP_VARIABLE: &str = "assentStep";
/// A process variable: the last step to complete a task. Timestamps cannot order two
/// parallel tasks that end in one millisecond.
pub const LAST_STEP_VARIABLE: &str = "assentLastStep";
/// Followed by a step's marker, names the process variable that holds its [`CompletionRecord`].
const RECORD_PREFIX: &str = "assentStep:";

/// Whether the variable `name` is reserved for the adapter's markers.
pub fn is_marker_variable(name: &str) -> bool {
    [STEP_VARIABLE, LAST_STEP_VARIABLE].contains(&name) || name.starts_with(RECORD_PREFIX)
}

/// Returns the name of the record variable of the step with `marker`.
pub fn build_record_name(marker: &str) -> String {
    format!("{RECORD_PREFIX}{marker}")
}

/// One completion, stored as `{earlier_completion_count}:{task_id}`.
struct CompletionRecord {
    /// Orders completions without the clocks of the engine's nodes, which can disagree.
    earlier_completion_count: usize,
    task_id: String,
}

impl CompletionRecord {
    fn parse(text: String) -> Option<Self> {
        let (count, task_id) = text.split_once(':')?;
        Some(Self { earlier_completion_count: count.parse().ok()?, task_id: task_id.to_owned() })
    }
}

/// The historic process instance and its tasks.
pub struct History {
    instance: Instance,
    tasks: Vec<Task>,
}

impl History {
    /// Fetches the history of `process`. Returns `None` if it has no such instance.
    pub fn fetch(process: &Process) -> Result<Option<Self>> {
        // Read the instance first, so that the tasks include every change that it reflects.
        let Some(instance) = process.fetch_instance()? else { return Ok(None) };
        Ok(Some(Self { instance, tasks: process.list_tasks()? }))
    }

    /// Whether the process instance has ended.
    pub fn has_ended(&self) -> bool {
        self.instance.end_time.is_some()
    }

    /// Whether the history shows `LAST_STEP_VARIABLE`.
    pub fn has_last_step_variable(&self) -> bool {
        self.instance.variables.get_text(LAST_STEP_VARIABLE).is_some()
    }

    /// Whether the history keeps tasks and variables, and has caught up with `task_id`.
    pub fn can_record_completion(&self, task_id: &str) -> bool {
        self.has_last_step_variable() && self.tasks.iter().any(|task| task.id == task_id)
    }

    /// The value of the record variable for a completion of `task_id` now.
    pub fn build_record(&self, task_id: &str) -> String {
        format!("{}:{task_id}", self.tasks.iter().filter(|task| is_completed(task)).count())
    }

    /// The output of the step with `marker`, or `None` if it has completed no task.
    pub fn build_output(
        &self,
        process: &Process,
        marker: &str,
        verdict: Verdict,
    ) -> Result<Option<Json>> {
        let Self { instance, tasks } = self;
        let record = self.find_record(marker);
        let Some(own_task) = self.find_task(marker) else {
            return record.map_or(Ok(None), |CompletionRecord { task_id, .. }| {
                Err(Error::refused(format!("the history has lost the completed task {task_id}")))
            });
        };
        let own_end = own_task.end_time.ok_or_else(|| {
            Error::retry(format!("the history does not show the end of task {} yet", own_task.id))
        })?;
        let mut others: Vec<_> = tasks.iter().filter(|task| task.id != own_task.id).collect();
        let earlier_count = record.map(|record| record.earlier_completion_count);
        if earlier_count == Some(others.iter().filter(|task| is_completed(task)).count()) {
            // No task was completed after this one, whatever the timestamps say.
            others.retain(|task| !is_completed(task));
        }
        let next_tasks = list_tasks_open_after(own_end, &others);

        let is_approval = verdict == Verdict::Approve;
        if is_approval
            && next_tasks.is_empty()
            && !self.has_ended()
            && !self.has_later_record(earlier_count)
        {
            // An asynchronous activity is still running. "Not finished" would be final.
            return Err(Error::retry("the process has neither ended nor reached another task"));
        }
        let last_marker = instance.variables.get_text(LAST_STEP_VARIABLE);
        let last_task_id = last_marker.and_then(|marker| Some(&self.find_task(&marker)?.id));
        let rank = |task: &Task| (Some(&task.id) == last_task_id, task.id.clone());
        let mut tied =
            others.iter().filter(|task| is_completed(task) && task.end_time == Some(own_end));
        let is_last = next_tasks.is_empty()
            && !self.has_later_record(earlier_count)
            && tied.all(|task| rank(task) < rank(own_task));
        let finished = is_approval && is_last && instance.delete_reason.is_none();
        let output = DecisionOutput {
            finished,
            next_reviewers: process.list_reviewers(&next_tasks)?,
            node: Some(&own_task.node),
            next_node: next_tasks
                .first()
                .map(|task| &task.node)
                .or(instance.end_activity_id.as_ref()),
            record: &own_task.id,
        };
        Ok(Some(output.to_json()))
    }

    /// Returns the record of the step with `marker`, or `None` if the instance has none.
    fn find_record(&self, marker: &str) -> Option<CompletionRecord> {
        self.instance
            .variables
            .get_text(&build_record_name(marker))
            .and_then(CompletionRecord::parse)
    }

    /// Returns the task that the step with `marker` completed. The task's own variable identifies
    /// a completion that took effect after the instance was read.
    fn find_task(&self, marker: &str) -> Option<&Task> {
        let task_id = self.find_record(marker).map(|record| record.task_id);
        self.tasks.iter().find(|task| {
            Some(&task.id) == task_id.as_ref()
                || task.variables.get_text(STEP_VARIABLE).as_deref() == Some(marker)
        })
    }

    /// Whether another step's completion followed more than `earlier_count` others.
    fn has_later_record(&self, earlier_count: Option<usize>) -> bool {
        let records = self.instance.variables.list_with_prefix(RECORD_PREFIX);
        let mut counts = records
            .filter_map(CompletionRecord::parse)
            .map(|record| record.earlier_completion_count);
        earlier_count.is_some_and(|own_count| counts.any(|count| count > own_count))
    }
}

/// Whether `task` has ended and was not cancelled.
fn is_completed(task: &Task) -> bool {
    task.end_time.is_some() && task.delete_reason.is_none()
}

/// Returns the tasks in `others` that were open between `completion` and the next completion.
fn list_tasks_open_after<'t>(completion: Instant, others: &[&'t Task]) -> Vec<&'t Task> {
    let is_open_after = |task: &&Task| match task.end_time {
        _ if task.start_time >= completion => true,
        // A cancelled parallel task has no reviewer.
        Some(end) => end > completion && task.delete_reason.is_none(),
        None => true,
    };
    let mut tasks: Vec<_> = others.iter().copied().filter(is_open_after).collect();
    if let Some(next_end) = tasks.iter().filter_map(|task| task.end_time).min() {
        tasks.retain(|task| task.start_time < next_end || task.end_time == Some(next_end));
    }
    tasks
}
