//! The journal of a transaction: its history, which is also the stored form of its state.
//!
//! The numbers in `#[n(..)]`, here and on every type that these types contain, are the stored
//! format. Add new ones; never change or reuse one.

use minicbor::{Decode, Encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Json, Phase, PinnedParticipant, Reason, Reply, StepFindings, StepIndex, Timestamp};

/// One event in a transaction's journal, with the time at which it was recorded.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct JournalEntry {
    #[n(0)]
    pub at: Timestamp,
    #[n(1)]
    pub event: JournalEvent,
}

/// A recorded change to a transaction.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum JournalEvent {
    /// An event of the step with the given index.
    #[n(0)]
    Step(#[n(0)] StepIndex, #[n(1)] StepEvent),
    #[n(1)]
    CommitRequested,
    /// Every voting step has completed its action.
    #[n(2)]
    Prepared,
    #[n(3)]
    Decided(#[n(0)] Decision),
    #[n(4)]
    Finished,
    /// A step was in doubt across a restart or a jump of the clock, so `settle` starts again.
    #[n(5)]
    SettleRestarted,
    /// Another transaction is ahead of this one in the queue of one of its locks.
    #[n(6)]
    WaitingForLock(#[n(0)] Reason),
    /// The transaction holds its locks from now until it is final.
    #[n(7)]
    Locked,
    /// The store lost writes, so the preceding entries may be incomplete.
    #[n(8)]
    Restored {
        /// When the loss was detected.
        #[n(0)]
        epoch: Timestamp,
        /// When the clock last started or jumped.
        #[n(1)]
        clock_steady_since: Timestamp,
    },
    /// `resolve` was called for each phase of each step whose outcome the journal does not show.
    #[n(9)]
    Surveyed {
        /// One for each step.
        #[n(0)]
        findings: Vec<StepFindings>,
        #[n(1)]
        started_at: Timestamp,
        /// `None` if another survey could find nothing more.
        #[n(2)]
        next_at: Option<Timestamp>,
    },
    /// The lost decision is known, or there was none. The transaction continues.
    #[n(10)]
    Reconciled,
}

impl JournalEvent {
    /// The step that the event is about, or `None` if it is about the whole transaction.
    pub(crate) fn step_index(&self) -> Option<StepIndex> {
        if let Self::Step(index, _) = self { Some(*index) } else { None }
    }
}

/// A recorded change to one step.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum StepEvent {
    /// An attempt of `phase` is about to start. It may send requests until `send_by`.
    #[n(0)]
    Attempted {
        #[n(0)]
        phase: Phase,
        #[n(1)]
        send_by: Timestamp,
    },
    /// `resolve` was called.
    #[n(1)]
    ResolveStarted,
    #[n(2)]
    Replied {
        #[n(0)]
        reply: Reply,
        /// What the adapter logged during the call.
        #[n(1)]
        log: Option<String>,
    },
    /// The last `resolve` began after `in_doubt_until`, so its "not applied" is conclusive.
    #[n(3)]
    ConfirmedNotApplied,
    #[n(4)]
    BackedOff {
        #[n(0)]
        until: Timestamp,
    },
    /// The step was parked for the given reason, or unparked if that is `None`.
    #[n(5)]
    Parked(#[n(0)] Option<ParkReason>),
    /// The step's `when` or `unless` keeps it from running.
    #[n(6)]
    Skipped,
    /// A `bind`, `when` or `unless` pointer of the step could not be evaluated.
    #[n(7)]
    BindingFailed(#[n(0)] Reason),
    /// The transaction aborted, and the step provably had no effect.
    #[n(8)]
    Cancelled,
    /// The transaction is decided and overdue, and still waits for a lock.
    #[n(9)]
    LockTimedOut(#[n(0)] Reason),
    #[n(10)]
    Repaired {
        #[n(0)]
        action: RepairAction,
        #[n(1)]
        operator: String,
        #[n(2)]
        reason: String,
    },
    /// A survey found that `phase` was applied.
    #[n(11)]
    FoundApplied {
        #[n(0)]
        phase: Phase,
        #[n(1)]
        output: Json,
    },
    /// The phase begins in doubt, because the store may have lost an attempt of it.
    #[n(12)]
    BeganInDoubt(#[n(0)] Phase),
    /// The transaction parks on this step, because no participant reveals its lost decision.
    #[n(13)]
    DecisionLost,
}

/// Whether a transaction commits or aborts. It is recorded once and never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Decision {
    #[n(0)]
    Commit,
    #[n(1)]
    Abort(#[n(0)] AbortCause),
}

/// Why a transaction aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum AbortCause {
    #[n(0)]
    Caller,
    #[n(1)]
    Deadline,
    /// The step with the given index was refused.
    #[n(2)]
    Refusal(#[n(0)] StepIndex),
    /// The store lost writes, and a survey showed that the transaction had not committed.
    #[n(3)]
    Restore,
}

/// Why a step needs an operator's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[cbor(index_only)]
pub enum ParkReason {
    /// A phase that the decision requires was refused.
    #[n(0)]
    Refused,
    #[n(1)]
    #[serde(rename = "KEEPS_FAILING")]
    RetriesExhausted,
    #[n(2)]
    CannotTell,
    #[n(3)]
    ParticipantRemoved,
    #[n(4)]
    LockHeld,
    /// The store may have lost the transaction's decision, and no participant reveals it.
    #[n(5)]
    DecisionLost,
}

impl std::fmt::Display for ParkReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What an operator does to one step.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum RepairAction {
    /// Ends the backoff and unparks the step.
    #[n(0)]
    Retry,
    /// Records that the current phase took effect, with the given output.
    #[n(1)]
    MarkApplied(#[n(0)] Json),
    /// Records that the current phase, which is in doubt, had no effect.
    #[n(2)]
    MarkNotApplied,
    /// Replaces the step's whole input. Its `bind`, `when` and `unless` are then ignored.
    #[n(3)]
    Amend(#[n(0)] Json),
    /// Pins the step to another version of its participant.
    #[n(4)]
    Move(#[n(0)] PinnedParticipant),
}

impl RepairAction {
    /// The action's name in the API.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::MarkApplied(_) => "mark_applied",
            Self::MarkNotApplied => "mark_not_applied",
            Self::Amend(_) => "amend",
            Self::Move(_) => "move",
        }
    }
}
