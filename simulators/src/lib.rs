//! Simulators of SAP S/4HANA and Weaver e-cology 9, including their failure modes.
//!
//! Each listens on a free loopback port until it is dropped, exposes its state for assertions,
//! and injects [`Faults`] while it runs. They follow the vendors' published interfaces and share
//! no code with the adapters.
//!
//! ```
//! use assent_simulators::{Fault, Sap, SapCall, SapOptions, Secret};
//!
//! # #[tokio::main]
//! # async fn main() {
//! let sap = Sap::start(SapOptions::default()).await;
//! sap.faults().enqueue(1, SapCall::Post, Fault::LoseReply);
//! let config = sap.participant_toml("sap", Secret::Env("SAP_PASSWORD"));
//! assert!(config.contains(sap.url()) && sap.documents().is_empty());
//! # }
//! ```

#![warn(missing_docs)]

mod ecology;
mod faults;
mod sap;
mod secret;
mod server;

pub use ecology::{
    Action, Ecology, EcologyCall, EcologyOptions, LogEntry, RequestOptions, RequestState,
};
pub use faults::{Fault, Faults, RandomFaults};
pub use sap::{Document, Line, Sap, SapCall, SapOptions};
pub use secret::Secret;
