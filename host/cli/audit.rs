//! `assent audit`. Verification runs in the client, so it trusts only the public key.

use anyhow::{Context, Result, anyhow, ensure};
use assent_api::operator::ListAuditResponse;
use assent_store::{AuditRecord, AuditVerifier, SignedRecord};
use hex::FromHex;

use super::{
    client::{self, Client},
    terminal,
};

/// The subcommands of `assent audit`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the audit log, oldest first
    List {
        /// Start after the record with this number
        #[arg(long, value_name = "NUMBER", default_value_t = 0)]
        after: i64,
        #[command(flatten)]
        client: client::Options,
    },
    /// Check every signature, and that no record is missing
    Verify {
        /// The public key that an earlier run printed [default: the one that the server reports]
        #[arg(long, value_name = "HEX")]
        key: Option<String>,
        /// A hash that an earlier run printed, to detect a store restored to an earlier state
        #[arg(long, value_name = "HASH")]
        includes: Option<String>,
        #[command(flatten)]
        client: client::Options,
    },
}

/// Runs `command`. Verification is repeated if it fails while old records are being pruned.
pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::List { after, client } => list_records(&Client::new(&client)?, after).await,
        Command::Verify { key, includes, client } => {
            let client = Client::new(&client)?;
            loop {
                let oldest_before = get_oldest_record_number(&client).await?;
                let result = verify_log(&client, key.clone(), includes.clone()).await;
                // Pruning may have deleted records while they were being read.
                if result.is_ok() || get_oldest_record_number(&client).await? == oldest_before {
                    return result;
                }
            }
        }
    }
}

/// Returns the number of the oldest audit record, or `None` if the log is empty.
async fn get_oldest_record_number(client: &Client) -> Result<Option<i64>> {
    let mut quiet_client = client.clone();
    quiet_client.json = false;
    let page: ListAuditResponse = quiet_client.fetch_json(quiet_client.get("audit")).await?;
    Ok(page.records.first().map(|record| record.number))
}

/// Calls `handle_page` on each page of the records whose number is above `after`. Returns the
/// final page, which is empty.
async fn for_each_page(
    client: &Client,
    mut after: i64,
    mut handle_page: impl FnMut(&ListAuditResponse) -> Result<()>,
) -> Result<ListAuditResponse> {
    loop {
        let page: ListAuditResponse =
            client.fetch_json(client.get("audit").query(&[("after", after)])).await?;
        let Some(last) = page.records.last() else { return Ok(page) };
        after = last.number;
        handle_page(&page)?;
    }
}

/// Prints the records whose number is above `after`.
async fn list_records(client: &Client, after: i64) -> Result<()> {
    let print_page = |page: &ListAuditResponse| {
        let rows = page.records.iter().map(|signed| match serde_json::from_str(&signed.text) {
            Ok(AuditRecord { number, at, actor, event, detail, .. }) => [
                number.to_string(),
                at.to_string(),
                actor,
                event,
                terminal::truncate_line(&detail.to_string(), 300),
            ],
            Err(_) => [&signed.number.to_string(), "", "", "(damaged)", ""].map(String::from),
        });
        terminal::print_table(rows.filter(|_| !client.json));
        Ok(())
    };
    for_each_page(client, after, print_page).await.map(drop)
}

/// Verifies the hash chain and every signature against `key`, or the server's key if `None`. Also
/// fails if `expected_hash` is given and no record has it.
async fn verify_log(
    client: &Client,
    mut key: Option<String>,
    mut expected_hash: Option<String>,
) -> Result<()> {
    let create_tampering_error = |reason| anyhow!("the audit log has been tampered with: {reason}");
    let mut verifier = AuditVerifier::default();
    let handle_page = |page: &ListAuditResponse| {
        let key = <[u8; 32]>::from_hex(key.get_or_insert(page.public_key.clone()));
        let key = key.context("--key takes the 64 hex digits that an earlier run printed")?;
        for record in page.records.iter().cloned() {
            let signed = SignedRecord {
                number: record.number,
                text: record.text,
                signature: hex::decode(record.signature)?,
            };
            let hash = verifier.verify_record(&key, &signed).map_err(create_tampering_error)?;
            expected_hash.take_if(|candidate| *candidate == hash);
        }
        Ok(())
    };
    let last_page = for_each_page(client, 0, handle_page).await?;
    verifier.verify_complete(&last_page.last_hash).map_err(create_tampering_error)?;
    ensure!(
        expected_hash.is_none(),
        "no record has the hash in --includes: the record was pruned, or the store was restored from an older backup"
    );
    if let (Some(first), Some((last, hash)), false) = (verifier.first, verifier.last, client.json) {
        print_line!(
            "Records {first} to {last} are intact. For the next run, keep these elsewhere:"
        );
        print_line!("  --key {} --includes {hash}", key.unwrap_or(last_page.public_key));
    }
    Ok(())
}
