//! `assent participant`: pauses and resumes calls to a participant.

use anyhow::Result;
use assent_api::operator::{PauseRequest, PauseResponse};

use super::{
    client::{AuditedOptions, Client},
    terminal,
};

/// The subcommands of `assent participant`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop calling a participant. Its steps wait, and deadlines still run
    Pause(ParticipantOptions),
    /// Resume calling a paused participant
    Resume(ParticipantOptions),
}

/// The options of an audited action on one participant.
#[derive(clap::Args)]
pub struct ParticipantOptions {
    name: String,
    #[command(flatten)]
    audited: AuditedOptions,
}

/// Runs `command`, and prints the participants that are now paused.
pub async fn run(command: Command) -> Result<()> {
    let (path, ParticipantOptions { name, audited }) = match command {
        Command::Pause(options) => ("participants/pause", options),
        Command::Resume(options) => ("participants/resume", options),
    };
    let client = Client::new(&audited.client)?;
    let request = PauseRequest { participant: name, reason: audited.reason };
    let PauseResponse { paused } = client.post_json(path, &request).await?;
    if !client.json {
        print_line!("Paused now: {}.", terminal::format_list(paused));
    }
    Ok(())
}
