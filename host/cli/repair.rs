//! The repair commands under `assent tx`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result};
use assent_api::operator::{RepairRequest, RepairResponse};
use assent_protocol::{Json, TransactionId};

use super::{
    arguments,
    client::{AuditedOptions, Client},
    terminal,
};

/// Further refusals are counted but not printed.
const MAX_PRINTED_REFUSALS: usize = 20;

/// The repair subcommands of `assent tx`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Retry a step now. A step that is in doubt is looked up first
    Retry(RepairTarget),
    /// Record that a parked step has happened, or has been done by hand
    MarkApplied {
        #[command(flatten)]
        target: RepairTarget,
        /// Its output, which later steps may need: JSON, a file, or `-`
        #[arg(long)]
        output: Option<String>,
    },
    /// Record that a step which is in doubt did not happen
    MarkNotApplied(RepairTarget),
    /// Change the input of a parked step that has had no effect, and try it again
    Amend {
        #[command(flatten)]
        target: RepairTarget,
        /// The whole input: JSON, a file, or `-`
        #[arg(long)]
        input: Option<String>,
        /// One value, as in --set '/posting_date="2027-02-01"'
        #[arg(long, value_name = "POINTER=JSON", value_parser = parse_assignment)]
        set: Vec<(String, Json)>,
    },
    /// Move steps to their participant's current adapter and settings
    Move(RepairTarget),
}

/// The options that select the transactions and steps to repair.
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every match was repaired, 3 if some were refused, and 1 on an error."
)]
pub struct RepairTarget {
    /// One transaction
    #[arg(value_parser = arguments::parse_transaction_id, required_unless_present_any = ["parked", "state"], conflicts_with_all = ["parked", "state"])]
    id: Option<TransactionId>,
    /// Every parked transaction
    #[arg(long)]
    parked: bool,
    /// Only transactions in this state. `move` also accepts it without --parked
    #[arg(long)]
    state: Option<String>,
    /// Only steps with this name. Required for marking and amending
    #[arg(long)]
    step: Option<String>,
    /// Only this participant's steps
    #[arg(long)]
    participant: Option<String>,
    /// Only steps parked for this reason, such as REFUSED
    #[arg(long = "why", id = "why", value_name = "CODE")]
    parked_reason: Option<String>,
    /// Only transactions of this flow
    #[arg(long)]
    flow: Option<String>,
    /// List what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    audited: AuditedOptions,
}

/// Parses the `POINTER=JSON` in `text`, the value of `--set`. Returns the pointer and the value.
fn parse_assignment(text: &str) -> Result<(String, Json)> {
    let (pointer, value) = text.split_once('=').context("write POINTER=JSON")?;
    Ok((pointer.into(), Json::parse(value.into()).context("put a string in double quotes")?))
}

/// Returns the validated JSON text of `argument`, or the empty string for `None`.
fn read_payload(argument: Option<String>) -> Result<String> {
    let Some(argument) = argument else { return Ok(String::new()) };
    let json = Json::parse(arguments::read_json(&argument)?.trim().into());
    Ok(json
        .with_context(|| format!("{} is not JSON", terminal::truncate_line(&argument, 80)))?
        .as_str()
        .into())
}

/// Sends `command` to the server. Returns exit code 3 if any repair was refused, and 0 otherwise.
pub async fn run(command: Command) -> Result<ExitCode> {
    let mut request = RepairRequest::default();
    let (action, target) = match command {
        Command::Retry(target) => ("retry", target),
        Command::MarkNotApplied(target) => ("mark_not_applied", target),
        Command::Move(target) => ("move", target),
        Command::MarkApplied { target, output } => {
            request.output_json = read_payload(output)?;
            ("mark_applied", target)
        }
        Command::Amend { target, input, set } => {
            request.input_json = read_payload(input)?;
            if !set.is_empty() {
                request.set_json = serde_json::to_string(&BTreeMap::from_iter(set))?;
            }
            ("amend", target)
        }
    };
    let request = RepairRequest {
        action: action.into(),
        reason: target.audited.reason,
        dry_run: target.dry_run,
        transaction_id: target.id.map(|id| id.to_string()).unwrap_or_default(),
        parked: target.parked,
        state: target.state.unwrap_or_default(),
        step: target.step.unwrap_or_default(),
        participant: target.participant.unwrap_or_default(),
        parked_reason: target.parked_reason.unwrap_or_default().to_uppercase(),
        flow: target.flow.unwrap_or_default(),
        ..request
    };
    repair_all_pages(&Client::new(&target.audited.client)?, request).await
}

/// Sends `request` for each page of matches and prints the progress. Returns the exit code.
async fn repair_all_pages(client: &Client, mut request: RepairRequest) -> Result<ExitCode> {
    let mut repaired_count = 0;
    let mut refused_count = 0;
    let verb = if request.dry_run { "would be repaired" } else { "repaired" };
    loop {
        let page = client.post_json::<RepairResponse>("repairs", &request).await;
        let page = page.map_err(|error| match repaired_count {
            0 => error,
            _ => error.context(format!(
                "stopped after {repaired_count} transactions; run it again for the rest"
            )),
        })?;
        for result in page.transactions {
            if result.refusal.is_empty() {
                repaired_count += 1;
                if request.dry_run && !client.json {
                    print_line!("{}  {}", result.id, result.steps.join(", "));
                }
            } else {
                refused_count += 1;
                if refused_count <= MAX_PRINTED_REFUSALS && !client.json {
                    print_line!("{}  not repaired: {}", result.id, result.refusal);
                }
            }
        }
        request.cursor = page.next_cursor;
        if !client.json {
            let suffix = if request.cursor.is_empty() { "." } else { " so far…" };
            print_line!("{repaired_count} {verb} and {refused_count} not repaired{suffix}");
        }
        if request.cursor.is_empty() {
            if repaired_count + refused_count == 0 && !client.json {
                print_line!("Nothing matched. Compare your names with `assent tx list --parked`.");
            }
            return Ok(ExitCode::from(if refused_count > 0 { 3 } else { 0 }));
        }
    }
}
