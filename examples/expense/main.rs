//! The expense approval from end to end: `cargo run --example expense -- --help`.

mod systems;

use std::{
    io::Write,
    path::Path,
    process::{ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use assent_simulators::{EcologyCall, Fault, SapCall};
use clap::Parser;
use tokio::{process::Command, time::sleep};

use self::systems::{Claim, ExpenseSystems};

/// Takes one claim through two approvals, and prints each system's state after each.
#[derive(Parser)]
struct Options {
    /// The fault to inject into the last approval
    #[arg(long, value_enum, default_value = "sap-reply-lost")]
    fault: FaultScenario,
    /// A mysql:// or postgres:// URL. The tables named example_* in it are replaced [default: a temporary SQLite file]
    #[arg(long, env = "APP_DATABASE", hide_env_values = true)]
    database: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FaultScenario {
    None,
    /// SAP posts the voucher and its reply is lost
    SapReplyLost,
    /// SAP answers 503 without posting
    SapDown,
    /// BPM approves and its reply is lost
    BpmReplyLost,
    BpmRefuses,
    TokenExpires,
    /// Assent gets SIGKILL while SAP is posting
    HostKilled,
}

fn main() -> Result<ExitCode> {
    // The example is its own `assent` binary, so that it has a real process to kill.
    if std::env::args().nth(1).is_some_and(|first| first == "serve" || first == "tx") {
        return Ok(assent::cli::main());
    }
    tokio::runtime::Runtime::new()?
        .block_on(run_example(Options::parse()))
        .map(|()| ExitCode::SUCCESS)
}

/// Runs both approvals with `fault` injected into the second, and prints the results.
async fn run_example(Options { fault, database }: Options) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let url = database
        .unwrap_or_else(|| format!("sqlite:{}/app.db?mode=rwc", directory.path().display()));
    let systems = ExpenseSystems::start(&url).await?;
    std::fs::write(directory.path().join("assent.toml"), systems.format_config())?;
    let serve = || {
        let mut command = build_assent_command(&systems, directory.path())?;
        anyhow::Ok(command.args(["serve", "--listen", "127.0.0.1:0", "--log", "error"]).spawn()?)
    };
    let mut host = serve()?;

    let claim = systems.file_claim(1, &[11, 12]).await?;
    let mut table = tabwriter::TabWriter::new(Vec::new()).padding(3);
    writeln!(table, "\tDATABASE\tBPM\tSAP")?;
    append_comparison(&systems, &claim, "filed", &mut table).await?;
    for round in 1..=2 {
        if round == 2 {
            inject_fault(&systems, fault);
        }
        println!(
            "Reviewer {} approves: the application inserts one job row.",
            claim.reviewers[round - 1]
        );
        systems.insert_job(&claim, round).await?;
        let mut should_kill = fault == FaultScenario::HostKilled;
        while systems.count_unfinished_jobs().await? > 0 {
            ensure!(host.try_wait()?.is_none(), "Assent has stopped");
            if should_kill && systems.sap.faults().call_count(SapCall::Post) > 0 {
                host.kill().await?;
                (host, should_kill) = (serve()?, false);
            }
            sleep(Duration::from_millis(10)).await;
        }
        append_comparison(&systems, &claim, &format!("round {round}"), &mut table).await?;
    }

    let last = "SELECT transaction_id FROM example_job ORDER BY id DESC LIMIT 1";
    let last = systems.database.acquire().await?.run(last, &[]).await?.rows.concat();
    println!("\nWhat `assent tx show` says of the last approval:\n");
    let exit_status = build_assent_command(&systems, directory.path())?
        .args(["tx", "show"])
        .args(last[0].as_text())
        .status()
        .await?;
    ensure!(exit_status.success(), "`assent tx show` failed with {exit_status}");
    println!("\n{}", String::from_utf8(table.into_inner()?)?);
    println!("The three systems agree. Posts that reached SAP: {}.", systems.sap.documents().len());
    Ok(())
}

/// Builds a command that runs this executable as `assent` in `directory`.
fn build_assent_command(systems: &ExpenseSystems, directory: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .current_dir(directory)
        .env_clear()
        .envs(systems.environment())
        .stdin(Stdio::null())
        .kill_on_drop(true);
    Ok(command)
}

/// Makes the next matching call to a simulator fail as `scenario` describes.
fn inject_fault(systems: &ExpenseSystems, scenario: FaultScenario) {
    let sap = |fault| systems.sap.faults().enqueue(1, SapCall::Post, fault);
    let bpm = |fault| systems.bpm.faults().enqueue(1, EcologyCall::Submit, fault);
    match scenario {
        FaultScenario::None => {}
        FaultScenario::SapReplyLost => sap(Fault::LoseReply),
        FaultScenario::SapDown => sap(Fault::Fail),
        FaultScenario::BpmReplyLost => bpm(Fault::LoseReply),
        FaultScenario::BpmRefuses => bpm(Fault::Refuse),
        FaultScenario::TokenExpires => bpm(Fault::Expire),
        FaultScenario::HostKilled => sap(Fault::Stall(Duration::from_secs(1))),
    }
}

/// Writes each system's state of `claim` to `table` as row `label`. Fails if they disagree.
async fn append_comparison(
    systems: &ExpenseSystems,
    claim: &Claim,
    label: &str,
    table: &mut impl Write,
) -> Result<()> {
    let records = systems.read_records(std::slice::from_ref(claim)).await?.remove(0);
    let line = records.format_columns().join("\t");
    ensure!(
        records.is_consistent(claim),
        "the systems disagree; please report it as a bug: {line}"
    );
    Ok(writeln!(table, "{label}\t{line}")?)
}
