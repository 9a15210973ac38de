//! The error of reading or checking a config.

/// A config error that is safe for logs and API replies: it holds no value or line of the config.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);
