//! Validates ids and names. Their alphabets are safe in URL paths, headers and terminals.

use std::{collections::BTreeMap, fmt, sync::Arc};

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, value};

use crate::{ValidationError, limits};

/// A transaction's id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct TransactionId(Arc<str>);

impl TransactionId {
    /// Validates `id`. An error names `field`.
    pub fn parse(id: &str, field: &str) -> Result<Self, ValidationError> {
        check_identifier(id, limits::MAX_ID_LENGTH, "._:-")
            .map_err(|problem| ValidationError::new(field, problem))?;
        Ok(Self(id.into()))
    }

    /// Wraps an `id` from the store without validating it. A corrupt id then fails to decrypt its
    /// own record, and does not block other records.
    pub fn from_stored(id: String) -> Self {
        Self(id.into())
    }

    /// Deserializes an id without validating it, like [`Self::from_stored`].
    pub fn deserialize_stored<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        serde::Deserialize::deserialize(deserializer).map(Self::from_stored)
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for TransactionId {
    type Error = ValidationError;

    /// Validates `id` with [`Self::parse`], reporting errors for the field `id`.
    fn try_from(id: String) -> Result<Self, ValidationError> {
        Self::parse(&id, "id")
    }
}

impl From<uuid::Uuid> for TransactionId {
    fn from(id: uuid::Uuid) -> Self {
        Self((&*id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer())).into())
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Checks the `name` of a step, participant or operation. The error states the allowed syntax.
pub fn check_name(name: &str) -> Result<(), String> {
    check_identifier(name, limits::MAX_NAME_LENGTH, "._-")
}

/// Checks that `text` has 1 to `max_length` ASCII letters, digits or characters of `punctuation`,
/// and starts with a letter or digit.
fn check_identifier(text: &str, max_length: usize, punctuation: &str) -> Result<(), String> {
    // A leading letter or digit rules out `..`, which would traverse a URL's path.
    let well_formed = text.len() <= max_length
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    well_formed.then_some(()).ok_or_else(|| {
        format!(
            "use 1 to {max_length} ASCII letters, digits or characters of `{punctuation}`, \
             starting with a letter or digit"
        )
    })
}

/// Returns a hint for an error about `unknown_name`: the one of `known_names` that it probably
/// misspells, or else the ten most similar.
pub fn suggest_name<'a>(
    unknown_name: &str,
    known_names: impl IntoIterator<Item = &'a str>,
) -> String {
    // Computing an edit distance takes memory proportional to the product of both lengths.
    let unknown_name = &unknown_name[..unknown_name.floor_char_boundary(limits::MAX_ID_LENGTH)];
    let mut known_names: Vec<&str> = known_names.into_iter().collect();
    known_names.sort_by_cached_key(|name| (strsim::damerau_levenshtein(unknown_name, name), *name));
    match known_names.first() {
        None => "there are none".into(),
        Some(name) if strsim::damerau_levenshtein(unknown_name, name) <= 2 => {
            format!("did you mean {name:?}?")
        }
        Some(_) => format!("choose from {:?}", &known_names[..known_names.len().min(10)]),
    }
}

/// Formats the error message for a `name` that is not a key of `known_names`, with a suggestion.
pub fn format_unknown_name<T>(name: &str, known_names: &BTreeMap<String, T>) -> String {
    format!(
        "none is named {name:?}; {}",
        suggest_name(name, known_names.keys().map(String::as_str))
    )
}

/// Parses the enum variant whose serde name is `name`.
pub fn parse_enum<T: DeserializeOwned>(name: &str) -> Result<T, value::Error> {
    T::deserialize(value::StrDeserializer::new(name))
}
