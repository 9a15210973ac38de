//! Infers from a scenario's result which of the adapter's declarations is false.

use assent_api::history::HistoryEventType;
use assent_protocol::{ParkReason, State};

use super::{
    effect::Effect,
    fault_injector::{Fault, FaultKind},
    scenario::{Scenario, ScenarioResult},
};

/// The outcome of one check, with the explanation to print.
pub enum Verdict {
    Passed(String),
    /// Nothing was applied twice, but only because the host parked the step for an operator.
    Parked(String),
    Failed(String),
}

/// Describes how `result` differs from the outcome that `scenario` requested. `None` if it matches.
pub fn describe_wrong_outcome(scenario: Scenario, result: &ScenarioResult) -> Option<String> {
    let view = &result.view;
    let expected = if scenario.commit { State::Committed } else { State::RolledBack };
    let step = &view.steps[0];
    if view.state != expected {
        Some(format!("it should have ended {expected}, and is {}", view.state))
    } else if scenario.fault.is_none() && step.output.is_none() {
        Some("its first phase did not succeed".into())
    } else {
        None
    }
}

/// Returns the verdict on the `result` of `scenario`, which must have a fault. `baseline` is the
/// effect of the same scenario without the fault.
pub fn evaluate_scenario(
    scenario: Scenario,
    result: &ScenarioResult,
    baseline: &Effect,
) -> Verdict {
    let Fault { phase, kind, .. } =
        scenario.fault.expect("only scenarios with a fault are evaluated");
    let effect = &result.effect;
    if let Some(reason) = &result.mismatch {
        return Verdict::Failed(reason.clone());
    }
    if result.view.steps[0].parked_reason == Some(ParkReason::CannotTell) {
        return Verdict::Parked("`resolve` cannot tell what happened".into());
    }
    let wrong_outcome = describe_wrong_outcome(scenario, result);
    if wrong_outcome.is_none()
        && (effect == baseline || (kind == FaultKind::RequestDelayed && effect.is_empty()))
    {
        return Verdict::Passed(effect.to_string());
    }

    let history = result.view.history.iter().flatten();
    let answers: Vec<_> = (history
        .filter(|entry| entry.event == HistoryEventType::Answered && entry.phase == Some(phase)))
    .filter_map(|entry| entry.detail.as_deref())
    .collect();
    let idempotent = result.idempotent.contains(phase);
    let diagnosis = match (answers.first().copied(), kind) {
        (Some("applied"), _) => {
            format!("{phase} answered `applied` although no reply had come; answer `unknown`")
        }
        (Some(first @ ("retry" | "refused")), _) => {
            format!(
                "{phase} answered `{first}`, which claims no effect, for a request that may have had one; answer `unknown`"
            )
        }
        (_, FaultKind::RequestDelayed) if result.idempotent.blocks_late_action(phase) => {
            format!(
                "{phase} and compensate are declared idempotent, but an undo that arrives first \
             does not succeed and block the late action"
            )
        }
        (_, FaultKind::ReplyDropped | FaultKind::CallTimedOut) if idempotent => {
            format!(
                "{phase} is declared idempotent, but the participant does not deduplicate a repeated request"
            )
        }
        (_, FaultKind::RequestLost)
            if !idempotent && !answers.contains(&"not-applied") && wrong_outcome.is_none() =>
        {
            format!("`resolve` said that {phase} had happened, and it had not")
        }
        (_, FaultKind::ReplyDropped | FaultKind::CallTimedOut | FaultKind::RequestDelayed)
            if answers.contains(&"not-applied") =>
        {
            format!("`resolve` said that {phase} had not happened, and it had")
        }
        _ => format!("{phase} did not recover from the fault"),
    };
    let evidence = wrong_outcome.unwrap_or_else(|| format!("the effect should be {baseline}"));
    Verdict::Failed(format!("{diagnosis} ({evidence}; observed {effect})"))
}
