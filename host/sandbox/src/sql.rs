//! The SQL capability. A guest supplies statements; the host supplies the
//! transaction around them, identified by the running call.

use std::sync::Arc;

use assent_capabilities::{Grants, Invocation};
use assent_protocol::{CallKind, ErrorCode, Json, Outcome, Reply, Resolution, Tree, limits};
use assent_sql::{
    Attempt, BeginOutcome, Database, Dialect, Error, Fault, MARKER_TABLE, POOL_BUSY, ResultLimit,
    Statement, StepId, StepTransaction, Value,
};
use serde_json::value::RawValue;

use crate::bindings::sql as wit;

const MAX_ROWS: usize = 10_000;
const MAX_STATEMENT_BYTES: usize = 64 << 10;
const MAX_VALUES_BYTES: usize = 4 << 20;
const MAX_NAME_DEPTH: usize = 16;
/// None of these can end a transaction or run DDL, which on MySQL commits.
const ALLOWED_VERBS: [&str; 9] =
    ["SELECT", "INSERT", "UPDATE", "DELETE", "WITH", "VALUES", "MERGE", "REPLACE", "TABLE"];

/// The SQL state of one adapter call. Between calls it has no attempt and no transaction.
pub(crate) struct SqlSession {
    grants: Arc<Grants>,
    call: Option<(CallKind, Attempt)>,
    step_transaction: Option<Box<StepTransaction>>,
    /// Whether the latest `begin` or `recall` timed out waiting for a pooled connection.
    pool_exhausted: bool,
    /// Whether the database served the start of the call's latest transaction.
    pub is_available: Option<bool>,
}

impl SqlSession {
    /// Creates a session with no call, in which every database access fails.
    pub fn new_closed(grants: Arc<Grants>) -> Self {
        Self {
            grants,
            call: None,
            step_transaction: None,
            pool_exhausted: false,
            is_available: None,
        }
    }

    /// Creates the session for one invocation. It stays closed if no database is granted.
    pub fn for_invocation(Invocation { transaction, call, grants, send_by }: &Invocation) -> Self {
        let closed = Self::new_closed(Arc::clone(grants));
        if grants.sql.databases.is_empty() {
            return closed;
        }
        let phase_progress = transaction.progress.steps[call.step].current_phase.as_ref();
        let attempt = Attempt {
            step: StepId::new(&grants.sql.codec, transaction, call.step.get())
                .expect("a call names a step of its transaction"),
            mode: transaction.plan.steps()[call.step].mode,
            phase: call.phase,
            output: call.output.as_ref().map(|output| output.as_str().into()),
            is_first: call.attempt == 1,
            is_in_doubt: transaction.progress.recovery.is_some()
                || phase_progress
                    .is_some_and(|phase_progress| phase_progress.in_doubt_until.is_some()),
            created_at: transaction.plan.created_at,
            stamp: call.send_by,
            send_by: send_by.clone(),
        };
        Self { call: Some((call.kind, attempt)), ..closed }
    }

    /// Rolls back any transaction that the guest left open. A cancelled call drops it instead.
    pub async fn end_call(&mut self) {
        self.call = None;
        if let Some(step_transaction) = self.step_transaction.take() {
            Box::pin(step_transaction.roll_back()).await;
        }
    }

    /// Sets the code of a retry `reply` to `Busy` if the pool was exhausted, so that queueing does
    /// not open the breaker or park the step. If the database is failing, the calls that do get a
    /// connection report that.
    pub fn mark_pool_exhausted(&self, mut reply: Reply) -> Reply {
        if self.pool_exhausted
            && let Reply::Outcome(Outcome::Retry(reason, _))
            | Reply::Resolution(Resolution::Retry(reason, _)) = &mut reply
        {
            reason.code = ErrorCode::Busy;
        }
        reply
    }

    /// Records whether `result` shows an exhausted pool or an unavailable database, and returns it.
    fn record_availability<T>(&mut self, result: Result<T, Error>) -> Result<T, wit::Failure> {
        self.pool_exhausted = result.as_ref().is_err_and(|error| error.code == POOL_BUSY);
        let is_unavailable = result.as_ref().is_err_and(|error| error.fault == Fault::Unavailable);
        self.is_available = Some(!is_unavailable);
        Ok(result?)
    }

    /// Takes the open transaction. An error means that there is none.
    fn take_transaction(&mut self) -> Result<Box<StepTransaction>, wit::Failure> {
        self.step_transaction
            .take()
            .ok_or_else(|| build_refusal("no transaction is open; call `begin` first"))
    }

    /// Returns the database `name` and the running call. An error means that it is not granted.
    fn get_granted_database(
        &self,
        name: &str,
    ) -> Result<(&Arc<Database>, &(CallKind, Attempt)), wit::Failure> {
        let grants = &self.grants;
        grants.sql.databases.get(name).zip(self.call.as_ref()).ok_or_else(|| {
            wit::Failure::Retry(format!(
                "the database {name:?} is not granted; add it to participants.{}.databases",
                grants.participant
            ))
        })
    }
}

