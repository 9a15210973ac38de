//! The simulated participants: their config, their answers and the ledgers of what they applied.

use std::{collections::BTreeMap, time::Duration};

use assent_config::{Config, Document};
use assent_protocol::{
    Call, CallKind, ErrorCode, Idempotence, Json, Outcome, Phase, Reason, Reply, Resolution, Step,
    StepIndex, Transaction, TransactionId, VersionId, ledger::Ledger,
};

use crate::fault_schedule::FaultSchedule;

/// The participant `mute` can never resolve whether a call was applied.
pub const PARTICIPANT_NAMES: [&str; 3] = ["a", "b", "mute"];
/// The name of the sink that receives every event.
pub const SINK: &str = "all";
/// The `call_timeout` of every participant.
pub const CALL_TIMEOUT: Duration = Duration::from_millis(200);
const REPLY_TIMEOUT: Duration = Duration::from_millis(1500);
/// The `settle` of every participant.
pub const SETTLE_MILLIS: usize = 500;
/// Each is named for its idempotent phases: `p` prepare, `c` commit and `u` compensate.
pub const OPERATIONS: [&str; 8] = ["none", "p", "c", "u", "pc", "pu", "cu", "pcu"];

/// What all participants have received and applied.
#[derive(Default)]
pub struct Ledgers {
    /// By transaction and step.
    pub step_records: BTreeMap<(String, StepIndex), StepRecord>,
    /// Calls that have been sent, and have not yet reached their participant.
    pub in_flight_count: usize,
    /// No step of it is parked again, so that the operator repairs the phase that was looked up.
    pub under_repair: Option<TransactionId>,
}

/// A participant's record of one step.
#[derive(Default)]
pub struct StepRecord {
    pub ledger: Ledger,
    pub requests: Vec<SentRequest>,
    /// Each effect, with its position in the event log.
    pub effects: Vec<(Phase, usize)>,
    pub was_refused: bool,
}

/// One call that an adapter sent.
pub struct SentRequest {
    pub call: Call,
    /// Its position in the event log.
    pub sent_at: usize,
    pub version_id: VersionId,
    /// The settings of the adapter that sent it.
    pub settings: String,
}

/// The nodes' config, with `generation` in each participant's settings to make a new version.
pub fn create_config(generation: u32) -> Config {
    let format_participant = |name| {
        format!(
            "[participants.{name}]
             adapter = 'builtin:http'
             settings = {{ generation = {generation} }}
             call_timeout = '{CALL_TIMEOUT:?}'
             reply_timeout = '{REPLY_TIMEOUT:?}'
             settle = '{SETTLE_MILLIS}ms'
             backoff = '20ms'
             park_after = 3
             breaker = {{ failures = 2, probe_within = '300ms' }}\n"
        )
    };
    // Nothing delivers to it. The audit reads the outbox.
    let sink = format!("[sinks.{SINK}.nats]\nservers = ['nats://127.0.0.1:1']\nsubject = 'all'");
    Config::parse(Document::new(
        "".as_ref(),
        &(PARTICIPANT_NAMES.map(format_participant).concat() + &sink),
    ))
    .unwrap()
}

/// The phases that the name `operation` declares idempotent. See [`OPERATIONS`].
pub fn parse_idempotent_phases(operation: &str) -> Vec<Phase> {
    let letters = [('p', Phase::Prepare), ('c', Phase::Commit), ('u', Phase::Compensate)];
    letters
        .into_iter()
        .filter(|(letter, _)| operation.contains(*letter))
        .map(|(_, phase)| phase)
        .collect()
}

/// The output with which a participant answers `step`, which is the step's own input.
pub fn get_step_output(step: &Step) -> Json {
    step.input.clone()
}

/// An adapter's failure reason with no detail.
pub fn create_reason() -> Reason {
    Reason::new(ErrorCode::Adapter, "")
}

impl Ledgers {
    /// The record of `step` of the transaction `id`, which is created if it is missing.
    pub fn step_record(&mut self, id: &TransactionId, step: StepIndex) -> &mut StepRecord {
        self.step_records.entry((id.to_string(), step)).or_default()
    }

    /// Handles `call` of `transaction` as its participant, with the faults of `schedule`, and
    /// returns the reply. Any effect is recorded with `log_position`.
    pub fn handle_call(
        &mut self,
        schedule: &FaultSchedule,
        transaction: &Transaction,
        call: &Call,
        log_position: usize,
    ) -> Reply {
        let step = &transaction.plan.steps()[call.step];
        self.in_flight_count -= 1;
        let may_park = self.under_repair.as_ref() != Some(&transaction.id);
        let step_record = self.step_record(&transaction.id, call.step);
        let is_mute = step.participant == "mute";
        // After a loss, only that answer could show that an idempotent step had been applied.
        let may_refuse = !(schedule.loses_writes() && step_record.ledger.has_effect(call.phase));
        let is_action = call.phase == step.mode.action_phase();
        let may_reject = is_action && may_park && may_refuse;
        match call.kind {
            _ if schedule.should_inject_fault(schedule.call_fault_rate / 3.0) => {
                Reply::not_sent(call.kind, create_reason())
            }
            CallKind::Resolve if is_mute && !may_park => {
                Reply::not_sent(call.kind, create_reason())
            }
            CallKind::Resolve => {
                Reply::Resolution(match step_record.ledger.reports_applied(call.phase) {
                    _ if is_mute => Resolution::CannotTell(create_reason()),
                    true => Resolution::Applied(get_step_output(step)),
                    false => Resolution::NotApplied,
                })
            }
            CallKind::Attempt if may_park && may_refuse && schedule.should_inject_fault(0.07) => {
                step_record.was_refused = true;
                Reply::Outcome(Outcome::Refused(create_reason()))
            }
            CallKind::Attempt if may_reject && schedule.should_inject_fault(0.03) => {
                step_record.was_refused = true;
                Reply::rejected(create_reason())
            }
            CallKind::Attempt => {
                let idempotent = Idempotence::from_iter(parse_idempotent_phases(&step.operation));
                if step_record.ledger.apply_request(step.mode, idempotent, call.phase) {
                    step_record.effects.push((call.phase, log_position));
                }
                // The applied effect models the partial effect of a failed call.
                if is_action && may_park && may_refuse && schedule.should_inject_fault(0.04) {
                    step_record.was_refused = true;
                    return Reply::failed(create_reason());
                }
                if may_reject && schedule.should_inject_fault(0.03) {
                    step_record.was_refused = true;
                    return Reply::rejected(create_reason());
                }
                Reply::Outcome(Outcome::Applied(get_step_output(step)))
            }
        }
    }
}
