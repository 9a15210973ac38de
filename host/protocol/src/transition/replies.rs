//! Records the reply to a call, and whether its step then backs off or parks.

use std::time::Duration;

use super::recorder::Recorder;
use crate::{
    CallKind, CallState, ErrorCode, NextAction, ParkReason, PhaseProgress, Reason, Reply,
    Resolution, StepEvent, StepIndex, Timestamp, backoff,
};

/// Ends each call in flight with an `Interrupted` reply.
pub(super) fn interrupt_calls_in_flight(recorder: &mut Recorder) {
    for step in recorder.status_sets().in_flight.iter() {
        if let Some(kind) = recorder.phase_progress(step).and_then(PhaseProgress::call_in_flight) {
            let reason = Reason::new(ErrorCode::Interrupted, "the host stopped during this call");
            handle_reply(recorder, step, Reply::interrupted(kind, reason), None);
        }
    }
}

/// Records `reply` and the adapter's `log` for `step`. Unless the phase succeeded, also updates
/// its backoff and parking. Panics if `step` has no matching call in flight.
pub(super) fn handle_reply(
    recorder: &mut Recorder,
    step: StepIndex,
    reply: Reply,
    log: Option<String>,
) {
    let phase_before_reply = recorder
        .phase_progress(step)
        .expect("a step that gets a reply has a current phase")
        .clone();
    let call_kind = match reply {
        Reply::Outcome(_) => CallKind::Attempt,
        Reply::Resolution(_) => CallKind::Resolve,
    };
    assert_eq!(
        phase_before_reply.call_in_flight(),
        Some(call_kind),
        "{}: the reply for step {step} matches no call in flight",
        recorder.transaction.id
    );
    recorder.record_step_event(step, StepEvent::Replied { reply: reply.clone(), log });
    let Some(phase_progress) = recorder.phase_progress(step).cloned() else { return };

    // Compare the time at which `resolve` was called, not the time of its reply: a slow
    // "not applied" may describe a moment at which the request was still in transit.
    let is_confirmed_not_applied = reply == Reply::Resolution(Resolution::NotApplied)
        && matches!(phase_before_reply.call_state, CallState::Resolving { started_at }
                if phase_progress.in_doubt_until.is_some_and(|until| started_at >= until));
    if is_confirmed_not_applied {
        recorder.record_step_event(step, StepEvent::ConfirmedNotApplied);
    } else if let Some(until) = compute_retry_time(recorder, step, &phase_progress, &reply) {
        recorder.record_step_event(step, StepEvent::BackedOff { until });
    }
    let phase_progress =
        recorder.phase_progress(step).expect("a phase that has not succeeded is still current");
    let park_reason = compute_park_reason(recorder, step, phase_progress, &reply);
    if park_reason != phase_progress.park_reason {
        recorder.record_step_event(step, StepEvent::Parked(park_reason));
    }
}

/// The earliest time for the next call of `step` after `reply`. `None` if no backoff applies.
fn compute_retry_time(
    recorder: &Recorder,
    step: StepIndex,
    phase_progress: &PhaseProgress,
    reply: &Reply,
) -> Option<Timestamp> {
    let initial_backoff = recorder.transaction.plan.participants[step].policy.backoff;
    let delay = match (reply, recorder.transaction.get_next_action(step, phase_progress)) {
        (_, NextAction::Stop | NextAction::Cancel | NextAction::CompensateUnconfirmed) => {
            return None;
        }
        // A restart says nothing about the participant.
        _ if reply.reason().is_some_and(|reason| reason.code == ErrorCode::Interrupted) => {
            return None;
        }
        (_, NextAction::Resolve) if reply.rules_out_repeat() => return None,
        _ if reply.rules_out_repeat() => backoff::MAX_BACKOFF,
        (Reply::Resolution(Resolution::NotApplied), _) => {
            backoff::exponential_delay(initial_backoff, phase_progress.not_applied_count)
        }
        (Reply::Resolution(_), _) => {
            backoff::exponential_delay(initial_backoff, phase_progress.resolve_failure_count)
        }
        (Reply::Outcome(_), _) => {
            backoff::exponential_delay(initial_backoff, phase_progress.failure_count)
        }
    };
    let delay = backoff::add_jitter(delay, (&recorder.transaction.id, step, recorder.now));
    // Each `Busy` reply costs a store write, so the delay grows with the attempt count.
    let queue_delay = reply.reason().filter(|reason| reason.code == ErrorCode::Busy);
    let queue_delay =
        queue_delay.map(|_| Duration::from_secs(phase_progress.attempt_count.min(30).into()));
    let requested_delay =
        reply.delay().or(queue_delay).unwrap_or_default().min(backoff::MAX_REQUESTED_DELAY);
    // Each attempt lengthens the journal that the next one loads, so parked steps slow down.
    let parked_delay = phase_progress.park_reason.map(|_| {
        backoff::compute_parked_delay(recorder.now.duration_since(phase_progress.first_attempt_at))
    });
    let until = recorder.now + delay.max(requested_delay).max(parked_delay.unwrap_or_default());
    Some(match (reply, phase_progress.in_doubt_until) {
        (Reply::Resolution(Resolution::NotApplied), Some(settled_at)) => until.min(settled_at),
        _ => until,
    })
}

/// Why `step` is to be parked after `reply`. `None` if it is not to be parked.
fn compute_park_reason(
    recorder: &Recorder,
    step: StepIndex,
    phase_progress: &PhaseProgress,
    reply: &Reply,
) -> Option<ParkReason> {
    let next_action = recorder.transaction.get_next_action(step, phase_progress);
    if matches!(next_action, NextAction::Cancel | NextAction::CompensateUnconfirmed) {
        None
    } else if reply.reason().is_some_and(|reason| reason.code == ErrorCode::ParticipantRemoved) {
        Some(ParkReason::ParticipantRemoved)
    } else if matches!(reply, Reply::Resolution(Resolution::CannotTell(_))) {
        Some(ParkReason::CannotTell)
    } else if phase_progress.has_failed
        && phase_progress.is_refused
        && recorder.status_sets().pivot == Some(step)
    {
        Some(ParkReason::Refused)
    } else if phase_progress.is_refused && next_action != NextAction::Resolve {
        recorder.transaction.progress.decision.map(|_| ParkReason::Refused)
    } else if phase_progress.failure_count + phase_progress.resolve_failure_count
        >= recorder.transaction.plan.participants[step].policy.park_after
    {
        Some(ParkReason::RetriesExhausted)
    } else {
        // Only a definite answer unparks the step, or it would flap with each failure.
        phase_progress.park_reason.filter(|_| reply.is_failure())
    }
}
