//! One `[databases.NAME]` table of the config.

use std::{
    num::NonZeroU16,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use assent_common::{config_duration::ConfigDuration, secret::SecretSource};
use serde::Deserialize;

/// A database's URL, pool size and timeouts.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub url: DatabaseUrl,
    /// Connections that may run statements at once.
    #[serde(default = "default_pool")]
    pub pool: NonZeroU16,
    lock_timeout: Option<ConfigDuration>,
    sweep_every: Option<ConfigDuration>,
    keep_markers: Option<ConfigDuration<36_500>>,
    /// The base directory of a relative SQLite path.
    #[serde(skip)]
    pub(crate) directory: PathBuf,
}

/// A database's URL, written in the config or read from a secret.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "write a URL, `{ env = \"NAME\" }` or `{ file = \"PATH\" }`")]
pub enum DatabaseUrl {
    Plain(String),
    Secret(SecretSource),
}

fn default_pool() -> NonZeroU16 {
    NonZeroU16::new(10).expect("not zero")
}

impl Settings {
    /// Makes relative SQLite and secret paths start at `directory`.
    pub fn resolve_relative_paths(&mut self, directory: &Path) {
        self.directory = directory.into();
        if let DatabaseUrl::Secret(secret) = &mut self.url {
            secret.resolve_path(directory);
        }
    }

    /// The interval between searches for orphaned prepared branches.
    pub fn sweep_every(&self) -> Duration {
        self.sweep_every.map_or(Duration::from_secs(30), |duration| duration.0)
    }

    /// How long a step's markers are kept after its transaction is final.
    pub fn keep_markers(&self) -> Duration {
        self.keep_markers.unwrap_or(ConfigDuration::from_days(90)).0
    }

    /// How long a statement may wait for a lock. Without a limit, a server keeps waiting after its
    /// client has disconnected, and holds that client's other locks.
    pub(crate) fn lock_timeout(&self) -> Duration {
        self.lock_timeout.map_or(Duration::from_secs(3), |duration| duration.0)
    }
}

impl DatabaseUrl {
    /// Where the URL is read from. `None` if it is written in the config.
    pub fn secret(&self) -> Option<&SecretSource> {
        match self {
            Self::Plain(_) => None,
            Self::Secret(secret) => Some(secret),
        }
    }

    /// Whether the URL is written in the config and may contain a password.
    pub fn has_inline_password(&self) -> bool {
        let Self::Plain(url) = self else { return false };
        // Not by parsing the URL, which goes wrong for a password that contains `/` or `#`.
        let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
        login.is_some_and(|(login, _)| login.contains(':')) || url.contains("password=")
    }

    /// Returns the URL. An error means that its secret cannot be read.
    pub(crate) fn read(&self) -> Result<Arc<str>, String> {
        match self {
            Self::Plain(url) => Ok(url.as_str().into()),
            Self::Secret(secret) => secret.read(),
        }
    }
}
