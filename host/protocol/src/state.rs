//! The states of a transaction and of a step, as the API reports them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The state of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Active,
    Prepared,
    Committing,
    Committed,
    RollingBack,
    RolledBack,
    Timeout,
}

/// The state of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepState {
    Pending,
    Preparing,
    Prepared,
    Committing,
    Committed,
    Compensating,
    Compensated,
    Skipped,
    Refused,
    /// The transaction aborted before the step had any effect.
    Cancelled,
}

impl State {
    /// The state's name in the API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Prepared => "prepared",
            Self::Committing => "committing",
            Self::Committed => "committed",
            Self::RollingBack => "rolling_back",
            Self::RolledBack => "rolled_back",
            Self::Timeout => "timeout",
        }
    }

    /// Whether the transaction has finished, so that its state cannot change again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Committed | Self::RolledBack | Self::Timeout)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for State {
    type Err = serde::de::value::Error;

    /// Parses a state from its serialized name.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        crate::parse_enum(text)
    }
}

impl fmt::Display for StepState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
