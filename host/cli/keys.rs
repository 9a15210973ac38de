//! `assent key`: shows and rotates the data keys.

use std::time::Duration;

use anyhow::Result;
use assent_api::operator::{Keys, RotateKeyRequest};

use super::{
    client::{self, AuditedOptions, Client},
    terminal,
};

/// The subcommands of `assent key`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which data keys are needed, and which can be removed
    Status(client::Options),
    /// Switch to the newest data key, and wait until every record is encrypted with it
    Rotate(AuditedOptions),
}

/// Runs `command`, and prints the status of each key.
pub async fn run(command: Command) -> Result<()> {
    let (client, keys) = match command {
        Command::Status(options) => {
            let client = Client::new(&options)?;
            let keys = client.fetch_json(client.get("keys")).await?;
            (client, keys)
        }
        Command::Rotate(AuditedOptions { reason, client }) => {
            let client = Client::new(&client)?;
            let keys = client.post_json("keys/rotate", &RotateKeyRequest { reason }).await?;
            let keys = wait_until_reencrypted(&client, keys).await?;
            (client, keys)
        }
    };
    if !client.json {
        print_keys(&keys);
    }
    Ok(())
}

/// Polls the server, printing progress, until no old key is needed. Returns the final `keys`.
async fn wait_until_reencrypted(client: &Client, mut keys: Keys) -> Result<Keys> {
    let mut last_message = String::new();
    while !keys.needed.is_empty() {
        let message = match keys.trouble.as_str() {
            "" => format!("{} records re-encrypted so far…", keys.reencrypted),
            error => format!("Re-encryption failed, and will be retried: {error}"),
        };
        if last_message.is_empty() && !client.json {
            print_line!(
                "New records are encrypted with {}. Re-encryption continues if you stop this command.",
                keys.current
            );
        } else if last_message != message && !client.json {
            print_line!("{message}");
        }
        last_message = message;
        tokio::time::sleep(Duration::from_secs(1)).await;
        keys = client.fetch_json(client.get("keys")).await?;
    }
    Ok(keys)
}

/// Prints a table of `keys`, and the re-encryption error if there is one.
fn print_keys(keys: &Keys) {
    let current = keys.listed.iter().position(|id| *id == keys.current);
    let rows = keys.listed.iter().enumerate().map(|(index, id)| {
        let status = match id {
            _ if *id == keys.current => "current",
            _ if keys.needed.contains(id) => "still needed, until its records are re-encrypted",
            _ if current.is_some_and(|current| index > current) => "new, and not in use yet",
            _ => "can be removed; keep a copy for older backups",
        };
        [(index + 1).to_string(), id.clone(), status.into()]
    });
    terminal::print_table([["PLACE", "KEY", "STATUS"].map(String::from)].into_iter().chain(rows));
    if !keys.trouble.is_empty() {
        print_line!("Re-encryption failed, and will be retried: {}", keys.trouble);
    }
}
