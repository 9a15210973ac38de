//! Runs the real engine and store on virtual time, with failing nodes, networks and participants.
//!
//! A seed determines everything, so a run replays exactly. `SEEDS=17..18` runs one seed and prints
//! its event log if it fails. Faults are injected for a few seconds; then every transaction must
//! finish, and `audit` checks the invariants. Start reading at `run`.

#![cfg(all(test, target_os = "linux"))]

mod adapter;
mod audit;
mod audit_after_loss;
mod callers;
mod cluster;
mod database;
mod environment;
mod event_log;
mod fault_schedule;
mod faults;
mod operator;
mod participants;
mod process;
mod restores;
mod rng;
mod run;
mod seeds;
mod world;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
