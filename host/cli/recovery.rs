//! The commands under `assent store` for a store that has lost writes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use assent_api::operator::{ReconcileRequest, ReconcileResponse, StoreRequest, StoreResponse};
use assent_common::text::format_count;

use super::client::{self, AuditedOptions, Client};

/// One page queries the participants of up to 200 transactions about every phase.
const PAGE_TIMEOUT: Duration = Duration::from_hours(1);

/// The recovery subcommands of `assent store`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Ask the participants what a held store has lost, adopt their answers, and end the hold
    Reconcile {
        /// Show the answers, and store nothing
        #[arg(long)]
        dry_run: bool,
        /// The reason, for the audit log
        #[arg(long, default_value = "the store was held")]
        reason: String,
        #[command(flatten)]
        client: client::Options,
    },
    /// Stop looking up each new transaction before it runs, once callers have resent what was lost
    EndRecovery(AuditedOptions),
    /// Release a store that is held only because it was moved, and that has lost nothing
    ConfirmMove(AuditedOptions),
    /// Hold a store that has lost writes which the nodes cannot detect
    Hold(AuditedOptions),
}

/// Sends `command` to the server, and prints the result.
pub async fn run(command: Command) -> Result<()> {
    let (path, AuditedOptions { reason, client }) = match command {
        Command::Reconcile { dry_run, reason, client } => {
            let request = ReconcileRequest { reason, dry_run, cursor: String::new() };
            return reconcile_store(&Client::new(&client)?, request).await;
        }
        Command::EndRecovery(options) => ("store/end-recovery", options),
        Command::ConfirmMove(options) => ("store/confirm-move", options),
        Command::Hold(options) => ("store/hold", options),
    };
    let client = Client::new(&client)?;
    let StoreResponse { status } = client.post_json(path, &StoreRequest { reason }).await?;
    if !client.json {
        print_line!("The store is {status}.");
    }
    Ok(())
}

/// Sends `request` for each page of open transactions, and prints each result and a summary.
async fn reconcile_store(client: &Client, mut request: ReconcileRequest) -> Result<()> {
    let mut result_counts = BTreeMap::<String, i64>::new();
    let mut last_survey_at = String::new();
    loop {
        let post = client.post("store/reconcile").body(serde_json::to_vec(&request)?);
        let page = client.fetch_json::<ReconcileResponse>(post.timeout(PAGE_TIMEOUT)).await;
        let page = match request.cursor.is_empty() {
            true => page?,
            false => page.context("the reconciliation is incomplete; run it again")?,
        };
        for transaction in page.transactions {
            if !client.json {
                print_line!(
                    "{}  {:<8}  {}",
                    transaction.id,
                    transaction.result,
                    transaction.findings
                );
            }
            last_survey_at = last_survey_at.max(transaction.next_survey_at);
            *result_counts.entry(transaction.result).or_default() += 1;
        }
        request.cursor = page.next_cursor;
        if request.cursor.is_empty() {
            break;
        }
    }
    if !client.json {
        print_summary(&result_counts, &last_survey_at, request.dry_run);
    }
    Ok(())
}

/// Prints `result_counts` and the operator's next step. `last_survey_at` is when the last waiting
/// transaction will be surveyed again.
fn print_summary(result_counts: &BTreeMap<String, i64>, last_survey_at: &str, dry_run: bool) {
    print_line!(
        "Asked about {}.",
        format_count(result_counts.values().sum::<i64>(), "open transaction")
    );
    for (result, count) in result_counts {
        let meaning = match result.as_str() {
            "waiting" => format!(
                ": a lost request could still take effect, or a participant did not answer. They are asked \
                 again by {last_survey_at}, and then commit, roll back or park"
            ),
            "parked" => ": no participant reveals the decision. See `assent status`".into(),
            "damaged" => ": the record cannot be read".into(),
            _ => String::new(),
        };
        print_line!("  {count} {result}{meaning}");
    }
    if dry_run {
        print_line!("Nothing was stored. Run it without --dry-run to adopt this.");
    } else {
        print_line!(
            "The store accepts transactions again, and looks up each new transaction before it runs."
        );
        print_line!(
            "Once callers have repeated what was lost, run `assent store end-recovery --reason WHY`."
        );
    }
}
