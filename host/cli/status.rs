//! `assent status`: prints the server's problems, each with its remedy from the runbook.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::Result;
use assent_api::{operator::Health, view::PageView};
use assent_common::text::format_count;
use assent_protocol::ParkReason;

use super::{
    client::{self, Client},
    terminal::truncate_line,
    timeline,
};

const RUNBOOK: &str = include_str!("../../docs/runbook.md");
/// Timeout for `/live`. A hung server still accepts connections, and `/health` cannot have a short
/// timeout, because a working server may be slow to count transactions.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(15);
/// Keeps the output to one screen.
const MAX_PRINTED_PROBLEMS: usize = 8;
const MAX_PRINTED_PARKED_GROUPS: usize = 4;

/// Prints the server's health. Returns exit code 0 if it is `ok`, and 3 otherwise.
pub async fn run(options: &client::Options) -> Result<ExitCode> {
    let client = Client::new(options)?;
    client.send_request(client.get("/live").timeout(LIVENESS_TIMEOUT)).await?;
    let health: Health = client.fetch_json(client.get("/health")).await?;
    let code = ExitCode::from(if health.status == "ok" { 0 } else { 3 });
    if client.json {
        return Ok(code);
    }
    let open = health
        .transactions
        .map(|counts| format!(", {}", format_count(counts.open, "open transaction")));
    let nodes = format_count(health.nodes, "node");
    print_line!("Assent is {}: {nodes}{}.", health.status, open.unwrap_or_default());

    // Group by code and subject, because several nodes often report the same problem.
    let mut problems = BTreeMap::<_, Vec<_>>::new();
    for problem in &health.problems {
        problems.entry((&problem.code, &problem.subject)).or_default().push(problem);
    }
    for ((code, subject), occurrences) in problems.iter().take(MAX_PRINTED_PROBLEMS) {
        let node =
            occurrences.iter().map(|problem| &*problem.node).min().filter(|node| !node.is_empty());
        let node_suffix = node.map(|node| format!(" (on {node})")).unwrap_or_default();
        print_line!(
            "\n{}: {}{node_suffix}",
            format!("{code} {subject}").trim_end(),
            truncate_line(&occurrences[0].detail, 200)
        );
        if *code == "PARKED" {
            print_parked_summary(&client).await;
        } else if *code == "CONFIG_REFUSED" && node.is_none() {
            print_line!("  {}", health.config.trim_start_matches("refused: "));
        }
        print_line!("  → {}", find_remedy(code).replace("NAME", subject));
    }
    if problems.len() > MAX_PRINTED_PROBLEMS {
        print_line!(
            "\nThere are {} more; add --json to see all.",
            problems.len() - MAX_PRINTED_PROBLEMS
        );
    }
    Ok(code)
}

/// Returns the last cell of the runbook's row for `code`, or a pointer to the runbook.
fn find_remedy(code: &str) -> &'static str {
    let row = RUNBOOK.lines().find(|line| line.starts_with(&format!("| `{code}` |")));
    row.and_then(|row| row.rsplit('|').nth(1)).map_or("See docs/runbook.md", str::trim)
}

/// Prints the largest groups of parked steps among the newest 500 parked transactions. Prints
/// nothing if the request fails, as it does for a role that may not list transactions.
async fn print_parked_summary(client: &Client) {
    let newest = client.get("transactions?parked=true&limit=500");
    let Ok(PageView { transactions, next_cursor }) = client.fetch_json(newest).await else {
        return;
    };
    let mut groups = BTreeMap::new();
    for step in transactions.iter().flat_map(|transaction| &transaction.parked_steps) {
        let group = format!("step {} of {}, {}", step.name, step.participant, step.parked_reason);
        groups.entry(group).or_insert((0, &step.last_error, step.parked_reason)).0 += 1;
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, (count, ..))| -count);
    for (group, (count, error, reason)) in groups.iter().take(MAX_PRINTED_PARKED_GROUPS) {
        let error = error.as_ref().map(timeline::format_reason).unwrap_or_default();
        let or_more = if next_cursor.is_some() { "+" } else { "" };
        let line = format!("  {count}{or_more} at {group}: {}", truncate_line(&error, 120));
        print_line!("{}", line.trim_end_matches([':', ' ']));
        // A retry, which is the usual remedy, does not resolve these reasons.
        if matches!(reason, ParkReason::CannotTell | ParkReason::DecisionLost) {
            print_line!("    → {}", find_remedy(&reason.to_string()));
        }
    }
}
