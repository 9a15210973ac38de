//! The trait that an adapter implements.

use crate::{Call, Description, Outcome, Resolution, Result};

/// Returns the lock keys for a call, from the settings and the call's `operation`,
/// `input`, `resource_id` and `endpoint_url`. It cannot send requests, and `phase`
/// has no meaning in it. All adapters share one key space, so a key includes the
/// address of the system. An invalid input has no keys.
pub type LockKeysFn<A> = fn(&A, &Call) -> Vec<String>;

/// One kind of participant. The implementing type is its `settings` table:
/// what fails to deserialize is reported to the operator when the config loads.
///
/// The settings are parsed once for each instance.
pub trait Adapter: serde::de::DeserializeOwned + 'static {
    /// The shortest `settle` time that is safe for this kind of participant. The
    /// host uses it when the config sets no `settle`.
    const MINIMUM_SETTLE: Option<std::time::Duration> = None;

    /// Computes the lock keys of a step. The host acquires them before every call
    /// of the step, and releases them when the transaction is final.
    const LOCK_KEYS: Option<LockKeysFn<Self>> = None;

    /// Returns the operations that these settings support, the grants that they need, and any
    /// configuration errors. Runs with no grants.
    fn describe(&self) -> Description;

    /// Makes one attempt at `call.phase` of one step. The host owns retries.
    fn perform(&self, call: &Call) -> Result<Outcome>;

    /// Determines whether `call.phase` took effect, without side effects. Without
    /// it, a step in doubt that is not idempotent is parked for an operator.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        Ok(Resolution::cannot_tell(format!("this adapter cannot look up a {}", call.phase)))
    }
}
