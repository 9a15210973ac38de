//! What all drivers on this node share.

use std::sync::Arc;

use assent_protocol::{Timestamp, Transaction, Transition};
use assent_store::Store;

use crate::{
    cluster::{ClusterSettings, LocalNode},
    deployment::Registry,
    dispatch::Dispatcher,
    publisher::Publisher,
    scheduling::QueueTable,
};

/// The components that a driver uses, behind one reference count.
pub(crate) struct DriverContext {
    pub store: Arc<Store>,
    pub node: Arc<LocalNode>,
    pub settings: Arc<ClusterSettings>,
    pub registry: Arc<Registry>,
    pub queues: Arc<QueueTable>,
    pub dispatcher: Arc<Dispatcher>,
    pub publisher: Arc<Publisher>,
}

/// Begins a transition of `transaction` at the time of `store`. `epoch` is its epoch as of
/// when `transaction` was created or read.
pub(crate) fn begin_transition<'a>(
    store: &Store,
    transaction: &'a mut Transaction,
    epoch: Option<Timestamp>,
) -> Transition<'a> {
    let clock = &store.clock;
    let has_clock_jumped = transaction.progress.updated_at < clock.steady_since();
    let mut transition =
        transaction.begin_transition_in_epoch(clock.now(), epoch, clock.steady_since());
    if has_clock_jumped {
        transition.restart_settle_timers();
    }
    transition
}
