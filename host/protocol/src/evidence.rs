//! Infers a decision that the store may have lost from the findings of a survey.
//!
//! An applied phase is evidence immediately. "Not applied" counts only after the settling time,
//! when no lost request can still take effect. A transaction whose decision cannot be inferred
//! parks for an operator.

use crate::{
    AbortCause, Decision, Finding, Mode, Phase, StepFindings, StepIndex, StepState, Transaction,
};

/// The findings of the latest survey, merged with those of the journal.
pub(crate) struct Evidence<'a> {
    transaction: &'a Transaction,
    /// One for each step.
    pub findings: Vec<StepFindings>,
}

/// What follows from the [`Evidence`].
pub(crate) enum Conclusion {
    Decide(Decision),
    /// The decision is stored, or none was lost.
    Continue,
    AwaitSurvey,
    AwaitOperator,
}

impl<'a> Evidence<'a> {
    /// The evidence from the latest survey of `transaction`, or `None` before its first survey.
    pub fn collect(transaction: &'a Transaction) -> Option<Self> {
        let recovery = transaction.progress.recovery.as_ref();
        Some(Self::from_findings(
            transaction,
            &recovery.filter(|recovery| recovery.survey_count > 0)?.findings,
        ))
    }

    /// Merges `surveyed` with the journal of `transaction`. An unknown finding becomes "not
    /// applied" if the phase cannot have begun.
    pub fn from_findings(transaction: &'a Transaction, surveyed: &[StepFindings]) -> Self {
        let mut evidence = Self { transaction, findings: surveyed.into() };
        for &step in &transaction.plan.topological_order {
            let mode = transaction.plan.steps()[step].mode;
            let lacks_dependency = evidence.lacks_dependency(step);
            let step_findings = &mut evidence.findings[step];
            // A participant may forget a reservation once it has confirmed it.
            if step_findings.action == Finding::NotApplied && step_findings.commit.is_unknown() {
                step_findings.action = step_findings.commit;
            }
            let mut cannot_have_begun = lacks_dependency;
            for &phase in mode.get_phases() {
                let finding = step_findings.get_mut(mode, phase);
                *finding = transaction.get_recorded_finding(step, phase).unwrap_or(*finding);
                if cannot_have_begun && finding.is_unknown() {
                    *finding = Finding::NotApplied;
                }
                // Without a first phase, a second one has had no effect either.
                cannot_have_begun = step_findings.action == Finding::NotApplied;
            }
        }
        evidence
    }

    /// Whether the action of some direct dependency of `step` was not applied.
    fn lacks_dependency(&self, step: StepIndex) -> bool {
        let mut dependencies = self.transaction.plan.dependencies[step].iter();
        dependencies.any(|dependency| self.findings[*dependency].action == Finding::NotApplied)
    }

    /// Whether `predicate` is true for the index, mode and findings of any step.
    fn has_step_matching(&self, predicate: impl Fn(StepIndex, Mode, StepFindings) -> bool) -> bool {
        let steps = self.transaction.plan.steps().iter().zip(&self.findings);
        StepIndex::enumerate(steps)
            .any(|(index, (step, findings))| predicate(index, step.mode, *findings))
    }

    /// Whether a phase was applied that implies a commit: a second phase, pivot or deferred step.
    pub fn shows_commit(&self) -> bool {
        self.has_step_matching(|_, mode, step_findings| {
            step_findings.commit == Finding::Applied
                || !mode.is_voting() && step_findings.action == Finding::Applied
        })
    }

    /// Whether a compensation was applied. An adapter that looks up the action's record also
    /// reports that for a step that never ran, unless it stores compensations to block actions.
    fn shows_abort(&self) -> bool {
        self.has_step_matching(|step, mode, step_findings| {
            let blocks_late_action = self.transaction.plan.participants[step]
                .idempotent
                .blocks_late_action(mode.action_phase());
            step_findings.compensate == Finding::Applied
                && (step_findings.action != Finding::NotApplied || blocks_late_action)
        })
    }

    /// Whether a step that precedes any commit was not applied.
    pub fn rules_out_commit(&self) -> bool {
        self.has_step_matching(|_, mode, step_findings| {
            mode != Mode::Deferred && step_findings.action == Finding::NotApplied
        })
    }

    /// Whether a step whose index satisfies `is_relevant` has an `Unreachable` finding.
    pub fn has_unreachable_step(&self, is_relevant: impl Fn(StepIndex) -> bool) -> bool {
        self.has_step_matching(|step, _, step_findings| {
            [step_findings.action, step_findings.commit, step_findings.compensate]
                .contains(&Finding::Unreachable)
                && is_relevant(step)
        })
    }

