//! `assent serve`: runs a [`Server`] and handles the process's signals.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use assent_common::budgets::{BUDGETS, ProcessLimits};
use assent_store::Keyring;
use tokio::signal::unix::{SignalKind, signal};

use super::logging;
use crate::{
    paths::{Installation, StoreUrl},
    server::{Server, ServerOptions},
};

/// The options of `assent serve`.
#[derive(clap::Args)]
#[command(after_help = "ASSENT_TOKEN gives the admin token and ASSENT_KEY the data key. \
    On SQLite, each one left out is generated into the data directory.")]
pub struct Options {
    #[command(flatten)]
    installation: Installation,
    /// Where to serve JSON and gRPC [default: 127.0.0.1:7410]
    #[arg(long, env = "ASSENT_LISTEN", value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    store: StoreUrl,
    /// A file of data keys, newest last, instead of ASSENT_KEY. It is reloaded when it changes
    #[arg(long, env = "ASSENT_KEY_FILE", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Serve plain text on a non-loopback address, because a proxy in front terminates TLS
    #[arg(long, env = "ASSENT_PROXY_ENDS_TLS", value_parser = clap::builder::BoolishValueParser::new())]
    proxy_ends_tls: bool,
    /// Serve reads only: call no participant, and reject every change
    #[arg(long)]
    paused: bool,
    /// The least severe level to log
    #[arg(long, env = "ASSENT_LOG", value_name = "LEVEL", default_value = "info")]
    log: tracing::Level,
}

/// Serves until SIGINT or SIGTERM, and reloads the config on SIGHUP.
pub async fn run(options: Options) -> Result<()> {
    let Options { installation, listen, store, key_file, proxy_ends_tls, paused, log } = options;
    logging::init_logging(log);
    let ProcessLimits { memory, descriptors, .. } = BUDGETS.limits;
    tracing::info!(memory, descriptors, "resource budgets are derived from these process limits");
    let mut hangup = signal(SignalKind::hangup())?;
    let mut wait_for_stop_signal = listen_for_stop_signals()?;

    let read_secret =
        |name| std::env::var_os(name).map(|value| value.to_string_lossy().trim().to_owned());
    let key = match (read_secret("ASSENT_KEY"), key_file) {
        (Some(_), Some(_)) => bail!("give ASSENT_KEY or a file of keys, not both"),
        (Some(text), None) => Some(text.parse().context("ASSENT_KEY")?),
        (None, file) => file.map(Keyring::from_file).transpose()?,
    };
    let token = read_secret("ASSENT_TOKEN");
    let store = store.parse_address()?;
    let server_options =
        ServerOptions { installation, listen, store, key, token, paused, proxy_ends_tls };
    // Startup must be interruptible: it may wait without limit for another node's migration.
    let mut server = tokio::select! {
        server = Server::start(server_options) => server?,
        () = wait_for_stop_signal() => return Ok(()),
    };
    tracing::info!(address = %server.address, "listening");

    loop {
        tokio::select! {
            _ = hangup.recv() => server.spawn_reload(),
            error = server.wait_for_failure() => return Err(error),
            () = wait_for_stop_signal() => break,
        }
    }
    tracing::info!("stopping; a second signal stops at once, which is safe too");
    tokio::select! {
        stopped = server.stop() => stopped,
        () = wait_for_stop_signal() => Ok(()),
    }
}

/// Installs signal handlers, and returns a closure that waits for the next SIGINT or SIGTERM.
pub fn listen_for_stop_signals() -> Result<impl AsyncFnMut()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
