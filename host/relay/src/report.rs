//! What the relay writes back to a job row: its status, error message and retry count.

use assent_engine::Error;
use assent_protocol::{State, Transaction, TransactionId, ValidationError};

/// The `error_message` with which an operator declares that a pending row is not a duplicate.
pub(crate) const NEW_JOB_MARKER: &str = "new job";

/// The status of a job, as written to its row.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) enum JobStatus {
    #[default]
    Running,
    Parked,
    Success,
    /// Its transaction was rolled back.
    Failed,
    /// It never became a transaction.
    Invalid,
    /// Its transaction id belongs to an earlier job. It is parked without a `transaction_id`.
    Duplicate,
    /// Its transaction was rolled back, and the row was restored from before its retry.
    Superseded,
}

/// The values to write to a row's `status`, `error_message` and `retry_times`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Report {
    pub status: JobStatus,
    pub error: Option<String>,
    pub retry_count: u32,
}

impl JobStatus {
    /// The value of the `status` column.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Parked | Self::Duplicate => "parked",
            Self::Success => "success",
            Self::Failed => "failed",
            Self::Invalid => "invalid",
            // The next claim then derives the id of the retry.
            Self::Superseded => "pending",
        }
    }

    /// Whether the job's task ends with this status.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Running | Self::Parked)
    }
}

impl Report {
    /// Returns the report that parks a row as a possible duplicate of transaction `earlier_id`.
    pub fn for_duplicate(earlier_id: &TransactionId) -> Self {
        let error = format!(
            "may repeat {earlier_id}; if this row was restored or copied, set status to 'skipped'; \
             otherwise set status to 'pending' and error_message to '{NEW_JOB_MARKER}'"
        );
        Self { status: JobStatus::Duplicate, error: Some(error), retry_count: 0 }
    }

    /// Returns the report of a row whose request the engine rejected with `rejection`.
    pub fn for_rejection(mut rejection: Error) -> Self {
        // The request's `input` is the row's `data` column.
        if let Error::Invalid(ValidationError { field, .. }) = &mut rejection
            && let Some(parent_path) = field.strip_suffix("input")
        {
            *field = format!("{parent_path}data");
        }
        Self { status: JobStatus::Invalid, error: Some(rejection.to_string()), retry_count: 0 }
    }

    /// Returns the report for the current state of `transaction`. The job table is not encrypted,
    /// so the report holds only error codes. The messages stay in the transaction's history.
    pub fn for_transaction(transaction: &Transaction) -> Self {
        let status = match transaction.state() {
            State::Committed => JobStatus::Success,
            State::RolledBack | State::Timeout => JobStatus::Failed,
            _ if transaction.is_parked() => JobStatus::Parked,
            _ => JobStatus::Running,
        };
        let failed_steps =
            transaction.steps().filter(|(_, step_progress)| step_progress.last_error.is_some());
        let most_relevant_step = failed_steps.max_by_key(|(_, step_progress)| {
            (
                step_progress.current_phase.is_some(),
                step_progress.is_refused(),
                step_progress.updated_at,
            )
        });
        let error = most_relevant_step.map(|(step, step_progress)| {
            match (step_progress.park_reason(), &step_progress.last_error) {
                (Some(reason), _) => format!("{} is parked: {reason}", step.name),
                _ if step_progress.is_refused() => format!("{} was refused", step.name),
                (_, reason) => {
                    format!(
                        "{} failed: {}",
                        step.name,
                        reason.as_ref().expect("only steps with an error are considered").code
                    )
                }
            }
        });
        let error = match transaction.state() {
            State::Committed => None,
            State::Timeout => Some("its deadline passed".into()),
            State::RolledBack => error.or(Some("it was rolled back".into())),
            _ => error,
        };
        let error = error.map(|error| error + "; see `assent tx show` of its transaction_id");
        Self { status, error, retry_count: transaction.progress.retry_count }
    }
}
