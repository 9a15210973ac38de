//! Loads idle transactions from the store: when they are due, when their locks are granted, and
//! when the queue that they wait in has capacity.

mod backlog;
mod lock_updates;
mod queues;
mod scheduler;

pub(crate) use self::{
    backlog::Backlog,
    lock_updates::LockUpdates,
    queues::{Blocker, DrainToken, QueueTable},
    scheduler::Scheduler,
};
