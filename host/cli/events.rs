//! `assent events` and `assent tx watch`.

use anyhow::{Context, Result, ensure};
use assent_api::operator::{EventsRequest, EventsResponse, ListDeadLettersResponse};
use assent_common::clock::NO_TIMEOUT;
use assent_protocol::{TransactionEvent, TransactionId};

use super::{
    client::{self, AuditedOptions, Client},
    terminal,
};

/// The subcommands of `assent events`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the oldest events that a sink has rejected
    Dead {
        sink: String,
        #[command(flatten)]
        client: client::Options,
    },
    /// Send a sink's rejected events again
    Replay(SinkOptions),
    /// Delete a sink's rejected events, or all events of a sink that is no longer configured
    Discard(SinkOptions),
    /// Print the JSON Schema of an event
    Schema,
}

/// The options of an audited action on one sink.
#[derive(clap::Args)]
pub struct SinkOptions {
    sink: String,
    #[command(flatten)]
    audited: AuditedOptions,
}

/// Runs `command` and prints its result.
pub async fn run(command: Command) -> Result<()> {
    let (path, outcome, SinkOptions { sink, audited }) = match command {
        Command::Replay(options) => ("events/replay", "will be sent again", options),
        Command::Discard(options) => ("events/discard", "were deleted", options),
        Command::Dead { sink, client } => {
            return list_dead_letters(&Client::new(&client)?, &sink).await;
        }
        Command::Schema => {
            let settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
            let schema = settings.into_generator().into_root_schema_for::<TransactionEvent>();
            print_line!("{}", serde_json::to_string_pretty(&schema)?);
            return Ok(());
        }
    };
    let client = Client::new(&audited.client)?;
    let body = serde_json::to_vec(&EventsRequest { sink, reason: audited.reason })?;
    // No timeout, because a sink's backlog has no size limit.
    let EventsResponse { events } =
        client.fetch_json(client.post(path).body(body).timeout(NO_TIMEOUT)).await?;
    if !client.json {
        print_line!("{events} events {outcome}.");
    }
    Ok(())
}

/// Prints the oldest events that `sink` has rejected.
async fn list_dead_letters(client: &Client, sink: &str) -> Result<()> {
    let ListDeadLettersResponse { letters } =
        client.fetch_json(client.get("events/dead").query(&[("sink", sink)])).await?;
    let mut rows = vec![["EVENT", "TYPE", "TIME", "WHY"].map(String::from)];
    for letter in letters {
        let event: TransactionEvent = serde_json::from_str(&letter.event_json)?;
        rows.push([
            event.id,
            event.event_type.to_string(),
            event.timestamp.to_string(),
            letter.why,
        ]);
    }
    if !client.json {
        terminal::print_table(rows);
    }
    Ok(())
}

/// Prints the events of transaction `id` until it is final, or all new events if `id` is `None`.
/// Fails if the server ends the stream earlier.
pub async fn watch_events(id: Option<TransactionId>, options: &client::Options) -> Result<()> {
    let client = Client::new(options)?;
    let request = client.get("events").query(&[("transaction_id", &id)]).timeout(NO_TIMEOUT);
    let mut response = client.send_request(request).await?;
    if !response.status().is_success() {
        return client.read_json(response).await;
    }
    let mut buffer = Vec::new();
    let mut has_ended = false;
    while let Some(chunk) =
        response.chunk().await.with_context(|| client.format_no_response_error())?
    {
        buffer.extend(chunk);
        let complete_length =
            buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1);
        let lines = String::from_utf8(buffer.drain(..complete_length).collect())?;
        for json in lines.lines().filter_map(|line| line.strip_prefix("data: ")) {
            let event: TransactionEvent = serde_json::from_str(json)
                .map_err(|error| client::parse_error_body(json).unwrap_or(error.into()))?;
            let details = event.details.step.iter().map(ToString::to_string);
            let details: Vec<_> = details
                .chain(event.details.parked_reason.map(|reason| reason.to_string()))
                .collect();
            let line = format!(
                "{}  {}  {}  {}",
                event.timestamp,
                event.id,
                event.event_type,
                details.join(" ")
            );
            if !terminal::write_line(if client.json { json } else { line.trim_end() }) {
                return Ok(());
            }
            has_ended = id.is_some() && event.state.is_final();
        }
    }
    ensure!(has_ended, "the server ended the watch; start it again");
    Ok(())
}
