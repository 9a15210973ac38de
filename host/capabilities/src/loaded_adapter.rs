//! The interface through which the engine calls an adapter. The simulation substitutes scripts.

use std::sync::Arc;

use assent_common::lease::SendDeadline;
use assent_protocol::{Call, Reason, Reply, Transaction};
use futures_util::future::BoxFuture;

use crate::{Description, Grants, ResponseMemory};

/// An adapter that is loaded with one participant's settings and ready to be called.
pub trait LoadedAdapter: Send + Sync {
    /// What the adapter's `describe` returned for its settings.
    fn description(&self) -> &Description;

    /// Returns the lock keys that the transaction must hold before `invocation` runs. Called only
    /// if the description has `uses_locks`.
    fn get_lock_keys<'a>(
        &'a self,
        invocation: &'a Invocation<'a>,
    ) -> BoxFuture<'a, Result<Vec<String>, Reason>>;

    /// Runs `invocation`, sending nothing after its `send_by`. Ends within the step's
    /// `call_timeout`, or within its reply timeout while it waits for the reply to a request.
    fn call<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, CallResult>;

    /// Drops the instances that have been idle for longer than their timeout.
    fn drop_idle_instances(&self) {}
}

/// One adapter call, with its transaction, grants and send deadline.
pub struct Invocation<'a> {
    pub transaction: &'a Transaction,
    pub call: &'a Call,
    pub grants: &'a Arc<Grants>,
    /// `call.send_by` on the monotonic clock.
    pub send_by: SendDeadline,
}

/// The reply to one adapter call, with its diagnostics.
pub struct CallResult {
    pub reply: Reply,
    /// What the adapter logged during the call, if anything.
    pub log: Option<String>,
    /// Bytes of linear memory at the end of the call. `None` if it timed out or did not start.
    pub memory_bytes: Option<usize>,
    /// After a failure: whether the participant was available, if the call shows that.
    pub is_available: Option<bool>,
    /// Held until `reply` is stored, so that large outputs cannot accumulate behind the writer.
    pub response_memory: Option<ResponseMemory>,
}

impl From<Reply> for CallResult {
    fn from(reply: Reply) -> Self {
        Self { reply, log: None, memory_bytes: None, is_available: None, response_memory: None }
    }
}
