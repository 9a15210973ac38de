//! How much of each resource the process may use, derived from its memory and descriptor limits.
//!
//! `docs/architecture.md` lists the results. A budget for payloads counts each byte once, although
//! a payload is copied up to three times, so the fractions below add up to less than one.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

const MIB: usize = 1 << 20;
/// Memory that is reserved for code, thread stacks, compiled adapters and the store's caches.
const BASE_MEMORY: usize = 80 * MIB;
/// What `RLIMIT_AS` counts beyond `RLIMIT_DATA`: the executable and its libraries.
const CODE_BYTES: usize = 72 * MIB;
const MIN_USABLE_MEMORY: usize = 32 * MIB;
/// File descriptors that are reserved for the store, databases, sinks and files.
const RESERVED_DESCRIPTORS: usize = 128;
/// What an API connection typically holds in buffers.
const CONNECTION_BYTES: usize = 48 << 10;
/// The pages that an instance of a shipped adapter touches, with its connection.
const INSTANCE_RESIDENT_BYTES: usize = 384 << 10;
/// The mapped size of an instance. An rlimit also counts its untouched stack and memory pages.
const INSTANCE_MAPPED_BYTES: usize = 2 * MIB;

/// This process's budgets. First use also raises the soft descriptor limit to the hard one.
pub static BUDGETS: LazyLock<Budgets> = LazyLock::new(|| Budgets::new(ProcessLimits::detect()));

/// The memory and file descriptor limits that the operating system imposes on this process.
#[derive(Clone, Copy, Debug)]
pub struct ProcessLimits {
    /// The least of the physical memory, the cgroup's limit and the rlimits, in bytes.
    pub memory: usize,
    /// The lesser of `RLIMIT_AS` and `RLIMIT_DATA`, which count mapped pages and not resident ones.
    pub mapped_memory: Option<usize>,
    pub descriptors: usize,
}

/// The upper bound of each shared resource, in bytes or as a count.
#[derive(Debug)]
pub struct Budgets {
    pub limits: ProcessLimits,
    /// The bodies of services' requests.
    pub request_bytes: usize,
    /// The bodies of operators' requests.
    pub operator_request_bytes: usize,
    /// Transactions that were read for a request, and large replies until they are sent.
    pub reply_bytes: usize,
    /// New transactions in memory, unless `server.max_open_bytes` is less.
    pub open_bytes: usize,
    /// Transactions that were loaded from the store to be driven.
    pub resumed_bytes: usize,
    /// The largest journal that this node loads.
    pub transaction_bytes: usize,
    /// One commit of the store's writer.
    pub batch_bytes: usize,
    /// The instances and inputs of running calls.
    pub call_bytes: usize,
    /// Running calls, each with an instance and a connection.
    pub call_count: usize,
    /// Large replies from participants.
    pub response_bytes: usize,
    /// The total growth of linear memory across all instances.
    pub guest_bytes: usize,
    pub idle_instances: usize,
    /// Idle connections to participants.
    pub idle_connections: usize,
    pub unauthenticated_connections: usize,
    pub operator_connections: usize,
    pub service_connections: usize,
    pub watches: usize,
}

impl ProcessLimits {
    /// Raises the soft descriptor limit to the hard one, and reads the limits.
    fn detect() -> Self {
        let descriptors = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
        let get_limit = |resource| getrlimit(resource).current.map(|limit| limit as usize);
        let address_space = get_limit(Resource::As).map(|bytes| bytes.saturating_sub(CODE_BYTES));
        let mapped_memory = address_space.into_iter().chain(get_limit(Resource::Data)).min();

        let memory = get_resident_limit().into_iter().chain(mapped_memory).min();
        Self {
            memory: memory.unwrap_or(usize::MAX),
            mapped_memory,
            descriptors: get_limit(Resource::Nofile).unwrap_or(usize::MAX),
        }
    }
}

/// The lesser of the physical memory and the limit of this process's cgroup, in bytes.
fn get_resident_limit() -> Option<usize> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let own_process = ProcessesToUpdate::Some(&[pid]);
    system.refresh_processes_specifics(own_process, false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    let limits =
        cgroup.map(|cgroup| cgroup.total_memory).into_iter().chain([system.total_memory()]);
    limits.filter(|bytes| *bytes > 0).min().map(|bytes| bytes as usize)
}

impl Budgets {
    fn new(limits: ProcessLimits) -> Self {
        let memory = limits.memory.saturating_sub(BASE_MEMORY).max(MIN_USABLE_MEMORY);
        let descriptors = limits.descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(64);
        let call_bytes = memory / 6;
        let mapped_instances = limits.mapped_memory.map_or(usize::MAX, |bytes| {
            bytes.saturating_sub(BASE_MEMORY).max(MIN_USABLE_MEMORY) / 6 / INSTANCE_MAPPED_BYTES
        });
        let instances = (call_bytes / INSTANCE_RESIDENT_BYTES).min(mapped_instances);
        let connections = (descriptors / 2).min(memory / 4 / CONNECTION_BYTES).min(16_384);
        let unauthenticated_connections = (connections / 4).min(1024);
        let operator_connections = (connections / 16).min(256);
        let service_connections = connections - unauthenticated_connections - operator_connections;
        Self {
            limits,
            request_bytes: (memory / 12).min(256 * MIB),
            operator_request_bytes: (memory / 64).min(64 * MIB),
            reply_bytes: (memory / 10).min(256 * MIB),
            open_bytes: memory / 20,
            resumed_bytes: (memory / 20).min(256 * MIB),
            transaction_bytes: memory / 9,
            batch_bytes: (memory / 64).min(16 * MIB),
            call_bytes,
            call_count: instances.min(descriptors / 3).min(3072),
            response_bytes: memory / 10,
            guest_bytes: memory / 4,
            idle_instances: (instances / 3).clamp(1, 960),
            idle_connections: (descriptors / 6).min(memory / 16 / CONNECTION_BYTES),
            unauthenticated_connections,
            operator_connections,
            service_connections,
            watches: service_connections / 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_budgets_are_nonzero_and_leave_reserved_descriptors_free() {
        for memory in [64 * MIB, 256 * MIB, 4096 * MIB, usize::MAX] {
            for descriptors in [256, 1024, 1 << 20, usize::MAX] {
                let mapped_memory = Some(memory);
                let budgets = Budgets::new(ProcessLimits { memory, mapped_memory, descriptors });
                let sockets = [
                    budgets.call_count,
                    budgets.idle_connections,
                    budgets.unauthenticated_connections,
                    budgets.operator_connections,
                    budgets.service_connections,
                ];
                assert!(sockets.iter().all(|count| *count >= 2), "{budgets:?}");
                let socket_count = sockets.iter().sum::<usize>();
                assert!(socket_count <= descriptors - RESERVED_DESCRIPTORS, "{budgets:?}");
            }
        }
    }
}