    /// Returns the decision that the evidence supports, or what is needed to reach one.
    pub fn infer_decision(&self) -> Conclusion {
        let transaction = self.transaction;
        let Transaction { plan, progress, .. } = transaction;
        let shows_commit = self.shows_commit();
        let shows_abort = self.shows_abort();
        let rules_out_commit = self.rules_out_commit();
        if progress.decision.is_some() {
            return Conclusion::Continue;
        } else if shows_commit && !shows_abort && !rules_out_commit {
            return Conclusion::Decide(Decision::Commit);
        } else if shows_abort && !shows_commit {
            return Conclusion::Decide(Decision::Abort(AbortCause::Restore));
        }

        let survey_count = progress.recovery.as_ref().map_or(0, |recovery| recovery.survey_count);
        let may_yet_answer =
            |step: StepIndex| survey_count < plan.participants[step].policy.park_after;
        if !transaction.has_final_findings() || self.has_unreachable_step(may_yet_answer) {
            return Conclusion::AwaitSurvey;
        }

        let is_out_of_order = self.has_step_matching(|step, _, step_findings| {
            step_findings.action == Finding::Applied && self.lacks_dependency(step)
        });
        let may_be_compensated = self.has_step_matching(|_, _, step_findings| {
            step_findings.action == Finding::Applied && step_findings.compensate.is_unknown()
        });
        let lacks_vote = self.has_step_matching(|_, mode, step_findings| {
            mode != Mode::Deferred && step_findings.action.is_unknown()
        });
        if shows_commit || is_out_of_order {
            Conclusion::AwaitOperator
        } else if transaction.is_recreated()
            && !may_be_compensated
            && !self.has_unreachable_step(|_| true)
        {
            // Nearly every such transaction is simply new.
            Conclusion::Continue
        } else if rules_out_commit && plan.deadline().is_some() {
            // Its caller may have been told of a rollback, and have started over under a new id.
            Conclusion::Decide(Decision::Abort(AbortCause::Restore))
        } else if !rules_out_commit
            && !lacks_vote
            && !may_be_compensated
            && transaction.should_commit()
        {
            Conclusion::Decide(Decision::Commit)
        } else {
            Conclusion::AwaitOperator
        }
    }

    /// The pending voting steps that may have begun in the lost part of the history, each with its
    /// action phase.
    pub fn list_possibly_begun_steps(&self) -> Vec<(StepIndex, Phase)> {
        let is_final = self.transaction.has_final_findings();
        let may_have_begun = |step: StepIndex| match self.findings[step].action {
            Finding::NotApplied => !is_final && !self.lacks_dependency(step),
            finding => finding.is_unknown(),
        };
        let steps =
            StepIndex::enumerate(self.transaction.steps()).filter(|(index, (step, progress))| {
                step.mode.is_voting()
                    && progress.state == StepState::Pending
                    && may_have_begun(*index)
            });
        Vec::from_iter(steps.map(|(index, (step, _))| (index, step.mode.action_phase())))
    }
}

impl Transaction {
    /// Whether the transaction is parked because no participant reveals its lost decision.
    pub(crate) fn needs_operator_decision(&self) -> bool {
        self.is_unreconciled()
            && self.progress.steps.iter().any(|step| step.awaits_decision)
            && self.has_final_findings()
    }

    /// Whether the transaction is undecided and may have committed in the lost part of its history.
    /// Its deadline then does not apply.
    pub fn may_have_lost_commit(&self) -> bool {
        let Some(recovery) =
            self.progress.recovery.as_ref().filter(|_| self.progress.decision.is_none())
        else {
            return false;
        };
        // Check the unmerged findings too: steps that were not applied then may have run since.
        let surveyed = Evidence { transaction: self, findings: recovery.findings.clone() };
        !recovery.is_reconciled
            || !surveyed.rules_out_commit()
                && Evidence::collect(self).is_some_and(|evidence| !evidence.rules_out_commit())
    }

    /// For each step, what the latest survey and the journal say. Empty before the first survey.
    pub fn list_findings(&self) -> Vec<StepFindings> {
        Evidence::collect(self).map(|evidence| evidence.findings).unwrap_or_default()
    }

    /// Whether the latest survey began when no lost request could still take effect.
    fn has_final_findings(&self) -> bool {
        self.progress
            .recovery
            .as_ref()
            .is_some_and(|recovery| recovery.has_final_findings(&self.plan))
    }

    /// The finding for `phase` of `step` from the journal alone. `None` if it has to be queried.
    pub(crate) fn get_recorded_finding(&self, step: StepIndex, phase: Phase) -> Option<Finding> {
        let progress = &self.progress.steps[step];
        let is_action = phase == self.plan.steps()[step].mode.action_phase();
        let phase_progress =
            progress.current_phase.as_ref().filter(|phase_progress| phase_progress.phase == phase);
        // Recovery puts a begun phase in doubt, so only an operator can have cleared that.
        let is_marked_not_applied = phase_progress.is_some_and(|phase_progress| {
            phase_progress.in_doubt_until.is_none()
                && (phase_progress.attempt_count > 0 || phase_progress.began_in_doubt)
        });
        match (progress.state, phase) {
            (StepState::Skipped, _) => Some(Finding::Skipped),
            _ if is_action && progress.output.is_some() => Some(Finding::Applied),
            (StepState::Committed, Phase::Commit) | (StepState::Compensated, Phase::Compensate) => {
                Some(Finding::Applied)
            }
            _ if progress.has_nothing_to_compensate() || is_marked_not_applied => {
                Some(Finding::NotApplied)
            }
            // `resolve` cannot describe a partial effect, or an action that is being compensated.
            _ if phase_progress.is_some_and(|phase_progress| phase_progress.has_failed) => {
                Some(Finding::CannotTell)
            }
            (StepState::Compensating, _) if is_action => Some(Finding::CannotTell),
            _ if is_action => None,
            // The stored decision rules out the other second phase.
            _ if self.progress.decision.is_some()
                && self.is_aborted() != (phase == Phase::Compensate) =>
            {
                Some(Finding::NotApplied)
            }
            _ => None,
        }
    }
}
