//! Declares the operations, and dispatches each call to a [`BpmEngine`].

use std::time::Duration;

use assent_adapter::{
    Adapter, Call, Description, Error, Json, LockKeysFn, Mode, Operation, Outcome, Phase,
    Resolution, Result,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Whether a step approves or rejects the request.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Approve,
    Reject,
}

/// The calls to one BPM product. The implementing type is the participant's `settings` table.
pub trait BpmEngine: DeserializeOwned + 'static {
    /// The shortest `settle` time that is safe for this product.
    const MINIMUM_SETTLE: Duration;

    /// Declares the required grants and reports invalid settings. The caller adds the operations.
    fn build_description(&self) -> Description;

    /// Returns the host lock key that serializes the decisions on the input's `request_id`, or
    /// `None` if that is not a valid id.
    fn build_lock_key(&self, request_id: Json) -> Option<String>;

    /// Submits `verdict` on the request that `call` names, unless an earlier attempt has.
    fn perform_decision(&self, call: &Call, verdict: Verdict) -> Result<Outcome>;

    /// Determines whether an attempt of `call` has submitted `verdict`.
    fn resolve_decision(&self, call: &Call, verdict: Verdict) -> Result<Resolution>;

    /// Returns the current node and reviewers of the request that `call` names. The output omits
    /// `finished`, because every transaction that read it after the last approval would see it set.
    fn read_reviewers(&self, call: &Call) -> Result<Outcome>;
}

/// The adapter for the BPM product whose settings are `E`.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct BpmAdapter<E> {
    engine: E,
}

impl<E: BpmEngine> Adapter for BpmAdapter<E> {
    const MINIMUM_SETTLE: Option<Duration> = Some(E::MINIMUM_SETTLE);

    /// Keeps other transactions from moving the request between a decision's checks, its submit
    /// and the read of its result, so that exactly one decision is the last.
    const LOCK_KEYS: Option<LockKeysFn<Self>> = Some(|adapter, call| {
        let request_id =
            call.input.pointer("/request_id").filter(|_| call.operation != "reviewers");
        request_id.and_then(|id| adapter.engine.build_lock_key(id)).into_iter().collect()
    });

    /// Adds the irreversible `approve` and `reject`, and the read-only `reviewers`, to the engine's
    /// description.
    fn describe(&self) -> Description {
        let irreversible_modes = [Mode::Pivot, Mode::Deferred];
        self.engine
            .build_description()
            .operation(Operation::named("approve").modes(irreversible_modes))
            .operation(Operation::named("reject").modes(irreversible_modes))
            .operation(Operation::named("reviewers").idempotent(Phase::ALL))
    }

    /// Reads the reviewers, or sends the approval or rejection, as `call.operation` selects.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        match (call.operation.as_str(), call.phase) {
            ("reviewers", Phase::Compensate) => Ok(Outcome::applied(())),
            ("reviewers", _) => self.engine.read_reviewers(call),
            _ => self.engine.perform_decision(call, parse_verdict(call)?),
        }
    }

    /// Asks the engine whether the decision of `call` was applied. `reviewers` needs no request.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        match call.operation.as_str() {
            "reviewers" => Ok(resolve_read(call)),
            _ => self.engine.resolve_decision(call, parse_verdict(call)?),
        }
    }
}

/// Resolves a `reviewers` call, which has no effect and leaves no record. It never reports a vote
/// as not applied: after a restore, the host would conclude that the transaction did not commit.
fn resolve_read(call: &Call) -> Resolution {
    match (call.mode, call.phase, call.attempt) {
        (_, Phase::Prepare, _) | (Mode::Saga, Phase::Commit, _) | (Mode::Pivot, _, 0) => {
            Resolution::cannot_tell("`reviewers` only reads, and leaves no record")
        }
        _ => Resolution::NotApplied,
    }
}

/// Maps the operation of `call` to a verdict. Refuses any other operation, or phase but commit.
fn parse_verdict(call: &Call) -> Result<Verdict> {
    match (call.operation.as_str(), call.phase) {
        ("approve", Phase::Commit) => Ok(Verdict::Approve),
        ("reject", Phase::Commit) => Ok(Verdict::Reject),
        (operation, phase) => Err(Error::refused(format!("\"{operation}\" has no {phase}"))),
    }
}
