//! Scripted scenarios, each of which drives one transaction event by event.

mod in_doubt;
mod locks;
mod ordering;
mod repairs;
mod retries;

use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// One transaction with a manual clock. It has the default policy: a 10 s call timeout, 30 s to
/// settle, 100 ms of initial backoff, and parking after 10 failures.
struct Scenario {
    transaction: Transaction,
    now: Timestamp,
    history: Vec<JournalEntry>,
    /// Whether the call filter refuses every call.
    is_blocked: bool,
}

fn applied_reply() -> Reply {
    Reply::Outcome(Outcome::Applied(parse_json("true")))
}

fn refused_reply() -> Reply {
    Reply::Outcome(Outcome::Refused(build_reason()))
}

fn retry_reply() -> Reply {
    Reply::not_sent(CallKind::Attempt, build_reason())
}

fn unknown_reply() -> Reply {
    Reply::Outcome(Outcome::Unknown(build_reason()))
}

fn not_applied_reply() -> Reply {
    Reply::Resolution(Resolution::NotApplied)
}

fn cannot_tell_reply() -> Reply {
    Reply::Resolution(Resolution::CannotTell(build_reason()))
}

impl Scenario {
    /// Starts a transaction for `request`, whose timeout defaults to the maximum.
    fn from_request(request: Request) -> Self {
        let timeout_seconds = request.timeout_seconds.or(Some(limits::MAX_TIMEOUT_SECONDS));
        let transaction = build_transaction(Request { timeout_seconds, ..request });
        Self { transaction, now: Timestamp(0), history: Vec::new(), is_blocked: false }
    }

    /// Starts a transaction with one step in `mode` that is idempotent in every phase.
    fn with_idempotent_step(mode: &str) -> Self {
        Self::from_request(build_request(json!([{ "mode": mode, "operation": "idempotent" }])))
    }

    /// Starts a transaction with one step in `mode` that is idempotent in no phase.
    fn with_non_idempotent_step(mode: &str) -> Self {
        Self::from_request(build_request(json!([{ "mode": mode }])))
    }

    fn advance_clock(&mut self, duration: Duration) -> &mut Self {
        self.now = self.now + duration;
        self
    }

    /// Runs a transition with no event, and appends its entries to `history`.
    fn run_transition(&mut self) -> Effects {
        let effects = self
            .transaction
            .begin_transition(self.now)
            .with_call_filter(&mut |_| !self.is_blocked)
            .finish();
        self.history.extend(effects.entries.clone());
        effects
    }

    /// Runs a transition, and describes each of its calls as `KIND PHASE of STEP`.
    fn run_and_format_calls(&mut self) -> String {
        let format_call = |call: &Call| format!("{:?} {} of {}", call.kind, call.phase, call.step);
        self.run_transition().calls.iter().map(format_call).collect::<Vec<_>>().join(", ")
    }

    /// Applies `event` in a transition that starts no calls.
    fn send_event(&mut self, event: Event) -> Result<(), Conflict> {
        let mut transition = self.transaction.begin_transition(self.now);
        let result = transition.handle_event(event);
        self.history.extend(transition.finish_without_calls().entries);
        result
    }

    /// Delivers `reply` to the call of `step` that is in flight.
    fn send_reply(&mut self, step: usize, reply: Reply) -> &mut Self {
        self.send_event(Event::Replied { step: step.into(), reply, log: None }).unwrap();
        self
    }

    /// Waits out the backoff, starts the next call and sends `reply`. Returns the new backoff.
    #[track_caller]
    fn answer_next_call(&mut self, reply: Reply) -> Duration {
        self.advance_clock(self.get_remaining_backoff());
        let [call] = &self.run_transition().calls[..] else {
            panic!("{:?}", self.transaction.progress)
        };
        self.send_reply(call.step.get(), reply).get_remaining_backoff()
    }

    /// The time until step 0 may be called again, or zero if it is not backing off.
    fn get_remaining_backoff(&self) -> Duration {
        match self.transaction.progress.steps[0]
            .current_phase
            .as_ref()
            .map(|phase_progress| phase_progress.call_state)
        {
            Some(CallState::Idle { until }) => until.duration_since(self.now),
            _ => Duration::ZERO,
        }
    }

    /// The reason of the first parked step, or `None` if no step is parked.
    fn get_park_reason(&self) -> Option<ParkReason> {
        self.transaction.progress.steps.iter().find_map(StepProgress::park_reason)
    }

    /// Applies `action` to the current attempt of `step`.
    fn apply_repair(&mut self, step: usize, action: RepairAction) -> Result<(), RepairError> {
        let actions =
            vec![(step.into(), self.transaction.progress.steps[step].current_attempt(), action)];
        let repair = Repair { operator: String::new(), reason: String::new(), actions };
        self.send_event(Event::Repair(repair)).map_err(|conflict| match conflict {
            Conflict::RepairRefused(error) => error,
            other => panic!("{other}"),
        })
    }

    /// Lists the published events as `SEQUENCE:TYPE`, with `!` if `compensation_required` is set.
    fn format_events(&self) -> String {
        let format_event = |state_change: StateChange| {
            let event = state_change.to_event(&self.transaction);
            assert_eq!(
                TransactionEvent::extract_id(&serde_json::to_string(&event).unwrap()),
                event.id
            );
            let suffix = if event.details.compensation_required { "!" } else { "" };
            format!("{}:{}{suffix}", event.sequence, event.event_type)
        };
        let descriptions: Vec<_> = self
            .transaction
            .list_state_changes(&self.history)
            .into_iter()
            .map(format_event)
            .collect();
        descriptions.join(" ").replace("transaction_", "").replace("participant_", "step_")
    }
}
