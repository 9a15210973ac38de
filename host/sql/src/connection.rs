//! One pooled connection, which is reused only if its session is in a known, clean state.

use std::{sync::Arc, time::Duration};

use assent_common::lease::SendDeadline;
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use crate::{
    Dialect, Error, Fault, ResultLimit, Rows, Statement, Value, mysql,
    pool_options::ACQUIRE_TIMEOUT, postgres, raw::RawConnection, session::SessionConfig, sqlite,
};

/// How long a connection may hold a prepared branch. It is then closed, so that another node can
/// complete the branch.
pub(crate) const ATTACHED_BRANCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to a database of any dialect, with its transaction state.
pub struct Connection {
    raw: RawConnection,
    pub(crate) permit: OwnedSemaphorePermit,
    /// A prepared branch is attached to it, which closing it releases.
    pub(crate) holds_branch: bool,
    /// Nothing but a rollback is sent after this deadline.
    pub send_by: Option<SendDeadline>,
    /// The maximum size of one statement's result.
    pub limit: ResultLimit,
    config: Arc<SessionConfig>,
    /// A step's statements have run on it. Unless `release` resets it, it is closed on drop.
    needs_reset: bool,
    /// Its session has state that no statement can reset.
    must_close: bool,
    state: State,
    /// Set while a reply is awaited, so it stays set if that future is dropped. Prevents reuse.
    is_poisoned: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Autocommit,
    InTransaction,
    /// A statement failed. PostgreSQL would now answer a commit or prepare with a silent
    /// rollback, and after a deadlock MySQL would commit each further statement by itself.
    Aborted,
}

impl Connection {
    /// Wraps `raw` in autocommit mode, with no deadline or limit. `permit` is held until drop.
    pub(crate) fn new(
        raw: RawConnection,
        permit: OwnedSemaphorePermit,
        config: Arc<SessionConfig>,
    ) -> Self {
        let limit = ResultLimit { rows: usize::MAX, bytes: usize::MAX };
        Self {
            raw,
            permit,
            holds_branch: false,
            send_by: None,
            limit,
            config,
            needs_reset: false,
            must_close: false,
            state: State::Autocommit,
            is_poisoned: false,
        }
    }

    /// The SQL dialect of the database.
    pub fn dialect(&self) -> Dialect {
        self.raw.dialect()
    }

    /// Runs one of the host's own statements, with a `?` for each value in every dialect.
    /// Binary columns return as text. After a failure inside a transaction, only
    /// [`Self::rollback`] works.
    pub async fn run(&mut self, sql: &str, values: &[Value]) -> Result<Rows, Error> {
        let statement = Statement::parse_positional(sql, self.dialect())?;
        let mut rows = self.execute(&statement, values, false).await?;
        rows.rows.iter_mut().flatten().for_each(Value::convert_bytes_to_text);
        Ok(rows)
    }

    /// Runs a step's statement in the open transaction. `values` has one entry for each of the
    /// statement's `names`.
    pub(crate) async fn run_statement(
        &mut self,
        statement: &Statement<'_>,
        values: &[Value],
    ) -> Result<Rows, Error> {
        self.needs_reset = self.dialect() != Dialect::Sqlite;
        self.must_close |= statement.has_user_variable;
        self.execute(statement, values, true).await
    }

    /// Runs `statement` through the dialect's driver. `is_step` is false for the host's own.
    async fn execute(
        &mut self,
        statement: &Statement<'_>,
        values: &[Value],
        is_step: bool,
    ) -> Result<Rows, Error> {
        if statement.names.len() != values.len() {
            let message = format!(
                "the statement was given {} values for {} placeholders",
                values.len(),
                statement.names.len()
            );
            return Err(Error::new(Fault::Rejected, "BAD_STATEMENT", message));
        }
        self.start_round_trip()?;
        let deadline = self.send_by.as_ref().map(|send_by| send_by.at);
        let result = match &mut self.raw {
            RawConnection::MySql(driver) => {
                mysql::run_statement(driver, statement, values, self.limit, is_step).await
            }
            RawConnection::Postgres(driver) => {
                let typings = is_step.then_some(&self.config.typings);
                postgres::run_statement(driver, statement, values, self.limit, typings).await
            }
            RawConnection::Sqlite(driver) => {
                sqlite::run_statement(driver, statement, values, self.limit, deadline).await
            }
            RawConnection::Custom(_) => unreachable!("no URL selects a custom driver"),
        };
        self.finish_round_trip(result)
    }

    /// Sends `sql` unprepared, so it may be DDL or several statements. Returns rows only on MySQL.
    pub async fn run_script(&mut self, sql: &str) -> Result<Rows, Error> {
        self.start_round_trip()?;
        let sql = AssertSqlSafe(sql).into_sql_str();
        let result = match &mut self.raw {
            RawConnection::MySql(driver) => {
                mysql::collect_rows(driver.fetch_many(sql), self.limit).await
            }
            raw => raw.execute_script(sql).await.map(|()| Rows::default()).map_err(Into::into),
        };
        self.finish_round_trip(result)
    }

    /// Starts a transaction. On SQLite it takes the write lock immediately.
    pub async fn begin(&mut self) -> Result<(), Error> {
        let begin = match self.dialect() {
            // Under contention, SQLite fails without waiting when a reader upgrades to a writer.
            Dialect::Sqlite => "BEGIN IMMEDIATE".into(),
            Dialect::Postgres => format!("BEGIN; {}", self.format_transaction_timeouts()),
            Dialect::MySql => "BEGIN".into(),
        };
        self.begin_with(&begin).await
    }

