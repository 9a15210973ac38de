//! The errors of a step, and the reclassification of those that the host's own statements cause.

use crate::{Database, Error, Fault};

const STEP_REFUSED: &str = "STEP_REFUSED";
/// The error code for a step that may have been applied, but has no marker.
pub(crate) const MARKER_MISSING: &str = "MARKER_MISSING";
const MARKER_CONFLICT: &str = "MARKER_CONFLICT";

/// Builds a `STEP_REFUSED` error, which is not retried.
pub(crate) fn build_refusal(detail: impl Into<String>) -> Error {
    Error::new(Fault::Rejected, STEP_REFUSED, detail)
}

/// Builds the `MARKER_CONFLICT` error, for a marker that another request wrote.
pub(crate) fn refuse_foreign_marker(database: &Database) -> Error {
    let detail = format!(
        "a different request with this transaction id has run this step in database {}, from a \
         copy or an earlier state of the store; use a new id",
        database.name
    );
    Error::new(Fault::Rejected, MARKER_CONFLICT, detail)
}

/// Builds the retryable error for a marker that was pruned between two statements.
pub(crate) fn report_deleted_marker() -> Error {
    Error::new(Fault::Contended, "PRUNED", "the step's marker was deleted during this attempt")
}

/// Reclassifies a rejection of the host's own statements as `Unavailable`. It means that a table or
/// a privilege is missing, which can be fixed and is no reason to abort the caller's transaction.
pub(crate) fn classify_as_setup_error(database: &Database, error: Error) -> Error {
    if error.is_transient()
        || [STEP_REFUSED, MARKER_MISSING, MARKER_CONFLICT].contains(&&*error.code)
    {
        return error;
    }
    database.coverage.invalidate_registration();
    Error { fault: Fault::Unavailable, ..error }
}
