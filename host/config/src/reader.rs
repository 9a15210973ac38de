//! Reads single values of a config, for the tables that serde cannot derive. Each error has the
//! value's location.

use std::collections::BTreeMap;

use assent_protocol::Json;
use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeValue, ValueDeserializer},
};

use crate::{ConfigError, Document, tree::Tree};

/// Deserializes the values of a document, each addressed by the keys of its path.
pub(crate) struct ValueReader<'a> {
    pub document: &'a Document,
    tree: Tree<'a>,
}

impl<'a> ValueReader<'a> {
    /// Parses `document`. Invalid TOML gives a reader with no values.
    pub fn new(document: &'a Document) -> Self {
        Self { document, tree: Tree::parse(document.text()) }
    }

    /// Lists the keys of the table, or the indexes of the array, at `keys`. Empty for other values.
    pub fn list_keys(&self, keys: &[&str]) -> Vec<String> {
        match self.tree.get_value(keys).map(Spanned::get_ref) {
            Some(DeValue::Table(table)) => {
                table.keys().map(|key| key.get_ref().to_string()).collect()
            }
            Some(DeValue::Array(items)) => {
                (0..items.len()).map(|index| index.to_string()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Deserializes the value at `keys`. Fails if it is missing or invalid.
    pub fn deserialize<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<T, ConfigError> {
        self.deserialize_without(keys, None)
    }

    /// Deserializes the value at `keys` without its member `key`, which the caller reads itself.
    pub fn deserialize_without<'k, T: DeserializeOwned>(
        &self,
        keys: &[&str],
        key: impl Into<Option<&'k str>>,
    ) -> Result<T, ConfigError> {
        let mut value = self
            .tree
            .get_value(keys)
            .ok_or_else(|| self.document.create_error(keys, "this key is missing"))?
            .clone();
        let value_span = value.span();
        let key = key.into();
        let mut siblings = Vec::new();
        if let (DeValue::Table(table), Some(key)) = (value.get_mut(), key) {
            table.remove(key);
            siblings.extend(table.keys().map(Spanned::span));
        }
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| {
            let span = error.span().unwrap_or(value_span);
            let mut problem = error.message().to_owned();
            // serde lists only the keys that it reads itself.
            if let Some(key) = key.filter(|_| siblings.contains(&span))
                && !problem.contains(&format!("`{key}`"))
            {
                problem =
                    problem.replace("expected one of ", &format!("expected one of `{key}`, "));
            }
            self.document.create_span_error(Some(span), &problem)
        })
    }

    /// Returns the value at `keys` as JSON, keeping each number's digits. `None` if it is missing.
    pub fn read_json(&self, keys: &[&str]) -> Result<Option<Json>, ConfigError> {
        self.tree.get_value(keys).map(|value| self.convert_to_json(value)).transpose()
    }

    /// Converts `value` to JSON, keeping each number's digits. Fails for `inf` and `nan`.
    fn convert_to_json(&self, value: &Spanned<DeValue>) -> Result<Json, ConfigError> {
        use serde_json::to_string;
        let text = match value.get_ref() {
            DeValue::String(text) => to_string(text),
            DeValue::Boolean(flag) => to_string(flag),
            DeValue::Datetime(time) => to_string(&time.to_string()),
            DeValue::Integer(number) => Ok(i128::from_str_radix(number.as_str(), number.radix())
                .map_or(number.to_string(), |number| number.to_string())),
            DeValue::Float(number) => Ok(number.as_str().trim_start_matches('+').into()),
            DeValue::Array(items) => {
                let items = items.iter().map(|item| self.convert_to_json(item));
                to_string(&items.collect::<Result<Vec<_>, _>>()?)
            }
            DeValue::Table(table) => {
                let members = table
                    .iter()
                    .map(|(key, member)| Ok((key.get_ref(), self.convert_to_json(member)?)));
                to_string(&members.collect::<Result<BTreeMap<_, _>, _>>()?)
            }
        };
        (text.and_then(Json::parse)).map_err(|_| {
            self.document
                .create_span_error(Some(value.span()), "JSON has no such value; use a string")
        })
    }
}
