//! The source of a secret in a generated participant config.

use std::path::Path;

/// Where the host reads a simulator's secret. The caller must store the value there.
#[derive(Clone, Copy, Debug)]
pub enum Secret<'a> {
    /// In this environment variable.
    Env(&'a str),
    /// In this file.
    File(&'a Path),
}

impl Secret<'_> {
    /// Formats the source as an inline TOML table.
    pub(crate) fn to_toml(self) -> String {
        let (key, value) = match self {
            Self::Env(name) => ("env", name.into()),
            Self::File(path) => ("file", path.to_string_lossy()),
        };
        // A JSON string is also a TOML string.
        format!("{{ {key} = {} }}", serde_json::json!(value))
    }
}
