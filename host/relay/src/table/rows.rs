//! The rows of a job table, as the relay's queries return them.

use crate::identity::{Claim, RowContent};

/// A row whose status is `pending`, without its content.
pub(crate) struct PendingRow {
    pub id: i64,
    /// The row's `transaction_id`, if that is a well-formed id.
    pub previous_claim: Option<Claim>,
    pub nonce: Option<String>,
    pub precondition: Precondition,
    pub readiness: Readiness,
}

/// What must still hold of a pending row for a decision about it to be written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Precondition {
    /// Its `error_message` is [`NEW_JOB_MARKER`](crate::report::NEW_JOB_MARKER).
    MarkedAsNew,
    NoTransactionId,
    HasTransactionId,
}

/// Whether a pending row's ordering key lets it start.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Readiness {
    /// It has no ordering key, or is the next row of its key.
    Due,
    /// Another row of its ordering key has to end first.
    Queued,
    /// It would be due but for an earlier `invalid` row of its ordering key.
    BehindInvalidRow,
}

/// A row whose status is `running` or `parked`.
pub(crate) struct StartedRow {
    pub id: i64,
    pub claim: Option<Claim>,
    pub is_parked: bool,
    pub update_time: Option<i64>,
}

/// A row with its content.
pub(crate) struct JobRow {
    pub id: i64,
    pub claim: Option<Claim>,
    pub nonce: Option<String>,
    pub content: RowContent,
    pub update_time: Option<i64>,
    /// Another row of its ordering key is running.
    pub has_running_sibling: bool,
}
