//! The transaction state machine. It has no I/O, no clock and no async.
//!
//! A caller's [`Request`] is validated into a [`Plan`]. Everything that happens afterwards is a
//! list of [`JournalEntry`] values, and [`Progress`] is the result of applying them in order.
//! A [`Transition`] takes events and the current time. It returns new entries, the calls to make
//! once those are durable, and the next wake-up time. Start reading at `transition`.

mod backoff;
mod binding;
mod call;
mod conflict;
mod data_flow;
mod dependencies;
mod evidence;
mod finding;
mod flow;
mod journal;
mod json;
pub mod ledger;
pub mod limits;
mod name;
mod next_action;
mod plan;
mod progress;
mod recovery;
mod repair;
mod request;
mod state;
mod state_change;
mod step_index;
mod step_progress;
mod step_set;
mod step_status_sets;
mod survey;
#[cfg(test)]
mod tests;
mod time;
mod trace;
mod transaction;
mod transaction_event;
mod transition;
mod truncated;
mod validation;

pub use call::{Call, CallKind, DueCall, ErrorCode, Outcome, Reason, Reply, Resolution};
pub use conflict::{Conflict, RepairError};
pub use finding::{Finding, StepFindings};
pub use flow::{Flow, LockKey};
pub use journal::{
    AbortCause, Decision, JournalEntry, JournalEvent, ParkReason, RepairAction, StepEvent,
};
pub use json::{Json, Tree};
pub use name::{TransactionId, check_name, format_unknown_name, parse_enum, suggest_name};
pub use next_action::NextAction;
pub use plan::{Idempotence, PinnedParticipant, Plan, Policy, VersionId};
pub use progress::Progress;
pub use recovery::Recovery;
pub use repair::Repair;
pub use request::{
    CommitBy, Mode, Phase, Request, Step, deserialize_bounded_steps, deserialize_nullable,
};
pub use state::{State, StepState};
pub use state_change::{EventType, StateChange};
pub use step_index::StepIndex;
pub use step_progress::{Attempt, CallState, PhaseProgress, StepProgress};
pub use survey::{Survey, SurveyResult};
pub use time::Timestamp;
pub use trace::Trace;
pub use transaction::{InFlightCall, Transaction};
pub use transaction_event::TransactionEvent;
pub use transition::{Effects, Event, Transition};
pub use truncated::{TruncatedList, TruncatedMap};
pub use validation::{ValidationError, check_size};
