//! Tests that use the real binary as its users do. They are one crate because linking is slow.

mod access;
mod audit;
mod bad_input;
mod callers;
mod cli;
mod cluster;
mod conformance;
mod crashes;
mod damaged_rows;
mod ecology;
mod egress;
mod events;
mod expense;
mod failovers;
mod faults;
mod flowable;
mod flows;
mod fuzz;
mod grpc;
mod harness;
mod job_restores;
mod job_tables;
mod jobs;
mod keys;
mod languages;
#[cfg(target_os = "linux")]
mod machine;
mod observing;
mod outages;
#[cfg(target_os = "linux")]
mod overload;
#[cfg(target_os = "linux")]
mod partial_files;
mod privacy;
mod reloads;
mod repairs;
mod replies;
mod restore_drill;
mod restores;
mod retention;
mod rolling_upgrade;
mod sandbox;
mod sap;
mod slow_replies;
mod sql;
mod sql_markers;
mod sql_sessions;
mod sql_values;
mod storage;
mod swaps;
mod tls;
mod transactions;
mod upgrades;
mod xa;
