//! `assent store`: backs up, restores and copies a SQLite store. `recovery` has the rest.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use assent_store::{Address, DataDir, transfer};

use crate::paths::{Installation, StoreUrl};

/// The subcommands of `assent store`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a backup of a SQLite store, whether or not its server is running
    Backup {
        file: PathBuf,
        #[command(flatten)]
        store: LocalStoreOptions,
    },
    /// Restore a backup into a data directory that has no store
    Restore {
        file: PathBuf,
        #[command(flatten)]
        store: LocalStoreOptions,
    },
    /// Move a stopped SQLite deployment onto an empty PostgreSQL or MySQL database
    Copy {
        /// postgres://… or mysql://…
        #[arg(long, env = "ASSENT_COPY_TO", value_name = "URL", hide_env_values = true)]
        to: String,
        #[command(flatten)]
        store: LocalStoreOptions,
    },
    #[command(flatten)]
    Recovery(super::recovery::Command),
}

/// The options that locate a SQLite store.
#[derive(clap::Args)]
pub struct LocalStoreOptions {
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    url: StoreUrl,
}

impl LocalStoreOptions {
    /// Returns the data directory and the SQLite file. Fails if `--store` is not SQLite.
    fn resolve_paths(&self) -> Result<(DataDir, PathBuf)> {
        let data = self.installation.find_data_dir()?;
        let path = match self.url.parse_address()? {
            None => data.path(DataDir::STORE),
            Some(Address::Sqlite(path)) => path,
            Some(shared) => {
                bail!(
                    "this command is for SQLite stores; for {shared}, use the database's own tools"
                )
            }
        };
        Ok((data, path))
    }
}

/// Runs `command` and prints its result.
pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Recovery(command) => super::recovery::run(command).await?,
        Command::Backup { file, store } => {
            transfer::create_backup(&store.resolve_paths()?.1, &file).await?;
            print_line!("Wrote {}. It holds neither the data key nor the archive.", file.display());
        }
        Command::Restore { file, store } => {
            let (data, path) = store.resolve_paths()?;
            let _lock = data.lock()?;
            transfer::restore_backup(&file, &path).await?;
            print_line!("Restored {}. It lacks every write made after the backup:", path.display());
            print_line!("`assent serve` holds it until you run `assent store reconcile`.");
        }
        Command::Copy { to, store } => {
            let to = to.parse().map_err(|error| anyhow!("--to: {error}"))?;
            let (data, path) = store.resolve_paths()?;
            let copied = transfer::copy_store(&path, &to).await?;
            print_line!(
                "Copied {copied} transactions to {to}. The old store will refuse to be served."
            );
            print_line!(
                "Start each node with --store and the same ASSENT_KEY, which unless you gave one"
            );
            print_line!("is in {}.", data.path(DataDir::KEY).display());
            if data
                .path(DataDir::ARCHIVE)
                .read_dir()
                .is_ok_and(|mut entries| entries.next().is_some())
            {
                print_line!(
                    "Copy what is in {} to the new `retention.archive`.",
                    data.path(DataDir::ARCHIVE).display()
                );
            }
        }
    }
    Ok(())
}
