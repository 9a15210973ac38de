//! Applies each phase of a step exactly once, even if attempts are repeated or reordered.
//!
//! [`Attempt::begin`] either finds the phase done, or opens the [`StepTransaction`] in which its
//! statements run. `marker` documents the rules that both depend on.

use std::sync::Arc;

use assent_common::lease::SendDeadline;
use assent_protocol::{Mode, Phase, Timestamp};
use tokio::time::Instant;

use crate::{
    Branch, Connection, Database, Dialect, Error, Fault, StepTransaction, branch_marker,
    marker::{EMPTY_OUTPUT, InsertOutcome, Marker, StepId},
    marker_codec::MarkerState,
    pool_options::ACQUIRE_TIMEOUT,
    step_error::{
        MARKER_MISSING, build_refusal, classify_as_setup_error, refuse_foreign_marker,
        report_deleted_marker,
    },
    xa::{Completion, Decision},
};

/// One attempt at one phase of a step, with what the coordinator knows of earlier attempts.
#[derive(Clone)]
pub struct Attempt {
    pub step: StepId,
    pub mode: Mode,
    pub phase: Phase,
    /// The action's output, if the coordinator saw it succeed.
    pub output: Option<String>,
    /// Whether this is attempt 1 of the phase.
    pub is_first: bool,
    /// An earlier attempt of this phase may have taken effect.
    pub is_in_doubt: bool,
    /// When the transaction was created. No attempt of the step is earlier.
    pub created_at: Timestamp,
    /// `send_by` on the store's clock. It exceeds any earlier attempt's, even across restarts.
    pub stamp: Timestamp,
    pub send_by: SendDeadline,
}

/// The result of [`Attempt::begin`].
pub enum BeginOutcome {
    /// The phase's statements must run. For a compensation, this has the action's output.
    Run(Box<StepTransaction>, Option<String>),
    /// The phase is complete, with this output.
    Done(String),
}

/// The prepared branches that a commit or rollback found.
#[derive(Default)]
struct CompletedBranches {
    has_own_branch: bool,
    /// It belongs to another request, and was left prepared.
    has_foreign_branch: bool,
}

impl Attempt {
    /// Opens the transaction for this phase in `database`, or completes a phase that needs none.
    pub async fn begin(&self, database: &Arc<Database>) -> Result<BeginOutcome, Error> {
        if (self.phase, database.dialect()) == (Phase::Prepare, Dialect::Sqlite) {
            return Err(build_refusal(format!(
                "{} is SQLite, which cannot prepare a transaction; use the mode saga, pivot or deferred",
                database.name
            )));
        }
        let outcome = async {
            self.ensure_marker_table(database).await?;
            match (self.mode, self.phase) {
                (Mode::TwoPhase, Phase::Prepare) => self.begin_prepare(database).await,
                (Mode::TwoPhase, Phase::Commit) => self.commit_branch(database).await,
                (Mode::TwoPhase, Phase::Compensate) => self.roll_back_branch(database).await,
                (_, Phase::Compensate) => self.begin_compensation(database).await,
                _ => self.begin_action(database, None).await,
            }
        };
        outcome.await.map_err(|error| classify_as_setup_error(database, error))
    }

    /// Rolls back the branches of earlier attempts, and begins the action in a new branch.
    async fn begin_prepare(&self, database: &Arc<Database>) -> Result<BeginOutcome, Error> {
        // An earlier attempt's branch is rolled back, and the work is repeated.
        // No commit can have been decided on it, or this attempt would not be made.
        // A first attempt lists branches only periodically, to detect a missing privilege early.
        let stamp = self.stamp.0.unsigned_abs();
        if !self.is_first || database.branches.should_list() {
            for (branch, marker_state) in self.list_branches(database).await? {
                if matches!(marker_state, MarkerState::Foreign) {
                    return Err(refuse_foreign_marker(database));
                } else if branch.stamp < stamp {
                    self.complete_branch(database, &branch, Decision::Rollback).await?;
                }
            }
        }
        let StepId { codec, transaction, index, .. } = &self.step;
        let owner = database.branches.get_owner_prefix(&codec.installation).await?;
        self.begin_action(database, Some(Branch::new(owner, transaction, *index, stamp))).await
    }

