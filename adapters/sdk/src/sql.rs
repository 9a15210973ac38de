//! Statements on one of the host's databases, applied once for each step and phase.
//!
//! The host opens the transaction or XA branch that the running call needs, and
//! keeps a marker row in it, so every phase may be declared idempotent.
//!
//! ```no_run
//! # use assent_adapter::{Call, Json, Outcome, Result, sql::{self, Begun}};
//! fn perform(call: &Call) -> Result<Outcome> {
//!     let mut work = match sql::begin("shop")? {
//!         Begun::Done(output) => return Ok(Outcome::applied(output)),
//!         Begun::Run(work) => work,
//!     };
//!     work.execute("INSERT INTO audit (note) VALUES (:note)", &call.input)?;
//!     work.finish(Json::from(()))
//! }
//! ```
//!
//! The native test host has no database. Try this part with `assent adapter call`.

use crate::bindings::assent::adapter::sql::{self as host, Failure};
use crate::{Error, Json, Outcome, Resolution, Result, effects};

/// The result of [`begin`].
#[derive(Debug)]
pub enum Begun {
    /// The phase has not been applied: run its statements.
    Run(Work),
    /// No statements need to run: return `applied` with this output.
    Done(Json),
}

/// An open transaction. It is rolled back if a statement fails, or the call ends first.
#[derive(Debug)]
pub struct Work {
    /// In a compensation, the output of the action to undo.
    pub action_output: Option<Json>,
}

/// The result of one statement.
#[derive(Debug)]
pub struct Rows {
    /// Rows returned or, if there are none, rows that the statement matched.
    pub count: u64,
    /// An array with one object for each row returned.
    pub rows: Json,
}

/// Begins this call's phase on `database`, which the description must declare in `needs_database`.
pub fn begin(database: &str) -> Result<Begun> {
    let effect = effects::record();
    match host::begin(database) {
        Ok(host::Begun::Done(output)) => Ok(Begun::Done(Json::new_unchecked(output))),
        Ok(host::Begun::Run(output)) => {
            effect.rule_out();
            Ok(Begun::Run(Work { action_output: output.map(Json::new_unchecked) }))
        }
        Err(failure) => Err(convert_failure(failure, effect)),
    }
}

/// Determines from the marker row in `database` whether this call's phase took effect.
pub fn resolve(database: &str) -> Result<Resolution> {
    let output =
        host::recall(database).map_err(|failure| convert_failure(failure, effects::record()))?;
    Ok(output.map_or(Resolution::NotApplied, Resolution::Applied))
}

impl Work {
    /// Runs `statement`. `:a.b` in it is bound to member `b` of member `a` of `values`.
    pub fn execute(&mut self, statement: &str, values: &Json) -> Result<Rows> {
        match host::execute(statement, values.as_str()) {
            Ok(host::Rows { count, rows }) => Ok(Rows { count, rows: Json::new_unchecked(rows) }),
            Err(failure) => Err(convert_failure(failure, effects::record())),
        }
    }

    /// Commits the transaction, or prepares it in `prepare`. A repeat of the phase gets `output`.
    pub fn finish(self, output: Json) -> Result<Outcome> {
        let effect = effects::record();
        host::finish(output.as_str()).map_err(|failure| convert_failure(failure, effect))?;
        Ok(Outcome::applied(output))
    }
}

/// Converts `failure` to an error, and rules out `effect` unless the result is unknown.
fn convert_failure(failure: Failure, effect: effects::Effect) -> Error {
    let error = match failure {
        Failure::Unknown(reason) => return Error::retry(reason),
        Failure::Retry(reason) => Error::retry(reason),
        Failure::Refused(reason) => Error::refused(reason),
    };
    effect.rule_out();
    error
}
