//! The calls that the state machine makes to adapters, and the adapters' replies.

use std::{fmt, time::Duration};

use minicbor::{Decode, Encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Json, Phase, StepIndex, Timestamp, limits};

/// One call of an adapter. The driver makes it once the entry that records it is durable.
#[derive(Clone, Debug)]
pub struct Call {
    pub step: StepIndex,
    pub kind: CallKind,
    pub phase: Phase,
    /// The number of attempts of `phase` so far, including this call if it is an attempt.
    pub attempt: u32,
    pub first_attempt_at: Timestamp,
    pub input: Json,
    /// The output of the step's action, if that has succeeded.
    pub output: Option<Json>,
    /// No request may be sent after this time, or a conclusive "not applied" could be wrong.
    pub send_by: Timestamp,
    /// The call commits or compensates an earlier phase, and so may release resources.
    pub is_second_phase: bool,
    /// The call's span id in the transaction's trace.
    pub span_id: u64,
}

/// A call that is due and not yet journaled, as a transition's call filter sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DueCall {
    pub step: StepIndex,
    /// See [`Call::is_second_phase`].
    pub is_second_phase: bool,
    /// Whether an earlier call of the same phase has failed.
    pub is_repeat: bool,
    pub is_parked: bool,
}

/// Whether a call performs a phase, or only queries whether the phase was applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    Attempt,
    Resolve,
}

