//! `builtin:sql`: the operator's statements, with values from the step.
//!
//! The host manages the database transaction and applies each phase once. This adapter selects
//! the statements to run, checks their row counts and builds the output from their rows.
//! The manual is `docs/sql.md`.

mod statement;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use assent_adapter::sql::{self, Begun};
use assent_adapter::{
    Adapter, Call, Description, Error, Json, Mode, Operation, Outcome, Phase, Resolution, Result,
};
use serde::{Deserialize, Serialize};

use crate::statement::Statement;

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// The settings of one SQL participant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    database: String,
    operations: BTreeMap<String, OperationSettings>,
}

/// The statements of one operation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OperationSettings {
    statements: Vec<Statement>,
    /// Without it the operation cannot be a saga step.
    compensate: Option<Vec<Statement>>,
}

/// The values that placeholders can name. The caller's data is nested under `input`, so it cannot
/// override the other fields.
#[derive(Serialize)]
struct PlaceholderValues<'a> {
    input: &'a Json,
    output: &'a Json,
    context: Option<&'a str>,
    resource_id: Option<&'a str>,
    transaction: &'a str,
    step: &'a str,
}

impl Adapter for Settings {
    /// Requests the database, validates the statements, and lists each operation as idempotent.
    /// Only an operation with `compensate` statements supports saga mode.
    fn describe(&self) -> Description {
        let mut description = Description::new().needs_database(&self.database).reusable();
        if self.operations.is_empty() {
            description = description.problem("operations: add one, with its `statements`");
        }
        for (name, operation) in &self.operations {
            if operation.statements.is_empty() {
                description = description.problem(format!("operations.{name}.statements: add one"));
            }
            let compensation = operation.compensate.as_deref().unwrap_or_default();
            for (key, statements) in
                [("statements", &operation.statements[..]), ("compensate", compensation)]
            {
                let add_key_prefix = |problem| format!("operations.{name}.{key}{problem}");
                description
                    .problems
                    .extend(statement::list_problems(statements).map(add_key_prefix));
            }
            let modes = Mode::ALL
                .into_iter()
                .filter(|mode| *mode != Mode::Saga || operation.compensate.is_some());
            description =
                description.operation(Operation::named(name).modes(modes).idempotent(Phase::ALL));
        }
        description
    }

    /// Runs the statements for `call` in one database transaction.
    /// If the phase was already applied, returns its recorded output instead.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        let operation = self.operations.get(&call.operation);
        let statements = match call.phase {
            Phase::Compensate if call.mode != Mode::TwoPhase => {
                operation.and_then(|operation| operation.compensate.as_ref())
            }
            _ => operation.map(|operation| &operation.statements),
        };
        let statements = statements.ok_or_else(|| {
            Error::refused(format!("no statements are set to {} {:?}", call.phase, call.operation))
        })?;
        let mut work = match sql::begin(&self.database)? {
            Begun::Done(output) => return Ok(Outcome::applied(output)),
            Begun::Run(work) => work,
        };
        let mut output_members = BTreeMap::new();
        for (index, statement) in statements.iter().enumerate() {
            let partial_output = Json::of(&output_members)?;
            let values = Json::of(&PlaceholderValues {
                input: &call.input,
                output: work.action_output.as_ref().unwrap_or(&partial_output),
                context: call.context.as_deref(),
                resource_id: call.resource_id.as_deref(),
                transaction: &call.transaction,
                step: &call.step,
            })?;
            let label = format!("statement {}", index + 1);
            let rows =
                work.execute(&statement.sql, &values).map_err(|error| error.context(&label))?;
            output_members.extend(statement.check_rows(rows, &label)?);
        }
        work.finish(Json::of(&output_members)?)
    }

    /// Asks the host whether the database records the phase as applied.
    fn resolve(&self, _: &Call) -> Result<Resolution> {
        sql::resolve(&self.database)
    }
}

assent_adapter::export!(Settings);
