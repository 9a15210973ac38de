//! The API methods, with one struct for each subject. JSON and gRPC both call them, once the
//! pipeline has authorized the request and its fields are decoded.
//!
//! Every operator method takes the caller and its request message, even if it uses neither, so that
//! `operator_routes` can expose all of them in the same way.

mod audit;
mod cluster;
mod dead_letters;
mod health;
mod keys;
mod recovery;
mod repairs;
mod transactions;
mod watch;

pub(crate) use self::{
    audit::AuditMethods,
    cluster::ClusterMethods,
    dead_letters::DeadLetterMethods,
    health::HealthMethods,
    keys::KeyMethods,
    recovery::RecoveryMethods,
    repairs::RepairMethods,
    transactions::{ListQuery, RequestedDecision, TransactionMethods},
    watch::{WatchMethods, WatchQuery, WatchStream},
};
