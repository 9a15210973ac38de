//! The state of a transaction whose history the store may have lost in part.
//!
//! After a restore or a lossy failover, the participants may have received calls that the journal
//! does not list. Such a transaction is first reconciled: see `survey` and `evidence`. From
//! then on each of its phases begins in doubt, so none is repeated or skipped without a check.

use std::time::Duration;

use crate::{Plan, StepFindings, StepIndex, Timestamp};

/// How long after the start of an epoch a node that has not noticed it may still start a call.
/// It is the length of a node's lease.
const EPOCH_PROPAGATION_TIME: Duration = Duration::from_secs(3);

/// The progress of one transaction's recovery from a loss of writes.
#[derive(Clone, Debug, PartialEq)]
pub struct Recovery {
    /// When the loss of writes was detected.
    pub(crate) epoch: Timestamp,
    /// When the clock last started or jumped. `settle` counts from no earlier than this.
    pub(crate) clock_steady_since: Timestamp,
    /// The latest survey's findings, one for each step. Empty before the first survey.
    pub(crate) findings: Vec<StepFindings>,
    pub(crate) survey_started_at: Option<Timestamp>,
    pub(crate) survey_count: u32,
    /// `None` if another survey could find nothing more.
    pub(crate) next_survey_at: Option<Timestamp>,
    pub(crate) is_reconciled: bool,
}

impl Recovery {
    /// Starts the recovery from the loss at `epoch`. Its first survey is due at `now`.
    pub(crate) fn new(epoch: Timestamp, clock_steady_since: Timestamp, now: Timestamp) -> Self {
        Self {
            epoch,
            clock_steady_since,
            findings: Vec::new(),
            survey_started_at: None,
            survey_count: 0,
            next_survey_at: Some(now),
            is_reconciled: false,
        }
    }

    /// Stores the `findings` of a survey that began at `started_at`. The next is due at `next_at`.
    pub(crate) fn set_findings(
        &mut self,
        findings: &[StepFindings],
        started_at: Timestamp,
        next_at: Option<Timestamp>,
    ) {
        self.findings = findings.into();
        self.survey_started_at = Some(started_at);
        self.survey_count += 1;
        self.next_survey_at = next_at;
    }

    /// When the next survey of a transaction with `plan` is due. `None` if it needs no further
    /// survey.
    pub(crate) fn get_next_survey_time(&self, plan: &Plan) -> Option<Timestamp> {
        if self.is_reconciled {
            return None;
        }
        // A jump of the clock can make the findings of an earlier survey premature.
        let after_settling =
            || (!self.has_final_findings(plan)).then(|| self.get_settling_time(plan));
        self.next_survey_at.or_else(after_settling)
    }

    /// Whether the latest survey began at or after the settling time of `plan`.
    pub(crate) fn has_final_findings(&self, plan: &Plan) -> bool {
        self.survey_started_at.is_some_and(|started_at| started_at >= self.get_settling_time(plan))
    }

    /// Whether the latest survey could not tell if `step` ran in the lost part of the history.
    pub(crate) fn may_have_run(&self, step: StepIndex) -> bool {
        self.findings.get(step.get()).is_some_and(|step_findings| step_findings.action.is_unknown())
    }

    /// The time after which no lost request of any step of `plan` can take effect.
    pub(crate) fn get_settling_time(&self, plan: &Plan) -> Timestamp {
        let step_times = plan.step_indexes().map(|step| self.get_step_settling_time(plan, step));
        step_times.max().expect("a plan has at least one step")
    }

    /// The time after which no lost request of `step` of `plan` can take effect.
    pub(crate) fn get_step_settling_time(&self, plan: &Plan, step: StepIndex) -> Timestamp {
        let participant = &plan.participants[step];
        let mode = plan.steps()[step].mode;
        let reply_timeouts =
            mode.get_phases().iter().map(|phase| participant.get_reply_timeout(mode, *phase));
        let last_sent_at = self.epoch + EPOCH_PROPAGATION_TIME + participant.policy.call_timeout;
        let last_closed_at = last_sent_at + reply_timeouts.max().unwrap_or_default();
        last_closed_at.max(self.clock_steady_since) + participant.policy.settle
    }
}
