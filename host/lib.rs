//! The `assent` command, and the composition root of the server.
//!
//! Start reading at `server`, which assembles a running server from the other crates, or at [`cli`],
//! which has a module for each subcommand.
//!
//! This library promises no stable interface. `docs/architecture.md` describes the crates below it.

pub mod cli;
mod paths;
mod server;
