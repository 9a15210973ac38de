//! Runs the state machine: admits transactions, stores each transition, then makes its calls.
//!
//! A transaction with pending work has a task, its `driver`, whose calls go through `dispatch`. An
//! idle transaction exists only in the store, until `scheduling` loads it on this node or another.
//! `cluster` renews the node's lease, and `deployment` holds the participants and their versions.
//!
//! Each subject is a struct that owns its state and holds only the components that it uses.
//! [`Engine`] connects them and runs their tasks. Start at [`Requests::create`].

mod access;
mod admission;
mod audit;
mod cluster;
mod deployment;
mod dispatch;
mod driver;
mod engine;
mod error;
mod health;
mod limiter;
mod maintenance;
mod publisher;
mod reader;
mod recovery;
mod repairs;
mod requests;
mod scheduling;
mod snapshot;
mod subscriptions;
mod telemetry;
mod watch;

pub use self::{
    access::{Caller, Identities},
    audit::{AuditLog, check_reason},
    cluster::{
        ClusterSettings, KeyRotation, LocalNode, Membership, Node, NodeInfo, NodeStatus, Pauses,
        SettingsSnapshot,
    },
    deployment::{
        DeployError, Deployer, Deployment, JobSource, Participant, ParticipantChange, Registry,
        Reloader, VersionUsage,
    },
    engine::Engine,
    error::Error,
    health::{Health, HealthMonitor},
    maintenance::DatabaseMaintenance,
    recovery::{ReconciledTransaction, Reconciler, ReconciliationCursor, StoreRecovery},
    repairs::{RepairCommand, RepairKind, RepairResult, Repairs},
    requests::{NewTransaction, Requests},
    snapshot::{Snapshot, drop_large_payloads},
    subscriptions::Subscription,
    telemetry::Metrics,
    watch::{EventStream, JsonEvents},
};
