//! `assent tx`: runs, shows, lists, watches and decides transactions.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, anyhow};
use assent_api::view::{PageView, TransactionView};
use assent_common::clock::NO_TIMEOUT;
use assent_protocol::{CommitBy, State, TransactionId};

use super::{
    arguments,
    client::{self, Client, RequestRejected},
    events, repair, terminal, timeline,
};

const EXIT_CODES: &str = "Exits with 0 if the transaction did as asked, 3 if it rolled back \
    instead, 4 if it is parked or still running, and 1 on an error.";
/// Added to `--wait` in the HTTP timeout, for sending and storing the request.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(60);

/// The subcommands of `assent tx`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a transaction and wait for it
    #[command(after_help = EXIT_CODES)]
    Run {
        /// The request: a JSON file, `-` for standard input, or the JSON itself
        request: String,
        /// The transaction id, which makes it safe to run the command again
        #[arg(long, value_parser = arguments::parse_transaction_id)]
        id: Option<TransactionId>,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Show a transaction's timeline, and what happens next
    Show {
        #[arg(value_parser = arguments::parse_transaction_id)]
        id: TransactionId,
        #[command(flatten)]
        client: client::Options,
    },
    /// List transactions, newest first
    List(ListOptions),
    /// Commit a transaction
    #[command(after_help = EXIT_CODES)]
    Commit(DecisionOptions),
    /// Roll a transaction back
    #[command(after_help = EXIT_CODES)]
    Rollback(DecisionOptions),
    /// Print events as they happen: one transaction's from its start, or else all from now on
    Watch {
        #[arg(value_parser = arguments::parse_transaction_id)]
        id: Option<TransactionId>,
        #[command(flatten)]
        client: client::Options,
    },
    #[command(flatten)]
    Repair(repair::Command),
}

/// The options of a command that waits for a transaction's outcome.
#[derive(clap::Args)]
pub struct WaitOptions {
    /// How long to wait for the result
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
    wait: f64,
    #[command(flatten)]
    client: client::Options,
}

/// The options of `assent tx commit` and `assent tx rollback`.
#[derive(clap::Args)]
pub struct DecisionOptions {
    #[arg(value_parser = arguments::parse_transaction_id)]
    id: TransactionId,
    #[command(flatten)]
    wait: WaitOptions,
}

/// The options of `assent tx list`, which serialize to the request's query.
#[derive(clap::Args, serde::Serialize)]
pub struct ListOptions {
    /// Only those in this state, such as `prepared` or `rolled_back`
    #[arg(long)]
    state: Option<State>,
    /// Only parked transactions, which need an operator
    #[arg(long)]
    parked: bool,
    /// How many to show
    #[arg(long, default_value_t = 50)]
    limit: u32,
    /// Continue from an earlier page
    #[arg(long)]
    cursor: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    client: client::Options,
}

/// Runs `command`, and returns the process's exit code.
pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run { request, id, wait } => {
            let body = arguments::read_json(&request)?;
            let client = Client::new(&wait.client)?;
            let mut request = client.post("transactions");
            // Generate an id, so that the user can look up a request that got no response.
            let has_id = serde_json::from_str::<RequestIdField>(&body)
                .is_ok_and(|parsed| parsed.id.is_some());
            let id = id.or_else(|| (!has_id).then(|| uuid::Uuid::now_v7().into()));
            if let Some(id) = &id {
                request = request.header("idempotency-key", id.as_str());
            }
            let outcome = tokio::select! {
                outcome = await_outcome(&client, request.body(body), &wait, ExpectedOutcome::CommitOrPrepare) => outcome,
                _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted, but the transaction may still be running")),
            };
            outcome.map_err(|error| match id {
                _ if error.is::<RequestRejected>() => error,
                Some(id) => error.context(format!("to try again safely, add `--id {id}`")),
                None => error.context("it is safe to try again, since the request has an id"),
            })
        }
        Command::Commit(options) => {
            decide_transaction(options, "commit", ExpectedOutcome::Commit).await
        }
        Command::Rollback(options) => {
            decide_transaction(options, "rollback", ExpectedOutcome::Rollback).await
        }
        Command::Show { id, client: options } => {
            let client = Client::new(&options)?;
            let view =
                client.fetch_json(client.get(&format!("transactions/{id}?history=true"))).await?;
            if !options.json {
                timeline::print_transaction(&view);
            }
            Ok(ExitCode::SUCCESS)
        }
        Command::Watch { id, client } => {
            events::watch_events(id, &client).await.map(|()| ExitCode::SUCCESS)
        }
        Command::Repair(command) => repair::run(command).await,
        Command::List(query) => list_transactions(&query).await.map(|()| ExitCode::SUCCESS),
    }
}

