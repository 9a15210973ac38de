//! Prints a transaction as text: its steps, its history, and what happens next.

use assent_api::{
    history::{HistoryEntry, HistoryEventType},
    view::{StepView, TransactionView},
};
use assent_protocol::{CommitBy, ErrorCode, ParkReason, Reason, State, Timestamp};

use super::terminal::{print_table, truncate_line};

/// Prints the state, the steps, any history, and the next actions of `view`.
pub fn print_transaction(view: &TransactionView) {
    let parked = if view.parked { ", parked" } else { "" };
    let reason_text =
        view.abort_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    print_line!("{}  {}{parked}{reason_text}", view.id, view.state);
    let description =
        view.description.as_ref().map(|text| format!(": {}", truncate_line(text, 200)));
    print_line!(
        "created {} by {}{}\n",
        view.created_at,
        view.caller,
        description.unwrap_or_default()
    );

    let header = ["STEP", "PARTICIPANT", "MODE", "STATE", "OUTPUT OR LAST ERROR"].map(String::from);
    print_table([header].into_iter().chain(view.steps.iter().map(format_step_row)));
    if let Some(history) = &view.history {
        print_line!("");
        print_history(view.created_at, history);
    }
    let next = list_next_actions(view);
    if !next.is_empty() {
        print_line!("\nNext:\n  {}", next.join("\n  "));
    }
}

/// Prints each entry of `history` with its time since `start` and its log lines.
pub fn print_history(start: Timestamp, history: &[HistoryEntry]) {
    print_table(history.iter().flat_map(|entry| {
        let time = format!("  +{:.3}s", entry.at.duration_since(start).as_secs_f64());
        let log_lines = entry.log.iter().flat_map(|log| log.lines());
        let log_lines = log_lines.map(|line| {
            [String::new(), String::new(), format!("  | {}", truncate_line(line, 300))]
        });
        [[time, entry.step.clone().unwrap_or_default(), describe_entry(entry)]]
            .into_iter()
            .chain(log_lines)
    }));
}

/// Returns the table cells of `step`: name, participant, mode, state, and output or last error.
fn format_step_row(step: &StepView) -> [String; 5] {
    let result = match (&step.last_error, step.commit_output.as_ref().or(step.output.as_ref())) {
        (Some(reason), output) if output.is_none() || step.work.is_some() => format_reason(reason),
        (_, output) => output.map(|output| output.as_str().into()).unwrap_or_default(),
    };
    let participant = format!("{} {}", step.participant, step.operation);
    [
        step.name.clone(),
        participant,
        step.mode.to_string(),
        step.state.to_string(),
        truncate_line(&result, 120),
    ]
}

/// Formats `reason` as one line, prefixed with its code unless the adapter reported it.
pub fn format_reason(reason: &Reason) -> String {
    match reason.code {
        ErrorCode::Adapter => truncate_line(&reason.message, 300),
        code => format!("{code}: {}", truncate_line(&reason.message, 300)),
    }
}

