//! The text of a config file, and errors that give a location in it but quote no value.

use std::{
    fmt::Display,
    ops::Range,
    path::{Path, PathBuf},
};

use assent_common::{complete_file, text::strip_bom};
use serde::de::DeserializeOwned;
use toml::{Spanned, de::DeTable};

use crate::{
    ConfigError,
    tree::{Entry, Tree},
};

/// The path and text of a config file.
#[derive(Debug, Default)]
pub struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    /// Reads the file at `path`, without any byte order mark. Fails if it is still being written.
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = complete_file::read_to_string(path).map_err(|error| {
            let is_missing = error.kind() == std::io::ErrorKind::NotFound;
            let remedy = if is_missing { "; `assent init` writes a config" } else { "" };
            ConfigError(format!("cannot read {}: {error}{remedy}", path.display()))
        })?;
        Ok(Self::new(path, strip_bom(&text)))
    }

    /// Creates a document from `text`. `path` locates its errors and anchors its relative paths.
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.into(), text: text.into() }
    }

    /// The TOML text, which may hold secrets.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The directory that relative paths in the config are resolved against.
    pub(crate) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Deserializes the whole text as TOML. An error has its location, and no value.
    pub(crate) fn deserialize<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        // The parser's messages are constant, and a broken line has no key that is safe to name.
        let root = DeTable::parse(&self.text)
            .map_err(|error| self.format_error(error.span(), &[], error.message()))?;
        T::deserialize(toml::Deserializer::from(root))
            .map_err(|error| self.create_span_error(error.span(), error.message()))
    }

    /// Creates an error located at `keys`, or at the nearest table that would hold them. `problem`
    /// may quote values of the enclosing section, such as `participants.NAME`: they are redacted.
    pub fn create_error(&self, keys: &[&str], problem: impl Display) -> ConfigError {
        let tree = Tree::parse(&self.text);
        let problem = tree.redact(&format!("{problem:#}"), &keys[..keys.len().min(2)], keys);
        self.format_error(tree.walk_path(keys).last().map(Spanned::span), keys, &problem)
    }

    /// Creates an error for `problem`, located at the key whose value names the file at `path`.
    pub fn create_file_error(&self, path: &Path, problem: impl Display) -> ConfigError {
        let tree = Tree::parse(&self.text);
        let entries = tree.list_entries();
        let names_path = |entry: &&Entry| {
            entry.value.get_ref().as_str().is_some_and(|text| self.directory().join(text) == path)
        };
        self.create_error(
            &entries.iter().find(names_path).map(Entry::keys).unwrap_or_default(),
            problem,
        )
    }

    /// Creates an error for the key or value at `span`. `problem` may quote only that value.
    pub(crate) fn create_span_error(
        &self,
        span: Option<Range<usize>>,
        problem: &str,
    ) -> ConfigError {
        let tree = Tree::parse(&self.text);
        let entries = tree.list_entries();
        let is_at_span = |entry: &&Entry| {
            span == Some(entry.value.span()) || (span.is_some() && span == entry.key_span)
        };
        let keys = entries.iter().rfind(is_at_span).map(Entry::keys).unwrap_or_default();
        self.format_error(span, &keys, &tree.redact(problem, &keys, &keys))
    }

    /// Formats `FILE:LINE:COLUMN: KEYS: PROBLEM`, without the parts that are unknown.
    fn format_error(
        &self,
        span: Option<Range<usize>>,
        keys: &[&str],
        problem: &str,
    ) -> ConfigError {
        let mut location = self.path.display().to_string();
        if let Some(span) = span {
            // An error at the very end is reported on the last line that has any text.
            let offset = span.start.min(self.text.trim_end().len());
            let before = &self.text[..self.text.floor_char_boundary(offset)];
            let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
            location += &format!(":{}:{column}", before.matches('\n').count() + 1);
        }
        let parts = [location, keys.join("."), problem.into()];
        ConfigError(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(": "))
    }
}