/// The result of a call: an outcome for an attempt, or a resolution for `resolve`.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Reply {
    #[n(0)]
    Outcome(#[n(0)] Outcome),
    #[n(1)]
    Resolution(#[n(0)] Resolution),
}

/// The result of one attempt of a phase.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Outcome {
    #[n(0)]
    Applied(#[n(0)] Json),
    /// A definitive refusal. This attempt had no effect.
    #[n(1)]
    Refused(#[n(0)] Reason),
    /// This attempt had no effect. Wait at least the given time.
    #[n(2)]
    Retry(#[n(0)] Reason, #[n(1)] Option<Duration>),
    /// The attempt may have taken effect.
    #[n(3)]
    Unknown(#[n(0)] Reason),
}

/// The result of `resolve`, which queries whether a phase was applied.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Resolution {
    #[n(0)]
    Applied(#[n(0)] Json),
    #[n(1)]
    NotApplied,
    /// The query failed temporarily. Wait at least the given time.
    #[n(2)]
    Retry(#[n(0)] Reason, #[n(1)] Option<Duration>),
    /// The adapter has no way to determine the outcome.
    #[n(3)]
    CannotTell(#[n(0)] Reason),
}

impl Reply {
    /// The reply for a call of `kind` that never reached the adapter, and so can be retried.
    pub fn not_sent(kind: CallKind, reason: Reason) -> Self {
        Self::retry_after(kind, reason, None)
    }

    /// The reply for a call of `kind` that had no effect, and may be retried after `delay`.
    pub fn retry_after(kind: CallKind, reason: Reason, delay: Option<Duration>) -> Self {
        match kind {
            CallKind::Attempt => Self::Outcome(Outcome::Retry(reason, delay)),
            CallKind::Resolve => Self::Resolution(Resolution::Retry(reason, delay)),
        }
    }

    /// The reply for a call of `kind` in which the adapter ran but returned no usable answer.
    pub fn interrupted(kind: CallKind, reason: Reason) -> Self {
        match kind {
            CallKind::Attempt => Self::Outcome(Outcome::Unknown(reason)),
            CallKind::Resolve => Self::Resolution(Resolution::Retry(reason, None)),
        }
    }

    /// The participant answered that the phase failed permanently, perhaps with a partial effect.
    pub fn failed(reason: Reason) -> Self {
        Self::Outcome(Outcome::Unknown(Reason { finality: Some(Finality::Failed), ..reason }))
    }

    /// The participant answered that no repeat of the request can succeed, without proving that
    /// it had no effect.
    pub fn rejected(reason: Reason) -> Self {
        Self::Outcome(Outcome::Unknown(Reason { finality: Some(Finality::Rejected), ..reason }))
    }

    /// Whether [`Self::failed`] created this reply.
    pub fn has_failed(&self) -> bool {
        self.get_finality() == Some(Finality::Failed)
    }

    /// Whether [`Self::rejected`] created this reply.
    pub fn is_rejected(&self) -> bool {
        self.get_finality() == Some(Finality::Rejected)
    }

    /// Whether a repeat of the same request would get the same negative answer.
    pub(crate) fn rules_out_repeat(&self) -> bool {
        matches!(self, Self::Outcome(Outcome::Refused(_))) || self.is_rejected()
    }

    fn get_finality(&self) -> Option<Finality> {
        if let Self::Outcome(Outcome::Unknown(reason)) = self { reason.finality } else { None }
    }

    /// The answer's name in the WIT package and the APIs.
    pub fn label(&self) -> &'static str {
        use {Outcome as O, Resolution as R};
        match self {
            Self::Outcome(O::Applied(_)) | Self::Resolution(R::Applied(_)) => "applied",
            Self::Outcome(O::Refused(_)) => "refused",
            Self::Outcome(O::Retry(..)) | Self::Resolution(R::Retry(..)) => "retry",
            Self::Outcome(O::Unknown(_)) if self.has_failed() => "failed",
            Self::Outcome(O::Unknown(_)) if self.is_rejected() => "rejected",
            Self::Outcome(O::Unknown(_)) => "unknown",
            Self::Resolution(R::NotApplied) => "not-applied",
            Self::Resolution(R::CannotTell(_)) => "cannot-tell",
        }
    }

    /// The phase's output, or `None` unless the reply is "applied".
    pub fn output(&self) -> Option<&Json> {
        match self {
            Self::Outcome(Outcome::Applied(output))
            | Self::Resolution(Resolution::Applied(output)) => Some(output),
            _ => None,
        }
    }

    /// The error that the reply carries. `None` for "applied" and "not applied".
    pub fn reason(&self) -> Option<&Reason> {
        use {Outcome as O, Resolution as R};
        match self {
            Self::Outcome(O::Refused(reason) | O::Retry(reason, _) | O::Unknown(reason))
            | Self::Resolution(R::Retry(reason, _) | R::CannotTell(reason)) => Some(reason),
            Self::Outcome(O::Applied(_)) | Self::Resolution(R::Applied(_) | R::NotApplied) => None,
        }
    }

    /// Whether the participant gave no definite answer.
    pub fn is_failure(&self) -> bool {
        self.reason().is_some() && !self.rules_out_repeat() && !self.has_failed()
    }

    /// The minimum delay that the adapter requested before the next call, if any.
    pub(crate) fn delay(&self) -> Option<Duration> {
        match self {
            Self::Outcome(Outcome::Retry(_, requested_delay))
            | Self::Resolution(Resolution::Retry(_, requested_delay)) => *requested_delay,
            Self::Outcome(Outcome::Unknown(reason)) => reason.delay,
            _ => None,
        }
    }
}

// The code may be logged. The message may quote a payload, so it must not be.
/// An error code and its message.
#[derive(Clone, PartialEq, Serialize, Deserialize, Encode, Decode, JsonSchema)]
pub struct Reason {
    #[n(0)]
    pub code: ErrorCode,
    #[n(1)]
    pub message: String,
    /// `finality` and `delay` refine [`Outcome::Unknown`]. They are trailing fields, not variants
    /// of [`Outcome`], so that a node of an earlier release reads the record as a plain `unknown`.
    #[n(2)]
    #[serde(skip)]
    finality: Option<Finality>,
    #[n(3)]
    #[serde(skip)]
    delay: Option<Duration>,
}

/// Marks an unknown outcome as made by [`Reply::failed`] or [`Reply::rejected`].
#[derive(Clone, Copy, PartialEq, Encode, Decode)]
#[cbor(index_only)]
enum Finality {
    #[n(0)]
    Failed,
    #[n(1)]
    Rejected,
}

impl Reason {
    /// Creates a reason with `code`. A `message` over `MAX_REASON_BYTES` is truncated.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > limits::MAX_REASON_BYTES {
            let prefix = &message[..message.floor_char_boundary(limits::MAX_REASON_BYTES)];
            message = format!("{prefix} [cut from {} bytes]", message.len());
        }
        Self { code, message, finality: None, delay: None }
    }

    /// Whether this is the reason of a [`Reply::failed`] or [`Reply::rejected`].
    pub fn is_final_failure(&self) -> bool {
        self.finality.is_some()
    }

    /// Sets the minimum `delay` before the step's next call. Only an unknown outcome uses it.
    pub fn with_delay(self, delay: Option<Duration>) -> Self {
        Self { delay, ..self }
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reason({})", self.code)
    }
}

/// The category of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[schemars(rename = "Cause")]
#[cbor(index_only)]
pub enum ErrorCode {
    /// The adapter's own answer.
    #[n(0)]
    Adapter,
    /// A `bind`, `when` or `unless` pointer refers to a missing or unusable value.
    #[n(1)]
    #[serde(rename = "UNBOUND")]
    BindingFailed,
    /// The host stopped while the call may have been in flight.
    #[n(2)]
    Interrupted,
    #[n(3)]
    CallTimeout,
    #[n(4)]
    Trap,
    #[n(5)]
    MemoryLimit,
    #[n(6)]
    LogLimit,
    #[n(7)]
    BadOutput,
    /// The call timed out waiting for a concurrency limit, a rate limit or a connection.
    #[n(8)]
    Busy,
    #[n(9)]
    BreakerOpen,
    #[n(10)]
    ParticipantRemoved,
    /// The pinned component could not be loaded or started.
    #[n(11)]
    AdapterUnavailable,
    /// The adapter used a capability that it was not granted.
    #[n(12)]
    NotGranted,
    #[n(13)]
    LockHeld,
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
