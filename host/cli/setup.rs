//! `assent init`, `check` and `reload`.

use std::{fs::File, io::Write, time::Duration};

use anyhow::{Context, Result};
use assent_api::operator::ReloadResponse;
use assent_engine::Deployer;

use super::{
    client::{self, Client},
    terminal,
};
use crate::{
    paths::{self, ConfigFile},
    server::resolve_listen_address,
};

/// A reload may have large adapters to fetch and compile.
const RELOAD_TIMEOUT: Duration = Duration::from_mins(30);

/// Writes the starter config to `file`. Fails if it already exists.
pub fn write_starter_config(file: &ConfigFile) -> Result<()> {
    let path = file.path().display();
    File::create_new(file.path())
        .and_then(|mut new_file| new_file.write_all(include_bytes!("starter.toml")))
        .with_context(|| format!("cannot create {path}; name another file with --config"))?;
    print_line!("Wrote {path}. Edit it, then run `assent check` and `assent serve`.");
    Ok(())
}

/// Validates the config in `file`, with its adapters and certificate, and prints a summary.
pub async fn check_config(file: &ConfigFile) -> Result<()> {
    let config = file.load()?;
    Deployer { sandbox: paths::create_user_sandbox()?, http_interceptor: None }
        .check(&config)
        .await?;
    if let Some(files) = &config.server.tls {
        assent_api::Certificate::new(files.clone())
            .map_err(|error| config.document.create_error(&["server", "tls"], error))?;
    }
    print_line!("{} is ready to serve.", file.path().display());
    terminal::print_table([
        ["  participants".into(), terminal::format_list(config.participants.keys())],
        ["  flows".into(), terminal::format_list(config.flows.keys())],
        ["  jobs".into(), terminal::format_list(config.jobs.keys())],
        ["  sinks".into(), terminal::format_list(config.sinks.keys())],
        ["  callers".into(), terminal::format_list(config.callers.keys())],
    ]);
    // Not an error, because a flag of `serve` can fix it.
    if let Some(listen) = &config.server.listen
        && let Err(error) = resolve_listen_address(listen, &config, false).await
    {
        print_line!("But without flags, `assent serve` will refuse: {error:#}");
    }
    Ok(())
}

/// Tells the server to reload its config, and prints the changes to participants.
pub async fn reload_config(options: &client::Options) -> Result<()> {
    let client = Client::new(options)?;
    let reloaded =
        client.fetch_json::<ReloadResponse>(client.post("reload").timeout(RELOAD_TIMEOUT)).await?;
    if !options.json {
        let changes =
            reloaded.changes.iter().map(|entry| format!("{} {}", entry.participant, entry.change));
        print_line!("Reloaded. Changes to participants: {}.", terminal::format_list(changes));
    }
    Ok(())
}