    /// Returns PostgreSQL statements that limit the transaction to `send_by`, or an empty string if
    /// that is unset. Without them, locks would outlast a cancelled call or a failed node.
    fn format_transaction_timeouts(&self) -> String {
        let Some(send_by) = &self.send_by else { return String::new() };
        let remaining_ms = (send_by.at - Instant::now()).as_millis().clamp(1, i32::MAX as u128);
        format!(
            "SET LOCAL statement_timeout = {remaining_ms};
             SET LOCAL idle_in_transaction_session_timeout = {remaining_ms}"
        )
    }

    /// Commits the open transaction. If the reply is lost, the error is in doubt.
    pub async fn commit(&mut self) -> Result<(), Error> {
        self.end_with("COMMIT").await
    }

    /// Rolls back the open transaction, if any. If that fails, the connection is closed on drop.
    pub async fn rollback(&mut self) {
        self.rollback_with("ROLLBACK").await;
    }

    /// Starts a transaction by running `sql`. Panics if one is open.
    pub(crate) async fn begin_with(&mut self, sql: &str) -> Result<(), Error> {
        assert!(self.state == State::Autocommit, "transactions do not nest");
        self.state = State::InTransaction;
        let (Dialect::MySql, Some(send_by)) = (self.dialect(), &self.send_by) else {
            return self.run_script(sql).await.map(drop);
        };
        // MySQL has no other way to release the locks of a node that has become unreachable.
        let seconds = (send_by.at - Instant::now() + ATTACHED_BRANCH_TIMEOUT).as_secs() + 2;
        self.run_script(&format!("SET wait_timeout = {seconds}; {sql}")).await.map(drop)
    }

    /// Ends the transaction by running `sql`. A failure poisons the connection.
    pub(crate) async fn end_with(&mut self, sql: &str) -> Result<(), Error> {
        self.check_can_send()?;
        // So that a lost reply counts as in doubt.
        self.state = State::Autocommit;
        let result = self.run_script(sql).await;
        self.is_poisoned |= result.is_err();
        result.map(drop)
    }

    /// Rolls back any open transaction by running `sql`, even after `send_by`.
    pub(crate) async fn rollback_with(&mut self, sql: &str) {
        if self.state != State::Autocommit {
            let send_by = self.send_by.take();
            self.state = State::InTransaction;
            self.is_poisoned |= self.end_with(sql).await.is_err();
            self.send_by = send_by;
        }
    }

    /// On PostgreSQL, restores the role and all settings inside the open transaction, so that the
    /// marker's update and the commit do not depend on the step's `search_path` or
    /// `synchronous_commit`. Deferred triggers run first, under the step's settings.
    pub(crate) async fn restore_settings(&mut self) -> Result<(), Error> {
        if self.dialect() != Dialect::Postgres || !self.needs_reset {
            return Ok(());
        }
        let script = format!(
            "SET CONSTRAINTS ALL IMMEDIATE; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL;
             {}; {}",
            self.config.setup,
            self.format_transaction_timeouts()
        );
        self.run_script(&script).await.map(drop)
    }

    /// Resets the session in the background, and then returns the connection to its pool.
    /// If the reset fails, the connection is closed.
    pub(crate) fn release(mut self) {
        if !self.needs_reset || self.must_close {
            return;
        }
        let script = self.config.format_cleanup(self.dialect());
        self.send_by = None;
        tokio::spawn(async move {
            let reset = tokio::time::timeout(ACQUIRE_TIMEOUT, self.run_script(&script));
            self.needs_reset = !matches!(reset.await, Ok(Ok(_)));
            drop(self);
        });
    }

    /// Fails if the connection is poisoned, its transaction has failed, or `send_by` has passed.
    fn check_can_send(&self) -> Result<(), Error> {
        let (code, message) = if self.is_poisoned {
            ("CONNECTION_FAILED", "the connection was left in an unknown state")
        } else if self.state == State::Aborted {
            ("TRANSACTION_FAILED", "an earlier statement of this transaction failed")
        } else if self.send_by.as_ref().is_some_and(SendDeadline::has_passed) {
            ("TOO_LATE", SendDeadline::EXPIRED_MESSAGE)
        } else {
            return Ok(());
        };
        Err(Error::new(Fault::Unavailable, code, message))
    }

    /// Checks that a statement may be sent, and poisons the connection until its reply arrives.
    fn start_round_trip(&mut self) -> Result<(), Error> {
        self.check_can_send().inspect(|()| self.is_poisoned = true)
    }

    /// Updates the connection's state from `result`. An error inside a transaction aborts that
    /// transaction, and is therefore not in doubt.
    fn finish_round_trip(&mut self, mut result: Result<Rows, Error>) -> Result<Rows, Error> {
        self.is_poisoned = result.as_ref().is_err_and(|error| error.in_doubt);
        if let (Err(error), State::InTransaction) = (&mut result, self.state) {
            error.in_doubt = false;
            self.state = State::Aborted;
        }
        result
    }
}

impl Drop for Connection {
    /// Closes the connection instead of returning it to the pool, unless its session is clean.
    fn drop(&mut self) {
        // The pool only pings a returned connection, and would reuse one with an open transaction.
        if self.is_poisoned
            || self.holds_branch
            || self.needs_reset
            || self.must_close
            || self.state != State::Autocommit
        {
            self.raw.close_on_drop();
        }
    }
}