    /// Claims the `action` row, inside `branch` if given. If the row exists, returns its output, or
    /// refuses an action that was compensated or that belongs to another request.
    async fn begin_action(
        &self,
        database: &Arc<Database>,
        branch: Option<Branch>,
    ) -> Result<BeginOutcome, Error> {
        // Before the transaction: on MySQL, a read would start the step's snapshot early.
        let coverage = match self.is_in_doubt {
            true => {
                self.check_coverage(database, &mut database.pool.acquire_reserved().await?).await
            }
            false => Ok(()),
        };
        let mut step_transaction = self.open_transaction(database, Marker::Action, branch).await?;
        let connection = &mut step_transaction.connection;
        let step = &self.step;
        let branch = step_transaction.branch.as_ref();
        if Marker::Action.claim(connection, step, branch).await? == InsertOutcome::Inserted {
            coverage?;
            return Ok(BeginOutcome::Run(step_transaction, None));
        }
        // After the store has lost the transaction, a repeated request finds both rows.
        let marker_state = match (
            Marker::Action.read(connection, step).await?,
            Marker::Undo.read(connection, step).await?,
        ) {
            (MarkerState::Applied(_), MarkerState::Applied(_)) => MarkerState::Blocked,
            (action, _) => action,
        };
        step_transaction.discard_changes().await;
        match marker_state {
            MarkerState::Applied(output) => {
                step_transaction.flush_marker().await.map(|()| BeginOutcome::Done(output))
            }
            MarkerState::Blocked => Err(build_refusal("the step has already been compensated")),
            MarkerState::Foreign => Err(refuse_foreign_marker(database)),
            MarkerState::Absent => Err(report_deleted_marker()),
        }
    }

    /// Claims the `undo` row. Returns `Done` if the action never ran or is already compensated.
    async fn begin_compensation(&self, database: &Arc<Database>) -> Result<BeginOutcome, Error> {
        let mut step_transaction = self.open_transaction(database, Marker::Undo, None).await?;
        let connection = &mut step_transaction.connection;
        let step = &self.step;
        let action = if Marker::Undo.claim(connection, step, None).await? == InsertOutcome::Inserted
        {
            self.block_action(database, connection).await?
        } else {
            match Marker::Undo.read(connection, step).await? {
                MarkerState::Applied(output) => {
                    step_transaction.discard_changes().await;
                    return step_transaction
                        .flush_marker()
                        .await
                        .map(|()| BeginOutcome::Done(output));
                }
                MarkerState::Foreign => MarkerState::Foreign,
                MarkerState::Absent | MarkerState::Blocked => return Err(report_deleted_marker()),
            }
        };
        match action {
            MarkerState::Applied(output) => {
                return Ok(BeginOutcome::Run(
                    step_transaction,
                    Some(self.output.clone().unwrap_or(output)),
                ));
            }
            // The action was seen to succeed, so it is in another database.
            _ if self.output.is_some() => return Err(self.refuse_missing_marker(database)),
            // The other request's row blocks this action, and its `undo` row stays its own.
            MarkerState::Foreign => step_transaction.discard_changes().await,
            MarkerState::Absent | MarkerState::Blocked => {
                step_transaction.finish(EMPTY_OUTPUT).await?
            }
        }
        Ok(BeginOutcome::Done(EMPTY_OUTPUT.into()))
    }

    /// Blocks the action unless its row exists. Returns the row's previous state.
    async fn block_action(
        &self,
        database: &Database,
        connection: &mut Connection,
    ) -> Result<MarkerState, Error> {
        if Marker::Action.block(connection, &self.step).await? == InsertOutcome::Inserted {
            return self.check_coverage(database, connection).await.map(|()| MarkerState::Absent);
        }
        match Marker::Action.read(connection, &self.step).await? {
            MarkerState::Absent => Err(report_deleted_marker()),
            marker_state => Ok(marker_state),
        }
    }

    /// Commits the step's prepared branch, and confirms that by reading its marker.
    async fn commit_branch(&self, database: &Database) -> Result<BeginOutcome, Error> {
        self.complete_branches(database, Decision::Commit).await?;
        let marker_state = async {
            Marker::Action.read(&mut database.pool.acquire_reserved().await?, &self.step).await
        };
        let error = match marker_state.await {
            Ok(MarkerState::Applied(output)) => return Ok(BeginOutcome::Done(output)),
            Ok(MarkerState::Absent | MarkerState::Blocked | MarkerState::Foreign) => Error::new(
                Fault::Unavailable,
                "BRANCH_MISSING",
                "the step's branch is neither prepared nor committed. Was it rolled back by hand, \
                 or the database replaced? MariaDB may list it again after a restart",
            ),
            Err(error) => error,
        };
        Err(Error { in_doubt: true, ..error })
    }

    /// Rolls back the step's prepared branch, and blocks any later prepare.
    async fn roll_back_branch(&self, database: &Arc<Database>) -> Result<BeginOutcome, Error> {
        let CompletedBranches { has_own_branch, has_foreign_branch } =
            self.complete_branches(database, Decision::Rollback).await?;
        // A prepare that is still in flight locks the key, and makes this time out. The next
        // attempt finds its branch. Once the blocking row commits, no prepare can follow.
        let block = async {
            let connection = &mut self.acquire_connection(database).await?;
            if !has_own_branch
                && matches!(Marker::Action.read(connection, &self.step).await?, MarkerState::Absent)
            {
                self.check_coverage(database, connection).await?;
            }
            // Another request's branch holds the key until its own decision.
            if !has_foreign_branch
                && Marker::Action.block(connection, &self.step).await? == InsertOutcome::Duplicate
                && let MarkerState::Applied(_) = Marker::Action.read(connection, &self.step).await?
            {
                return Err(build_refusal("the step's branch has been committed; undo it by hand"));
            }
            Ok(BeginOutcome::Done(EMPTY_OUTPUT.into()))
        };
        block.await.map_err(|error| Error { in_doubt: error.in_doubt || has_own_branch, ..error })
    }

