//! Bit sets that index a transaction's steps by status. They are updated as entries are applied,
//! so a transition reads only the steps that can advance, whatever the length of the plan.

use std::sync::Arc;

use crate::{Mode, PhaseProgress, Plan, StepIndex, StepProgress, StepState, step_set::StepSet};

/// The steps of one transaction, grouped by status.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StepStatusSets {
    /// The dependency graph, by step index.
    edges: Arc<[StepEdges]>,
    pub pivot: Option<StepIndex>,
    pub deferred: StepSet,
    /// Steps that have begun a phase and have no call in flight.
    pub idle: StepSet,
    pub in_flight: StepSet,
    pub parked: StepSet,
    pub refused: StepSet,
    pub prepared: StepSet,
    /// Steps that are neither committed nor skipped.
    pub unfinished: StepSet,
    /// Steps that are not compensated, cancelled, refused or skipped.
    pub uncompensated: StepSet,
    /// Two-phase and saga steps, whose actions must complete before a commit.
    voters: StepSet,
    pending: StepSet,
    /// Steps whose action succeeded or was skipped.
    action_completed: StepSet,
    /// Steps whose dependencies are all in `action_completed`.
    dependencies_completed: StepSet,
    /// Steps that are in `dependents_compensated` and not in `uncompensated`.
    fully_compensated: StepSet,
    /// Steps whose transitive dependents are all compensated, cancelled, refused or skipped.
    dependents_compensated: StepSet,
}

/// The direct neighbours of one step in the dependency graph.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct StepEdges {
    dependencies: StepSet,
    dependents: StepSet,
}

impl StepStatusSets {
    /// Builds the sets for a transaction of `plan` in which every step is pending.
    pub fn new(plan: &Plan) -> Self {
        let mut status_sets = Self {
            edges: plan.dependencies.iter().map(|_| StepEdges::default()).collect(),
            ..Self::default()
        };
        let edges =
            Arc::get_mut(&mut status_sets.edges).expect("the new `Arc` has no other reference");
        for (step, dependencies) in StepIndex::enumerate(&plan.dependencies) {
            for &dependency in dependencies {
                edges[step].dependencies.set(dependency, true);
                edges[dependency].dependents.set(step, true);
            }
        }
        for (index, (step, edges)) in StepIndex::enumerate(plan.steps().iter().zip(edges)) {
            status_sets.pivot = status_sets.pivot.or((step.mode == Mode::Pivot).then_some(index));
            status_sets.deferred.set(index, step.mode == Mode::Deferred);
            status_sets.voters.set(index, step.mode.is_voting());
            status_sets.pending.set(index, true);
            status_sets.dependencies_completed.set(index, edges.dependencies.is_empty());
            status_sets.dependents_compensated.set(index, edges.dependents.is_empty());
        }
        Self { unfinished: status_sets.pending, uncompensated: status_sets.pending, ..status_sets }
    }

    /// Updates every set after the state of `step` has changed to `progress`.
    pub fn update_step(&mut self, step: StepIndex, progress: &StepProgress) {
        let state = progress.state;
        let phase_progress = progress.current_phase.as_deref();
        let call = phase_progress.map(PhaseProgress::call_in_flight);
        self.idle.set(step, call == Some(None));
        self.in_flight.set(step, call.flatten().is_some());
        self.parked.set(step, progress.park_reason().is_some());
        self.refused
            .set(step, phase_progress.is_some_and(|phase_progress| phase_progress.is_refused));
        self.pending.set(step, state == StepState::Pending);
        self.prepared.set(step, state == StepState::Prepared);
        self.unfinished.set(step, !matches!(state, StepState::Committed | StepState::Skipped));
        self.uncompensated.set(step, !progress.has_nothing_to_compensate());
        if progress.has_completed_action() && !self.action_completed.contains(step) {
            self.action_completed.set(step, true);
            for dependent in self.edges[step].dependents.iter() {
                self.dependencies_completed.set(
                    dependent,
                    self.edges[dependent].dependencies.is_subset(self.action_completed),
                );
            }
        }
        self.propagate_compensation(step);
    }

    /// Adds `step` to `fully_compensated` if it qualifies, and then does so for its dependencies.
    fn propagate_compensation(&mut self, step: StepIndex) {
        if self.uncompensated.contains(step)
            || !self.dependents_compensated.contains(step)
            || self.fully_compensated.contains(step)
        {
            return;
        }
        self.fully_compensated.set(step, true);
        for dependency in self.edges[step].dependencies.iter() {
            self.dependents_compensated.set(
                dependency,
                self.edges[dependency].dependents.is_subset(self.fully_compensated),
            );
            self.propagate_compensation(dependency);
        }
    }

    /// Whether the action of every two-phase and saga step has succeeded or been skipped.
    pub fn has_all_votes(&self) -> bool {
        self.voters.is_subset(self.action_completed)
    }

    /// Whether no direct or indirect dependent of `step` has anything left to compensate.
    pub fn are_dependents_compensated(&self, step: StepIndex) -> bool {
        self.dependents_compensated.contains(step)
    }

    /// The pending steps whose dependencies have all completed their actions.
    pub fn get_ready_steps(&self) -> StepSet {
        self.pending & self.dependencies_completed
    }

    /// The uncompensated steps that have no phase in progress and no uncompensated dependent.
    pub fn get_compensable_steps(&self) -> StepSet {
        (self.uncompensated & self.dependents_compensated) - self.idle - self.in_flight
    }
}
