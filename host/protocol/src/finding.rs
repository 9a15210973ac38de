//! What a survey found out about the phases of a step.

use minicbor::{Decode, Encode};

use crate::{Mode, Phase};

/// What is known of one phase of one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Finding {
    #[n(0)]
    Applied,
    #[default]
    #[n(1)]
    NotApplied,
    /// The step's `when` or `unless` keeps it from running.
    #[n(2)]
    Skipped,
    #[n(3)]
    CannotTell,
    /// The query failed temporarily.
    #[n(4)]
    Unreachable,
}

/// The findings for each phase of one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct StepFindings {
    /// The finding for the step's first phase.
    #[n(0)]
    pub action: Finding,
    /// The finding for a two-phase step's `commit`.
    #[n(1)]
    pub commit: Finding,
    #[n(2)]
    pub compensate: Finding,
}

impl Finding {
    /// Whether the finding leaves open whether the phase was applied.
    pub(crate) fn is_unknown(self) -> bool {
        matches!(self, Self::CannotTell | Self::Unreachable)
    }

    /// The finding as text for an operator.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::NotApplied => "not applied",
            Self::Skipped => "skipped",
            Self::CannotTell => "cannot tell",
            Self::Unreachable => "unreachable",
        }
    }
}

impl StepFindings {
    /// The finding for `phase` of a step in `mode`.
    pub fn get(mut self, mode: Mode, phase: Phase) -> Finding {
        *self.get_mut(mode, phase)
    }

    /// The mutable finding for `phase` of a step in `mode`.
    pub(crate) fn get_mut(&mut self, mode: Mode, phase: Phase) -> &mut Finding {
        match phase {
            _ if phase == mode.action_phase() => &mut self.action,
            Phase::Compensate => &mut self.compensate,
            Phase::Prepare | Phase::Commit => &mut self.commit,
        }
    }
}
