//! Locates the config file, the data directory, the store and the cache for every subcommand.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use assent_config::{Config, ConfigError};
use assent_sandbox::Sandbox;
use assent_store::{Address, DataDir};

/// The server's address if neither `--listen` nor the config gives one.
pub const DEFAULT_LISTEN: &str = "127.0.0.1:7410";

/// The `--config` option.
#[derive(clap::Args, Clone)]
pub struct ConfigFile {
    /// The config file [default: assent.toml]
    #[arg(long, env = "ASSENT_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// The `--config` and `--data` options.
#[derive(clap::Args, Clone)]
pub struct Installation {
    #[command(flatten)]
    pub file: ConfigFile,
    /// The data directory [default: assent-data]
    #[arg(long, env = "ASSENT_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,
}

/// The `--store` option.
#[derive(clap::Args)]
pub struct StoreUrl {
    /// postgres://…, mysql://… or sqlite:PATH [default: assent.db in the data directory]
    #[arg(long, env = "ASSENT_STORE", value_name = "URL", hide_env_values = true)]
    store: Option<String>,
}

impl StoreUrl {
    /// Parses `--store`, or returns `None` if it is absent. clap does not parse it, because its
    /// errors would quote the password.
    pub fn parse_address(&self) -> Result<Option<Address>> {
        self.store
            .as_ref()
            .map(|url| url.parse().map_err(|error| anyhow!("--store: {error}")))
            .transpose()
    }
}

impl ConfigFile {
    /// The path from `--config`, or `assent.toml`.
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new("assent.toml"))
    }

    /// Reads and parses the config file, which must exist.
    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.path())
    }

    /// Like [`Self::load`], but returns the default config if `assent.toml` is implied and absent.
    pub fn load_or_default(&self) -> Result<Config, ConfigError> {
        if self.config.is_none() && !self.path().exists() {
            Ok(Config::default())
        } else {
            self.load()
        }
    }
}

impl Installation {
    /// Returns the data directory from `--data`, or else from `config`, or else `assent-data`.
    pub fn resolve_data_dir(&self, config: &Config) -> DataDir {
        let configured = self.data.as_deref().or(config.server.data.as_deref());
        DataDir::new(configured.unwrap_or(Path::new("assent-data")))
    }

    /// Returns the data directory. Reads the config file only if `--data` is absent.
    pub fn find_data_dir(&self) -> Result<DataDir, ConfigError> {
        let config =
            if self.data.is_some() { Config::default() } else { self.file.load_or_default()? };
        Ok(self.resolve_data_dir(&config))
    }
}

/// Creates a sandbox that caches compiled adapters in `ASSENT_CACHE`, or else in `default_cache`.
pub fn create_sandbox(default_cache: Option<PathBuf>) -> Result<Arc<Sandbox>> {
    let cache = std::env::var_os("ASSENT_CACHE").map(PathBuf::from).or(default_cache);
    Sandbox::new(&cache.context("set ASSENT_CACHE to a directory for compiled adapters")?)
        .map(Arc::new)
}

/// Creates a sandbox that uses the user's cache directory, for commands with no data directory.
pub fn create_user_sandbox() -> Result<Arc<Sandbox>> {
    create_sandbox(dirs::cache_dir().map(|cache| cache.join("assent")))
}
