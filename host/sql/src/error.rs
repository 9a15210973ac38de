//! Database errors: whether a retry can succeed, and whether the statement may have taken effect.

use std::fmt;

use sqlx::{
    error::DatabaseError,
    mysql::MySqlDatabaseError,
    postgres::{PgDatabaseError, PgSeverity},
    sqlite::SqliteError,
};

/// The message for an invalid URL. The driver's own message could quote the password.
pub const MALFORMED_URL: &str =
    "the URL is malformed; check its options, and percent-encode the password's punctuation";

/// A failed database operation. It prints only its code, as a server message may quote row values.
#[derive(Clone)]
pub struct Error {
    pub fault: Fault,
    /// The server's error number or SQLSTATE, or one of the host's own codes.
    pub code: String,
    /// May quote a payload, so it must not be logged.
    pub detail: String,
    /// False if the statement provably had no effect, once any open transaction is rolled back.
    pub in_doubt: bool,
}

/// The class of an error, which determines whether it is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A constraint, a bad value, or a statement that is wrong or not permitted.
    Rejected,
    /// A deadlock, a lock timeout or a serialization failure.
    Contended,
    /// The server is down, full, read-only or unreachable.
    Unavailable,
}

impl Error {
    /// Creates an error that is not in doubt.
    pub fn new(fault: Fault, code: &str, detail: impl Into<String>) -> Self {
        Self { fault, code: code.into(), detail: detail.into(), in_doubt: false }
    }

    /// Reclassifies the error as `fault`, and as not in doubt.
    pub(crate) fn with_fault(self, fault: Fault) -> Self {
        Self { fault, in_doubt: false, ..self }
    }

    /// Appends `remedy` to the error's detail.
    pub(crate) fn with_remedy(self, remedy: &str) -> Self {
        Self { detail: format!("{}; {remedy}", self.detail), ..self }
    }

    /// Whether the statement names a table that does not exist. SQLite has no code for that.
    pub(crate) fn is_missing_table(&self) -> bool {
        matches!(&*self.code, "42P01" | "1146") || self.detail.starts_with("no such table")
    }

    /// Whether the same statement could succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.fault, Fault::Contended | Fault::Unavailable)
    }
}

impl From<sqlx::Error> for Error {
    /// The result is in doubt unless the server itself rejected the statement.
    fn from(error: sqlx::Error) -> Self {
        let (fault, code, detail) = match &error {
            sqlx::Error::Database(error) => {
                let (fault, code) = classify_database_error(&**error);
                (fault, code, error.message().into())
            }
            // The driver cannot describe some PostgreSQL types, such as multiranges.
            sqlx::Error::ColumnDecode { source, .. }
                if source.to_string().contains("type code") =>
            {
                let detail =
                    "a result column or placeholder has an unsupported type; cast it to text";
                return Self { in_doubt: true, ..Self::new(Fault::Rejected, "BAD_COLUMN", detail) };
            }
            sqlx::Error::PoolTimedOut => {
                (Fault::Unavailable, "UNREACHABLE".into(), "no connection could be made".into())
            }
            other => (Fault::Unavailable, "CONNECTION_FAILED".into(), other.to_string()),
        };
        Self { fault, code, detail, in_doubt: fault == Fault::Unavailable }
    }
}

/// Classifies a driver's `error`. One that did not come from the server is `Unavailable`.
pub fn classify_error(error: &sqlx::Error) -> Fault {
    error.as_database_error().map_or(Fault::Unavailable, |error| classify_database_error(error).0)
}

/// Returns the class and the code of a server's `error`.
fn classify_database_error(error: &dyn DatabaseError) -> (Fault, String) {
    let sqlstate = error.code().unwrap_or_default();
    if let Some(error) = error.try_downcast_ref::<MySqlDatabaseError>() {
        return (classify_mysql(error.number(), &sqlstate), error.number().to_string());
    }
    let fault = match error.try_downcast_ref::<PgDatabaseError>() {
        Some(error) => classify_postgres(error),
        None if error.try_downcast_ref::<SqliteError>().is_some() => classify_sqlite(&sqlstate),
        None => classify_sqlstate(&sqlstate),
    };
    (fault, sqlstate.into())
}

/// Classifies the `extended_code` of a SQLite error by its primary code.
fn classify_sqlite(extended_code: &str) -> Fault {
    match extended_code.parse::<u32>().map(|code| code & 0xff) {
        // BUSY and LOCKED; then ERROR, TOOBIG, CONSTRAINT, MISMATCH and RANGE.
        Ok(5 | 6) => Fault::Contended,
        Ok(1 | 18 | 19 | 20 | 25) => Fault::Rejected,
        _ => Fault::Unavailable,
    }
}

/// MySQL reports most errors under the catch-all state HY000, so the number decides first.
fn classify_mysql(number: u16, sqlstate: &str) -> Fault {
    match number {
        // Lock timeouts, a row changed since the snapshot, and XA deadlocks.
        1020 | 1205 | 1613 | 1614 | 3572 => Fault::Contended,
        // The server's own limits, which it reports as syntax errors.
        1203 | 1226 | 1461 => Fault::Unavailable,
        // Invalid values and failed checks.
        1265
        | 1267
        | 1270
        | 1271
        | 1300
        | 1364
        | 1366
        | 1369
        | 1411
        | 1423
        | 1525
        | 1526
        | 1977
        | 3037
        | 3105
        | 3636
        | 3643
        | 3685..=3697
        | 3819
        | 3854
        | 3988 => Fault::Rejected,
        // Invalid statements.
        1093
        | 1096
        | 1111
        | 1191
        | 1210
        | 1221
        | 1288
        | 1295
        | 1348
        | 1393..=1395
        | 1442
        | 1471
        | 3065 => Fault::Rejected,
        _ if sqlstate == "40001" => Fault::Contended,
        // A trigger's `SIGNAL`, with a default number or one above those of the server.
        1643 | 1644 | 20_000.. => Fault::Rejected,
        _ => classify_sqlstate(sqlstate),
    }
}

/// Classifies a PostgreSQL `error` by its SQLSTATE, severity and reporting routine.
fn classify_postgres(error: &PgDatabaseError) -> Fault {
    match (error.code(), error.routine()) {
        ("40001" | "40P01" | "55P03", _) => Fault::Contended,
        _ if is_stale_plan(error) => Fault::Contended,
        _ if error.severity() != PgSeverity::Error => Fault::Unavailable,
        // PL/pgSQL's `RAISE` with any `ERRCODE`; then, for example, `currval` before `nextval`.
        (_, Some("exec_stmt_raise")) | ("55000" | "25001", _) => Fault::Rejected,
        (sqlstate, _) => classify_sqlstate(sqlstate),
    }
}

/// Whether a cached statement failed because DDL changed the type of a result column.
fn is_stale_plan(error: &PgDatabaseError) -> bool {
    (error.code(), error.routine()) == ("0A000", Some("RevalidateCachedQuery"))
}

/// Classifies `sqlstate` by its first two characters. The listed classes concern the server or the
/// connection. Any other concerns the statement, or was defined by the application.
fn classify_sqlstate(sqlstate: &str) -> Fault {
    match sqlstate.get(..2) {
        None
        | Some(
            "08" | "25" | "26" | "28" | "3D" | "40" | "53" | "55" | "57" | "58" | "70" | "72"
            | "F0" | "HV" | "HY" | "XA" | "XX",
        ) => Fault::Unavailable,
        Some(_) => Fault::Rejected,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "database error {} ({:?})", self.code, self.fault)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
