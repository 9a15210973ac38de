//! `assent adapter`: the commands for writing, inspecting and testing adapters.

mod call;
mod conformance;
mod inspect;
mod new;
mod redact;
mod step_under_test;

use std::process::ExitCode;

use anyhow::Result;
use assent_api::operator::ListAdaptersResponse;

use super::{
    client::{self, Client},
    terminal,
};

/// The subcommands of `assent adapter`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a project for a new adapter
    New(new::Options),
    /// Show an adapter's operations, imports, digest and the grants that it needs
    Inspect(inspect::Options),
    /// Make one real call, and show its requests, log, time and memory
    Call(call::Options),
    /// Check an adapter's declarations by injecting faults against a test system
    Test(conformance::Options),
    /// List the server's adapter versions, and how many transactions use each
    List(client::Options),
}

/// Runs `command`, and returns the process's exit code.
pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::New(options) => new::run(&options)?,
        Command::Inspect(options) => inspect::run(&options).await?,
        Command::Call(options) => return call::run(&options).await,
        Command::Test(options) => return conformance::run(&options).await,
        Command::List(options) => list_adapters(&options).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints the server's adapter versions as a table, or as JSON with `--json`.
async fn list_adapters(options: &client::Options) -> Result<()> {
    let client = Client::new(options)?;
    let ListAdaptersResponse { versions } = client.fetch_json(client.get("adapters")).await?;
    let header =
        ["PARTICIPANT", "VERSION", "STATUS", "TRANSACTIONS", "COMPONENT"].map(String::from);
    let rows = versions.into_iter().map(|entry| {
        let status = if entry.current { "current" } else { "retired" };
        let version = entry.version.chars().take(8).collect();
        [entry.participant, version, status.into(), entry.transactions.to_string(), entry.digest]
    });
    if !options.json {
        terminal::print_table([header].into_iter().chain(rows));
    }
    Ok(())
}
