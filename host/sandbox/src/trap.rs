//! Converts between wasmtime traps and the reasons that a transaction's history shows.

use assent_protocol::{ErrorCode, Reason};

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.code)]
struct HostTrap(Reason);

/// Builds an error that traps the guest. The history shows `code` and `message`.
pub(crate) fn build_trap(code: ErrorCode, message: String) -> wasmtime::Error {
    wasmtime::Error::new(HostTrap(Reason::new(code, message)))
}

/// Returns the host's own reason for `trap`, or else describes it as a crash or a full pool.
pub(crate) fn convert_trap_to_reason(trap: &wasmtime::Error) -> Reason {
    if let Some(HostTrap(reason)) = trap.downcast_ref() {
        reason.clone()
    } else if trap.is::<wasmtime::PoolConcurrencyLimitError>() {
        Reason::new(ErrorCode::Busy, "the host has reached its limit of adapter instances")
    } else {
        Reason::new(ErrorCode::Trap, format!("the adapter crashed: {}", trap.root_cause()))
    }
}
