//! What the benchmarks share: the server under test, its participant, the load generator and the
//! formatting of results.

pub mod adapters;
pub mod assent_target;
pub mod client;
pub mod connection;
pub mod fill;
pub mod load;
pub mod participant;
pub mod peer;
pub mod rounds;
pub mod server;
pub mod statistics;
pub mod store;
pub mod table;
pub mod target;
pub mod usage;
pub mod workload;