/// Detects whether a request body has an `id`.
#[derive(serde::Deserialize)]
struct RequestIdField {
    id: Option<serde::de::IgnoredAny>,
}

/// The outcome for which a command exits with 0.
#[derive(PartialEq)]
enum ExpectedOutcome {
    /// Committed, or else prepared and waiting for its caller.
    CommitOrPrepare,
    Commit,
    Rollback,
}

/// Posts `verb`, which is `commit` or `rollback`, for transaction `id` and awaits the outcome.
async fn decide_transaction(
    DecisionOptions { id, wait }: DecisionOptions,
    verb: &str,
    expected: ExpectedOutcome,
) -> Result<ExitCode> {
    let client = Client::new(&wait.client)?;
    await_outcome(&client, client.post(&format!("transactions/{id}/{verb}")), &wait, expected).await
}

/// Sends `request`, waits up to `--wait` seconds, and prints the transaction. Returns the exit code
/// that [`EXIT_CODES`] describes, given the `expected` outcome.
async fn await_outcome(
    client: &Client,
    request: reqwest::RequestBuilder,
    wait: &WaitOptions,
    expected: ExpectedOutcome,
) -> Result<ExitCode> {
    let timeout =
        Duration::try_from_secs_f64(wait.wait).unwrap_or_default().min(NO_TIMEOUT) + TIMEOUT_MARGIN;
    let request = request.query(&[("wait_seconds", wait.wait)]).timeout(timeout);
    let view: TransactionView = client.fetch_json(request).await?;
    if !wait.client.json {
        timeline::print_transaction(&view);
    }
    let is_quiescent = view.steps.iter().all(|step| step.work.is_none());
    Ok(ExitCode::from(match view.state {
        State::RolledBack | State::Timeout if expected != ExpectedOutcome::Rollback => 3,
        State::Committed | State::RolledBack | State::Timeout => 0,
        State::Prepared
            if expected == ExpectedOutcome::CommitOrPrepare
                && view.commit == CommitBy::Manual
                && is_quiescent =>
        {
            0
        }
        _ => 4,
    }))
}

/// Prints one page of the transactions that match `query`.
async fn list_transactions(query: &ListOptions) -> Result<()> {
    let client = Client::new(&query.client)?;
    let page: PageView = client.fetch_json(client.get("transactions").query(query)).await?;
    if query.client.json {
        return Ok(());
    }
    if query.parked {
        let rows = page.transactions.iter().flat_map(|transaction| {
            transaction.parked_steps.iter().map(|step| {
                let error =
                    step.last_error.as_ref().map(timeline::format_reason).unwrap_or_default();
                let id = transaction.summary.id.to_string();
                let parked_reason = step.parked_reason.to_string();
                [
                    id,
                    step.name.clone(),
                    step.participant.clone(),
                    parked_reason,
                    terminal::truncate_line(&error, 100),
                ]
            })
        });
        terminal::print_table(
            [["ID", "STEP", "PARTICIPANT", "WHY", "LAST ERROR"].map(String::from)]
                .into_iter()
                .chain(rows),
        );
    } else {
        let rows = page.transactions.iter().map(|listed| &listed.summary).map(|summary| {
            let state =
                format!("{}{}", summary.state, if summary.parked { ", parked" } else { "" });
            [summary.id.to_string(), state, summary.caller.clone(), summary.created_at.to_string()]
        });
        terminal::print_table(
            [["ID", "STATE", "CALLER", "CREATED"].map(String::from)].into_iter().chain(rows),
        );
    }
    if let Some(cursor) = page.next_cursor {
        print_line!("For older ones, add `--cursor {cursor}`.");
    }
    Ok(())
}
