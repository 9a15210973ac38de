//! Turns the rows of job tables into transactions, and delivers outbox events to sinks.
//!
//! A job row is claimed by writing a transaction id into it. The transaction is then
//! created under that id, which can be repeated after any crash. `identity` derives
//! the id from the row, so a restored row maps to the transaction that it already
//! started, and `decision` handles rows that may have run before. `poller` is the
//! loop for one table, `table` holds its SQL, `job` is one row's task, `report` is
//! what that task writes back, and `blocked` finds rows that need an operator.
//! `events` is the loop for one sink. Start at [`run_relays`].

mod blocked;
mod decision;
mod events;
mod identity;
mod job;
mod poller;
mod report;
mod search;
mod table;
mod tasks;

pub use self::{
    table::{format_schema, format_schema_upgrade},
    tasks::run_relays,
};