    /// Commits or rolls back the step's prepared branches, by `decision`.
    async fn complete_branches(
        &self,
        database: &Database,
        decision: Decision,
    ) -> Result<CompletedBranches, Error> {
        let mut completed = CompletedBranches::default();
        if let Some(branch) = database.branches.take_recent(&self.step)
            && self.complete_branch(database, &branch, decision).await? == Completion::Completed
        {
            return Ok(CompletedBranches { has_own_branch: true, ..completed });
        }
        for (branch, marker_state) in self.list_branches(database).await? {
            match marker_state {
                MarkerState::Foreign => completed.has_foreign_branch = true,
                _ => {
                    completed.has_own_branch |=
                        self.complete_branch(database, &branch, decision).await?
                            == Completion::Completed
                }
            }
        }
        Ok(completed)
    }

    /// Applies `decision` to the prepared `branch`, within this attempt's `send_by`.
    async fn complete_branch(
        &self,
        database: &Database,
        branch: &Branch,
        decision: Decision,
    ) -> Result<Completion, Error> {
        database.branches.complete(branch, decision, Some(self.send_by.clone())).await
    }

    /// The prepared branches with this step's transaction id and index, each with its marker.
    pub(crate) async fn list_branches(
        &self,
        database: &Database,
    ) -> Result<Vec<(Branch, MarkerState)>, Error> {
        let StepId { codec, transaction, index, .. } = &self.step;
        let branches = async {
            let mut branches = Vec::new();
            for branch in database.branches.list_prepared(&codec.installation).await? {
                if branch.step_index == *index && branch.belongs_to(transaction) {
                    let marker_state =
                        branch_marker::read_marker(&database.pool, &self.step, &branch).await?;
                    branches.push((branch, marker_state));
                }
            }
            Ok(branches)
        };
        branches.await.map_err(|error| Error { in_doubt: false, ..error })
    }

    /// Fails unless this database would have the marker of every earlier attempt that took effect.
    async fn check_coverage(
        &self,
        database: &Database,
        connection: &mut Connection,
    ) -> Result<(), Error> {
        match database.coverage.read_start(connection, &self.step.codec).await? {
            Some(start) if start <= self.created_at => Ok(()),
            Some(_) => Err(self.refuse_missing_marker(database)),
            None => {
                database.coverage.invalidate_registration();
                Err(self.refuse_missing_marker(database))
            }
        }
    }

    /// Builds the `MARKER_MISSING` error, for a step that was or may have been applied.
    pub(crate) fn refuse_missing_marker(&self, database: &Database) -> Error {
        let name = &database.name;
        let verb = if self.output.is_some() { "was" } else { "may have been" };
        let detail = format!(
            "the step {verb} applied, but database {name} has no marker for it: either \
             `databases.{name}.url` now names another database, or the marker was deleted. \
             Restore the URL and retry, or check the data and mark the step"
        );
        Error::new(Fault::Rejected, MARKER_MISSING, detail)
    }

    /// Registers `database` if needed. DDL would end a transaction, so this runs before any.
    async fn ensure_marker_table(&self, database: &Database) -> Result<(), Error> {
        if database.coverage.is_registered() {
            return Ok(());
        }
        let connection = &mut self.acquire_connection(database).await?;
        let clock = (self.stamp, self.send_by.at);
        let registered = database.coverage.register(connection, &self.step.codec, clock).await;
        registered.map_err(|error| Error { in_doubt: false, ..error })
    }

    /// Acquires a connection that enforces this attempt's `send_by`.
    async fn acquire_connection(&self, database: &Database) -> Result<Connection, Error> {
        // A connection acquired any later would be wasted on statements that then time out.
        let permit_timeout = ACQUIRE_TIMEOUT.min((self.send_by.at - Instant::now()) / 2);
        let mut connection = database.pool.acquire(permit_timeout).await?;
        connection.send_by = Some(self.send_by.clone());
        Ok(connection)
    }

    /// Starts the transaction that will hold `marker`, as `branch` if one is given.
    async fn open_transaction(
        &self,
        database: &Arc<Database>,
        marker: Marker,
        branch: Option<Branch>,
    ) -> Result<Box<StepTransaction>, Error> {
        let connection = self.acquire_connection(database).await?;
        StepTransaction::begin(connection, database, &self.step, marker, branch).await
    }
}
