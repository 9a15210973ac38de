//! A sink's table in the config, and the files that it names.

use std::path::{Path, PathBuf};

use anyhow::Result;
use assent_common::{secret::SecretSource, tls::TlsFiles};

use crate::{kafka, nats, webhook};

/// A `[sinks.NAME]` table of the config.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Settings {
    Kafka(kafka::Settings),
    Nats(nats::Settings),
    Webhook(webhook::Settings),
}

impl Settings {
    /// Returns the settings that can name files: the TLS files and the secrets.
    fn get_file_settings_mut(&mut self) -> (Option<&mut TlsFiles>, Vec<&mut SecretSource>) {
        match self {
            Self::Kafka(kafka) => (kafka.tls.as_mut(), kafka.password.iter_mut().collect()),
            Self::Nats(nats) => {
                let secrets = [&mut nats.password, &mut nats.token, &mut nats.credentials];
                (nats.tls.as_mut(), secrets.into_iter().flatten().collect())
            }
            Self::Webhook(webhook) => (Some(&mut webhook.tls), vec![&mut webhook.secret]),
        }
    }

    /// Lists the files that hold the sink's certificates and secrets.
    pub fn list_files(&self) -> Vec<PathBuf> {
        let mut settings = self.clone();
        let (tls, secrets) = settings.get_file_settings_mut();
        let secret_paths = secrets.iter().filter_map(|secret| secret.path().cloned());
        tls.iter().flat_map(|tls| tls.list_paths()).chain(secret_paths).collect()
    }

    /// Resolves the relative paths of the TLS files and secrets against `directory`.
    pub fn resolve_paths(&mut self, directory: &Path) {
        let (tls, secrets) = self.get_file_settings_mut();
        tls.into_iter().for_each(|tls| tls.resolve_paths(directory));
        secrets.into_iter().for_each(|secret| secret.resolve_path(directory));
    }

    /// Validates the settings as far as is possible without connecting.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Kafka(kafka) => kafka.create_client_builder().map(drop),
            Self::Nats(nats) => nats.create_connect_options().map(drop),
            Self::Webhook(webhook) => webhook.create_client().map(drop),
        }
    }
}
