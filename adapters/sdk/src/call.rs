//! The [`Call`] that the host passes to an adapter, and the names of phases and modes.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::bindings::assent::adapter::types;
use crate::{Error, Json, Mode, Phase, Result};

/// One attempt at one phase of one step.
#[derive(Clone, Debug)]
pub struct Call {
    /// Up to 128 characters of `A-Z a-z 0-9 . _ : -`.
    pub transaction: String,
    /// Unique in its transaction. Up to 64 characters of `A-Z a-z 0-9 . _ -`.
    pub step: String,
    /// When the step runs, relative to the transaction's decision.
    pub mode: Mode,
    /// The phase to perform or, in `resolve`, the one in doubt.
    pub phase: Phase,
    /// The operation's name, in the same characters as `step`. Empty if the step names none.
    pub operation: String,
    /// Counts from 1 in each phase, across restarts.
    pub attempt: u32,
    /// When attempt 1 of this phase began, in milliseconds since 1970 UTC.
    pub first_attempt_at: u64,
    /// A deduplication key that is the same for every attempt of a phase, and for its `resolve`.
    pub idempotency_key: String,
    /// The step's input, which is the same in every phase and attempt.
    pub input: Json,
    /// What the step's first phase returned. It is absent in that phase, and in
    /// `compensate` when no attempt of that phase was seen to succeed.
    pub output: Option<Json>,
    /// The user on whose behalf the caller acts. Any Unicode.
    pub context: Option<String>,
    /// The caller's id for the resource that the step affects. Any Unicode.
    pub resource_id: Option<String>,
    /// The URL that the caller gave for this step, which overrides the one in the settings.
    pub endpoint_url: Option<String>,
    /// A W3C `traceparent` header value to forward to the participant.
    pub traceparent: String,
}

impl Call {
    /// Deserializes the input as a `T`. A mismatch is a refusal, since no retry can fix it.
    pub fn input<T: DeserializeOwned>(&self) -> Result<T> {
        self.input.parse().map_err(|error| Error::refused(format!("bad input: {error}")))
    }

    /// Deserializes the first phase's output as a `T`, if there is one. A mismatch is a refusal.
    pub fn output<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let parsed = self.output.as_ref().map(Json::parse).transpose();
        parsed.map_err(|error| Error::refused(format!("bad earlier output: {error}")))
    }

    /// Converts the host's `call` for `phase`. Also returns its settings as JSON text.
    pub(crate) fn from_host(call: types::Call, phase: Phase) -> (Self, String) {
        let converted = Self {
            transaction: call.transaction,
            step: call.step,
            mode: call.mode,
            phase,
            operation: call.operation,
            attempt: call.attempt,
            first_attempt_at: call.first_attempt_at,
            idempotency_key: call.idempotency_key,
            input: Json::new_unchecked(call.input),
            output: call.output.map(Json::new_unchecked),
            context: call.context,
            resource_id: call.resource_id,
            endpoint_url: call.endpoint_url,
            traceparent: call.traceparent,
        };
        (converted, call.settings)
    }
}

impl Phase {
    /// Every phase.
    pub const ALL: [Self; 3] = [Self::Prepare, Self::Commit, Self::Compensate];

    /// `prepare`, `commit` or `compensate`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Prepare => "prepare",
            Self::Commit => "commit",
            Self::Compensate => "compensate",
        }
    }
}

impl Mode {
    /// Every mode.
    pub const ALL: [Self; 4] = [Self::TwoPhase, Self::Saga, Self::Pivot, Self::Deferred];

    /// `two-phase`, `saga`, `pivot` or `deferred`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::TwoPhase => "two-phase",
            Self::Saga => "saga",
            Self::Pivot => "pivot",
            Self::Deferred => "deferred",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Mode {
    /// Parses a mode from its name. The error lists the valid names.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const NAMES: &[&str] =
            &[Mode::TwoPhase.name(), Mode::Saga.name(), Mode::Pivot.name(), Mode::Deferred.name()];
        let name = String::deserialize(deserializer)?;
        let mode = Self::ALL.into_iter().find(|mode| mode.name() == name);
        mode.ok_or_else(|| serde::de::Error::unknown_variant(&name, NAMES))
    }
}
