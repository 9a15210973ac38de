//! Secret values from the environment, or from files that an agent refreshes.

use std::{
    env::VarError,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{complete_file, text::strip_bom};

/// How long a value is used before its file is read again.
const CACHE_TTL: Duration = Duration::from_millis(250);
const INLINE_SECRET_MESSAGE: &str =
    "give a secret as `{ env = \"NAME\" }` or `{ file = \"PATH\" }`";

/// Where a secret is read from: an environment variable or a file.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum SecretSource {
    Env(String),
    File(PathBuf),
}

/// Replaces serde's error message, which would quote a secret that was written inline.
impl<'de> serde::Deserialize<'de> for SecretSource {
    /// Runs the derived deserializer, and replaces its error, which could quote an inline secret.
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer).map_err(|_| serde::de::Error::custom(INLINE_SECRET_MESSAGE))
    }
}

/// A secret value that is cached for [`CACHE_TTL`] and then read again from its source.
pub struct Secret {
    source: SecretSource,
    /// The time and result of the latest read.
    cached: Mutex<(Instant, Result<Arc<str>, String>)>,
}

impl SecretSource {
    /// Makes a relative file path relative to `directory`.
    pub fn resolve_path(&mut self, directory: &Path) {
        if let Self::File(path) = self {
            *path = directory.join(&*path);
        }
    }

    /// The file's path, or `None` for an environment variable.
    pub fn path(&self) -> Option<&PathBuf> {
        match self {
            Self::Env(_) => None,
            Self::File(path) => Some(path),
        }
    }

    /// Reads the secret, without a byte order mark or surrounding line breaks. The error names
    /// neither the variable nor the path, since either may be a secret that was written inline.
    pub fn read(&self) -> Result<Arc<str>, String> {
        self.read_value().map_err(|error| error.to_string())
    }

    /// Like [`Self::read`], but keeps the error's kind.
    fn read_value(&self) -> io::Result<Arc<str>> {
        let text = match self {
            Self::Env(name) => std::env::var(name).map_err(|error| {
                io::Error::other(match error {
                    VarError::NotPresent => {
                        "the variable that `env` names is not set; set it, or correct the name"
                    }
                    VarError::NotUnicode(_) => "the variable that `env` names is not UTF-8",
                })
            })?,
            Self::File(path) => complete_file::read_to_string(path).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot read the secret's `file`: {error}"))
            })?,
        };
        // Editors add byte order marks and line breaks, which are never part of a secret.
        match strip_bom(&text).trim_matches(['\r', '\n']) {
            "" => Err(io::Error::other("the secret is empty; put it in its variable or file")),
            value => Ok(value.into()),
        }
    }
}

impl Secret {
    /// Reads `source` immediately. [`Self::get`] reports any error.
    pub fn new(source: SecretSource) -> Self {
        Self { cached: Mutex::new((Instant::now(), source.read())), source }
    }

    /// Returns the current value, or the previous one while the file is being rewritten.
    pub fn get(&self) -> Result<Arc<str>, String> {
        let (read_at, value) = &mut *self.cached.lock();
        if value.is_err() || read_at.elapsed() > CACHE_TTL {
            *read_at = Instant::now();
            match self.source.read_value() {
                Err(error) if value.is_ok() && complete_file::is_incomplete(&error) => {}
                result => *value = result.map_err(|error| error.to_string()),
            }
        }
        value.clone()
    }
}
