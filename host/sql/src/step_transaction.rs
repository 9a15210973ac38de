//! The database transaction in which a step's statements run, together with its marker.

use std::sync::Arc;

use crate::{
    Branch, Connection, Database, Error, Rows, Statement, StepId, Value, branch_marker,
    marker::Marker, step_error::classify_as_setup_error,
};

/// An open transaction that holds its marker. Dropping it rolls it back.
pub struct StepTransaction {
    pub connection: Connection,
    database: Arc<Database>,
    step: StepId,
    marker: Marker,
    pub(crate) branch: Option<Branch>,
}

impl StepTransaction {
    /// Starts the transaction on `connection` that will hold `marker` of `step` in `database`, as
    /// `branch` if one is given.
    pub(crate) async fn begin(
        mut connection: Connection,
        database: &Arc<Database>,
        step: &StepId,
        marker: Marker,
        branch: Option<Branch>,
    ) -> Result<Box<Self>, Error> {
        match &branch {
            Some(branch) => database.branches.start(&mut connection, branch).await?,
            None => connection.begin().await?,
        }
        Ok(Self { connection, database: database.clone(), step: step.clone(), marker, branch }
            .into())
    }

    /// Runs `statement` in the transaction. `values` has one entry for each of its `names`.
    pub async fn execute(
        &mut self,
        statement: &Statement<'_>,
        values: &[Value],
    ) -> Result<Rows, Error> {
        self.database.storage_engines.check_statement(statement).await?;
        self.connection.run_statement(statement, values).await
    }

    /// Stores `output` in the marker, and then commits, or prepares if this is a branch.
    pub async fn finish(self, output: &str) -> Result<(), Error> {
        let Self { mut connection, database, step, marker, branch } = self;
        connection.restore_settings().await?;
        let record = async {
            marker.record(&mut connection, &step, branch.as_ref(), output).await?;
            match &branch {
                Some(branch) => {
                    branch_marker::publish_marker(&database.pool, &step, branch, output).await
                }
                None => Ok(()),
            }
        };
        record.await.map_err(|error| classify_as_setup_error(&database, error))?;
        if let Some(branch) = branch {
            database.branches.prepare(connection, branch.clone()).await?;
            database.branches.insert_recent(&step, branch);
        } else {
            connection.commit().await?;
            connection.release();
        }
        Ok(())
    }

    /// Rolls back immediately, and returns the connection to its pool. Dropping would close it.
    pub async fn roll_back(mut self) {
        self.discard_changes().await;
        self.connection.release();
    }

    /// Rolls back the transaction, and keeps the connection.
    pub(crate) async fn discard_changes(&mut self) {
        match &self.branch {
            Some(branch) => {
                self.database.branches.roll_back_active(&mut self.connection, branch).await
            }
            None => self.connection.rollback().await,
        }
    }

    /// Makes the marker that an earlier attempt wrote durable, so that its output may be reported.
    pub(crate) async fn flush_marker(mut self) -> Result<(), Error> {
        self.marker.flush(&mut self.connection, &self.step).await
    }
}