impl wit::Host for SqlSession {
    /// Opens the step's transaction on `database`, or returns `Done` if the phase is already
    /// applied. Refused during `resolve`, and while a transaction is open.
    async fn begin(&mut self, database: String) -> Result<wit::Begun, wit::Failure> {
        let (database, (kind, attempt)) = self.get_granted_database(&database)?;
        if *kind == CallKind::Resolve {
            return Err(build_refusal("`resolve` must not change data; use `recall`"));
        } else if self.step_transaction.is_some() {
            return Err(build_refusal("a transaction is already open"));
        }
        let begun = attempt.begin(database).await;
        match self.record_availability(begun)? {
            BeginOutcome::Done(output) => Ok(wit::Begun::Done(output)),
            BeginOutcome::Run(mut step_transaction, output) => {
                step_transaction.connection.limit =
                    ResultLimit { rows: MAX_ROWS, bytes: self.grants.sql.max_result_bytes };
                self.step_transaction = Some(step_transaction);
                Ok(wit::Begun::Run(output))
            }
        }
    }

    /// Runs `statement` with `values` in the open transaction, which any failure rolls back.
    async fn execute(
        &mut self,
        statement: String,
        values: String,
    ) -> Result<wit::Rows, wit::Failure> {
        let mut step_transaction = self.take_transaction()?;
        let result = execute_statement(&mut step_transaction, &statement, &values).await;
        match result {
            Ok(_) => self.step_transaction = Some(step_transaction),
            // MySQL would let the rest of the transaction commit without this statement.
            Err(_) => step_transaction.roll_back().await,
        }
        result
    }

    /// Completes the open transaction with `output`, which must be JSON of at most 1 MiB.
    async fn finish(&mut self, output: String) -> Result<(), wit::Failure> {
        let step_transaction = self.take_transaction()?;
        // Detected after the commit, either error would leave the step permanently in doubt.
        if output.len() > limits::MAX_PAYLOAD_BYTES {
            return Err(build_refusal("the output is over 1 MiB; return fewer rows"));
        }
        let output = Json::parse(output).map_err(|_| build_refusal("the output is not JSON"))?;
        Ok(step_transaction.finish(output.as_str()).await?)
    }

    /// Returns the output that `database` recorded for this phase, or `None` if it was not applied.
    async fn recall(&mut self, database: String) -> Result<Option<String>, wit::Failure> {
        let (database, (_, attempt)) = self.get_granted_database(&database)?;
        let output = attempt.resolve_output(database).await;
        self.record_availability(output)
    }
}

/// Validates the guest's `sql`, binds its named placeholders from the JSON `values`, and runs it.
async fn execute_statement(
    step_transaction: &mut StepTransaction,
    sql: &str,
    values: &str,
) -> Result<wit::Rows, wit::Failure> {
    if sql.len() > MAX_STATEMENT_BYTES || values.len() > MAX_VALUES_BYTES {
        return Err(build_refusal("the statement exceeds 64 KiB, or its values exceed 4 MiB"));
    }
    let dialect = step_transaction.connection.dialect();
    let statement = Statement::parse_named(sql, dialect)?;
    // A procedure can commit on MySQL, but not inside a transaction on PostgreSQL.
    let verbs = ALLOWED_VERBS.into_iter().chain((dialect == Dialect::Postgres).then_some("CALL"));
    if !verbs.clone().any(|verb| verb.eq_ignore_ascii_case(statement.verb)) {
        let verbs = verbs.collect::<Vec<_>>().join(", ");
        return Err(build_refusal(format!("a statement must start with one of {verbs}")));
    } else if sql.to_ascii_lowercase().contains(MARKER_TABLE) {
        return Err(build_refusal(format!("only the host may use {MARKER_TABLE}")));
    }
    let values = look_up_values(&statement.names, values).map_err(build_refusal)?;
    let rows = step_transaction.execute(&statement, &values).await?;
    if let Some(name) = rows.find_ambiguous_column() {
        return Err(build_refusal(format!("two columns are named {name:?}; rename one with AS")));
    }
    Ok(wit::Rows { count: rows.count, rows: rows.to_json() })
}

/// Returns the value at each dotted path of `names` in the JSON `values`. A name that ends in `?`
/// defaults to null. Each container is parsed once.
fn look_up_values(names: &[&str], values: &str) -> Result<Vec<Value>, String> {
    let root: &RawValue = serde_json::from_str(values).map_err(|_| "the values are not JSON")?;
    let mut tree = Tree::from(root);
    let mut bound_values = Vec::new();
    let mut byte_count = 0;
    for name in names {
        let path = name.trim_end_matches('?');
        let tokens = Vec::from_iter(path.splitn(MAX_NAME_DEPTH, '.').map(String::from));
        let value = tree.get(&tokens).and_then(|text| serde_json::from_str::<&RawValue>(text).ok());
        let value = value.or(name.ends_with('?').then_some(RawValue::NULL));
        let value = value.ok_or_else(|| format!("there is no value for :{path}"))?;
        byte_count += value.get().len();
        if byte_count > MAX_VALUES_BYTES {
            return Err("the statement binds more than 4 MiB".into());
        }
        bound_values.push(Value::from_json(value).map_err(|reason| format!(":{path}: {reason}"))?);
    }
    Ok(bound_values)
}

/// Builds the failure that tells the guest that no retry can succeed, because of `reason`.
fn build_refusal(reason: impl Into<String>) -> wit::Failure {
    wit::Failure::Refused(reason.into())
}

impl From<Error> for wit::Failure {
    fn from(error: Error) -> Self {
        let reason = format!("{} [{}]", error.detail, error.code);
        match (error.in_doubt, error.is_transient()) {
            (true, _) => Self::Unknown(reason),
            (false, true) => Self::Retry(reason),
            (false, false) => Self::Refused(reason),
        }
    }
}
