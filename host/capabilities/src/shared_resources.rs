//! The resources that all participants of the process share.

use std::sync::LazyLock;

use assent_common::{budgets::BUDGETS, fair_pool::FairPool};

/// Bytes by which instances have grown, with the `wasi:http` bodies that are kept for them.
pub(crate) static GUEST_MEMORY: LazyLock<FairPool> =
    LazyLock::new(|| FairPool::new(BUDGETS.guest_bytes));
/// Bytes for large replies from participants, and for their copies.
pub(crate) static RESPONSE_MEMORY: LazyLock<FairPool> =
    LazyLock::new(|| FairPool::new(BUDGETS.response_bytes));
/// The number of instances that are kept for reuse.
pub(crate) static IDLE_INSTANCES: LazyLock<FairPool> =
    LazyLock::new(|| FairPool::new(BUDGETS.idle_instances));
/// The number of HTTP/1 connections that are kept for reuse.
pub(crate) static IDLE_CONNECTIONS: LazyLock<FairPool> =
    LazyLock::new(|| FairPool::new(BUDGETS.idle_connections));
