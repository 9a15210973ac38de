//! Where a component's bytes come from: the binary itself, a file or a registry.

use std::{fmt, path::PathBuf, str::FromStr};

use assent_protocol::suggest_name;
use bytes::Bytes;
use include_dir::{Dir, include_dir};
use oci_client::Reference;

static BUILTIN_ADAPTERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/shipped");

/// A participant's `adapter` setting: `builtin:NAME`, a path, or `oci://…@sha256:DIGEST`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Source {
    Builtin(String),
    File(PathBuf),
    Oci(Reference),
}

impl FromStr for Source {
    type Err = String;

    /// Parses `builtin:NAME`, an `oci://` reference pinned by digest, or else a file path.
    /// Rejects a reference that contains a login.
    fn from_str(text: &str) -> Result<Self, String> {
        if text
            .split_once("@sha256:")
            .is_some_and(|(name, _)| name.contains(':') && name.contains('@'))
        {
            Err("give the login in `registry_login`, and not in the address".into())
        } else if let Some(name) = text.strip_prefix("builtin:") {
            let list_builtin_names =
                || BUILTIN_ADAPTERS.files().filter_map(|file| file.path().file_stem()?.to_str());
            let describe_unknown_name = || {
                format!(
                    "no adapter {name:?} is built in; {}",
                    suggest_name(name, list_builtin_names())
                )
            };
            list_builtin_names()
                .find(|builtin| *builtin == name)
                .map(|builtin| Self::Builtin(builtin.into()))
                .ok_or_else(describe_unknown_name)
        } else if let Some(reference) = text.strip_prefix("oci://") {
            let reference = reference.parse::<Reference>().ok();
            let pinned = reference.filter(|parsed| {
                parsed.digest().is_some_and(|digest| digest.starts_with("sha256:"))
            });
            pinned
                .map(Self::Oci)
                .ok_or_else(|| "write `oci://REGISTRY/NAME@sha256:DIGEST`; a tag is mutable".into())
        } else {
            Ok(Self::File(text.into()))
        }
    }
}

impl TryFrom<String> for Source {
    type Error = String;

    /// Parses `text` as a built-in name, OCI reference or file path, as `from_str` does.
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(name) => write!(f, "builtin:{name}"),
            Self::File(path) => path.display().fmt(f),
            Self::Oci(reference) => write!(f, "oci://{reference}"),
        }
    }
}

/// Returns the component of `builtin:NAME`, or `None` if no adapter called `name` is built in.
pub(crate) fn get_builtin_component(name: &str) -> Option<Bytes> {
    let file = BUILTIN_ADAPTERS.get_file(format!("{name}.wasm"))?;
    Some(Bytes::from_static(file.contents()))
}
