//! JSON that stays text until it is needed, so that numbers keep their digits.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, Result};

/// One valid JSON value, exactly as it was written.
///
/// In your own types, hold an amount as a [`Number`](crate::Number) or a `Json`:
/// both keep `10.50` as `10.50`, and `f64` does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Json(String);

impl Json {
    /// Wraps `text`. Fails unless it is exactly one JSON value.
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = text.into();
        serde_json::from_str::<IgnoredAny>(&text)?;
        Ok(Self(text))
    }

    /// Serializes `value` as JSON.
    pub fn of(value: &impl Serialize) -> Result<Self> {
        Ok(Self(serde_json::to_string(value)?))
    }

    /// Creates a JSON string whose content is `text`.
    pub fn string(text: &str) -> Self {
        Self(serde_json::to_string(text).expect("every string serializes"))
    }

    /// Wraps `text` without validation. For JSON that the host has already validated.
    pub(crate) fn new_unchecked(text: String) -> Self {
        Self(text)
    }

    /// Deserializes the value as a `T`. The error names the invalid field.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        parse(self.0.as_bytes())
    }

    /// Returns the value at `pointer` (RFC 6901), such as `/lines/0/id`, or `None` if missing.
    pub fn pointer(&self, pointer: &str) -> Option<Self> {
        let mut text = self.0.trim();
        let mut tokens = pointer.split('/');
        if tokens.next() != Some("") {
            return None;
        }
        for token in tokens {
            text = find_child(text, &token.replace("~1", "/").replace("~0", "~"))?.get();
        }
        Some(Self(text.to_owned()))
    }

    /// Returns a string's content, or a number or boolean as it was written. Returns `None` for
    /// `null`, an array or an object.
    pub fn scalar_text(&self) -> Option<String> {
        let text = self.0.trim();
        match text.as_bytes().first()? {
            b'"' => serde_json::from_str(text).ok(),
            b'{' | b'[' | b'n' => None,
            _ => Some(text.to_owned()),
        }
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The JSON text.
    pub fn into_string(self) -> String {
        self.0
    }
}

/// Returns the member or array element `key` of the JSON text `parent`, if it exists.
fn find_child<'a>(parent: &'a str, key: &str) -> Option<&'a RawValue> {
    if parent.starts_with('[') {
        let index = key.parse::<usize>().ok().filter(|index| index.to_string() == key)?;
        serde_json::from_str::<Vec<&RawValue>>(parent).ok()?.get(index).copied()
    } else {
        serde_json::from_str::<BTreeMap<String, &RawValue>>(parent).ok()?.get(key).copied()
    }
}

/// Deserializes `bytes` as a `T`. The error names the invalid field's path, not its position.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        // Settings are written in TOML, where a position in the JSON would mislead.
        let position =
            format!(" at line {} column {}", error.inner().line(), error.inner().column());
        let message = error.to_string();
        Error::retry(message.strip_suffix(&position).unwrap_or(&message))
    })?;
    deserializer.end()?;
    Ok(value)
}

impl From<()> for Json {
    fn from((): ()) -> Self {
        Self("null".to_owned())
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self(value.to_string())
    }
}

impl From<&Json> for Json {
    fn from(json: &Json) -> Self {
        json.clone()
    }
}

impl fmt::Display for Json {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Serialize for Json {
    /// Writes the JSON text verbatim as a value, not as a string.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    /// Keeps the text of any JSON value verbatim, so numbers lose no precision.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Box::<RawValue>::deserialize(deserializer)?.get().to_owned()))
    }
}