/// Describes the event in `entry` in one line.
fn describe_entry(entry: &HistoryEntry) -> String {
    let phase = entry.phase.map(|phase| phase.to_string()).unwrap_or_default();
    let detail = entry.detail.as_deref().unwrap_or_default();
    let reason_text = entry
        .reason
        .as_ref()
        .map(|reason| format!(": {}", format_reason(reason)))
        .unwrap_or_default();
    match (entry.event, entry.until) {
        (HistoryEventType::Attempted, _) => {
            format!("→ {phase}, attempt {}", entry.attempt.unwrap_or(1))
        }
        (HistoryEventType::Asked, _) => format!("→ did {phase} happen?"),
        (HistoryEventType::Answered, _) => format!("← {detail}{reason_text}"),
        (HistoryEventType::Cleared, _) => {
            "it can no longer happen, so that answer is accepted".into()
        }
        (_, Some(until)) => format!("pause for {:.1?}", until.duration_since(entry.at)),
        (HistoryEventType::Unbound, _) => format!("cannot run{reason_text}"),
        (HistoryEventType::Dropped, _) => "had no effect, so there is nothing to undo".into(),
        (HistoryEventType::Prepared, _) => "every voting step has succeeded".into(),
        (HistoryEventType::CommitAsked, _) => "the caller asked to commit".into(),
        (HistoryEventType::DecidedCommit, _) => "decided: commit".into(),
        (HistoryEventType::DecidedAbort, _) => format!("decided: abort, because {detail}"),
        (HistoryEventType::Waiting, _) => format!("waits: {}", truncate_line(detail, 400)),
        (HistoryEventType::Repaired, _) => format!("repaired: {}", truncate_line(detail, 400)),
        (HistoryEventType::Locked, _) => "has its locks".into(),
        (HistoryEventType::Recovered, _) => "the host restarted".into(),
        (HistoryEventType::Restored, _) => {
            "the store has lost writes, so more may have happened".into()
        }
        (HistoryEventType::Surveyed, _) => format!("asked its participants: {detail}"),
        (HistoryEventType::Adopted, _) => format!("{phase} had been applied"),
        (HistoryEventType::Doubted, _) => format!("{phase} may have been sent already"),
        (HistoryEventType::Finished, _) => detail.into(),
        (event, _) => format!("{event} {detail}"),
    }
}

/// Returns lines that say what the engine will do next with `view`, and what an operator can do.
fn list_next_actions(view: &TransactionView) -> Vec<String> {
    let mut next = Vec::new();
    for step in &view.steps {
        if step.parked_reason == Some(ParkReason::DecisionLost) {
            next.push("it is parked, because no participant reveals its lost decision".into());
            next.push(format!(
                "  find out what its caller was told, then run `assent tx commit {0}` or `assent tx rollback {0}`",
                view.id
            ));
        }
        let Some(work) = &step.work else { continue };
        let when = work.next_at.map(|at| format!(" at {at}")).unwrap_or_default();
        let action = match work.next.as_str() {
            "answer" => "a call is in flight".into(),
            "resolve" => format!("asks whether attempt {} happened{when}", work.attempts.max(1)),
            "lock" => "starts once it has its locks".into(),
            "operator" => "waits for an operator".into(),
            phase => format!("tries {phase}{when}"),
        };
        let parked = step.parked_reason.map_or("", |reason| match reason {
            ParkReason::Refused => "; parked, because a required call was refused",
            ParkReason::DecisionLost => ", once the transaction is decided",
            ParkReason::LockHeld => "; parked, because it is overdue",
            ParkReason::RetriesExhausted => "; parked, because it keeps failing",
            ParkReason::CannotTell => "; parked, because the adapter cannot tell what happened",
            ParkReason::ParticipantRemoved => {
                "; parked until its participant is back in the config"
            }
        });
        next.push(format!("{}: {action}{parked}", step.name));
        next.extend(
            step.input
                .iter()
                .map(|input| format!("  its input is {}", truncate_line(input.as_str(), 400))),
        );
        let commands = match step.parked_reason {
            Some(ParkReason::CannotTell) => "`assent tx mark-applied` or `mark-not-applied`",
            Some(ParkReason::Refused | ParkReason::RetriesExhausted) => {
                "`assent tx retry`, `amend`, `move` or `mark-applied`"
            }
            _ => continue,
        };
        next.push(format!("  to repair it, see {commands}"));
    }
    let waiting = view.waiting.iter().filter(|_| !view.state.is_final());
    next.extend(
        waiting.map(|reason_text| format!("it waits: {}", truncate_line(reason_text, 400))),
    );
    if next.is_empty() && view.state == State::Prepared && view.commit == CommitBy::Manual {
        next.push(format!("`assent tx commit {0}` or `assent tx rollback {0}`", view.id));
    }
    next.extend(view.deadline.map(|at| format!("it times out at {at}, if it can still be undone")));
    next
}
