//! The `assent` command. Each subcommand has a module.

/// Like `println!`, but escapes control characters, since the text may be untrusted.
macro_rules! print_line {
    ($($text:tt)*) => {{ $crate::cli::terminal::write_line(&format!($($text)*)); }};
}

mod adapter;
mod allocators;
mod arguments;
mod audit;
mod client;
mod demo;
mod events;
mod flow;
mod jobs;
mod keys;
mod logging;
mod nodes;
mod participant;
mod recovery;
mod repair;
mod serve;
mod setup;
mod status;
mod store;
mod terminal;
mod timeline;
mod tx;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::paths::ConfigFile;

/// Makes one business operation land in several systems, or in none.
#[derive(Parser)]
#[command(name = "assent", version)]
enum Command {
    /// Run the coordinator
    Serve(serve::Options),
    /// Watch a commit, a rollback and a lost reply, against two small banks
    Demo(demo::Options),
    /// Write a starter config
    Init(ConfigFile),
    /// Check a config, with its adapters, settings and grants
    Check(ConfigFile),
    /// Reload the server's config, and show what changed
    Reload(client::Options),
    /// Show any problems and their remedies. Exits with 3 if there is one
    Status(client::Options),
    /// Run, show, list, watch, decide and repair transactions
    #[command(subcommand)]
    Tx(tx::Command),
    /// List and show the config's flows
    #[command(subcommand)]
    Flow(flow::Command),
    /// Set up job tables
    #[command(subcommand)]
    Jobs(jobs::Command),
    /// List the live nodes, with the transactions that each owns and the config that it runs
    Nodes(client::Options),
    /// Reconcile a store that has lost writes, or back up, restore or move a SQLite store
    #[command(subcommand)]
    Store(store::Command),
    /// Write, inspect, try and test adapters
    #[command(subcommand)]
    Adapter(adapter::Command),
    /// Pause and resume a participant
    #[command(subcommand)]
    Participant(participant::Command),
    /// List, replay and discard the events that sinks have rejected
    #[command(subcommand)]
    Events(events::Command),
    /// Rotate the data key
    #[command(subcommand)]
    Key(keys::Command),
    /// Read and verify the audit log
    #[command(subcommand)]
    Audit(audit::Command),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Parses the command line, runs the command, prints any error, and returns the exit code.
pub fn main() -> ExitCode {
    let command = Command::parse();
    // A dependency links a second crypto provider, so rustls cannot select a default.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let create_runtime = || {
        if matches!(command, Command::Serve(_)) {
            allocators::fit_allocators_to_limit()?;
        }
        anyhow::Ok(tokio::runtime::Runtime::new()?)
    };
    let result = create_runtime().and_then(|runtime| {
        let result = runtime.block_on(run(command));
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        eprintln!("error: {}", terminal::escape_control_characters(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// Runs `command`, and returns the process's exit code.
async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(options) => serve::run(options).await?,
        Command::Demo(options) => demo::run(options).await?,
        Command::Init(file) => setup::write_starter_config(&file)?,
        Command::Check(file) => setup::check_config(&file).await?,
        Command::Reload(options) => setup::reload_config(&options).await?,
        Command::Nodes(options) => nodes::run(&options).await?,
        Command::Store(command) => store::run(command).await?,
        Command::Flow(command) => flow::run(command)?,
        Command::Jobs(command) => jobs::run(command),
        Command::Participant(command) => participant::run(command).await?,
        Command::Events(command) => events::run(command).await?,
        Command::Key(command) => keys::run(command).await?,
        Command::Audit(command) => audit::run(command).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "assent", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        }
        Command::Status(options) => return status::run(&options).await,
        Command::Tx(command) => return tx::run(command).await,
        Command::Adapter(command) => return adapter::run(command).await,
    }
    Ok(ExitCode::SUCCESS)
}
