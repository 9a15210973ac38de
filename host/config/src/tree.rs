//! The parsed values of a config, each with its location in the text.

use std::{collections::HashSet, ops::Range};

use assent_protocol::{Mode, parse_enum};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::redact::{PrivateValue, redact_values};

/// A member of a table or an item of an array, at any depth.
pub(crate) struct Entry<'t, 'a> {
    path: Vec<String>,
    /// `None` for an item of an array.
    pub key_span: Option<Range<usize>>,
    pub value: &'t Spanned<DeValue<'a>>,
}

impl Entry<'_, '_> {
    /// The entry's path from the root. An array index appears as a number.
    pub fn keys(&self) -> Vec<&str> {
        self.path.iter().map(String::as_str).collect()
    }

    /// Lists the entry's key, and a step's name or mode. Logs and events show these anyway.
    fn list_public_names(&self) -> impl Iterator<Item = &str> {
        let step_value = match (&self.keys()[..], self.value.get_ref().as_str()) {
            (["flows", _, "steps", _, "name"], name) => name,
            (["flows", _, "steps", _, "mode"], mode) => {
                mode.filter(|mode| parse_enum::<Mode>(mode).is_ok())
            }
            _ => None,
        };
        let key = self.path.last().filter(|_| self.key_span.is_some());
        key.map(String::as_str).into_iter().chain(step_value)
    }

    /// Lists the ways in which a message may spell the value: as written, parsed or escaped.
    fn list_spellings(&self) -> Vec<String> {
        let unquote = |text: String| text[1..text.len() - 1].to_owned();
        match self.value.get_ref() {
            DeValue::String(text) => {
                let as_json = serde_json::Value::from(&**text).to_string();
                vec![text.to_string(), unquote(format!("{text:?}")), unquote(as_json)]
            }
            DeValue::Integer(number) => {
                let decimal = i128::from_str_radix(number.as_str(), number.radix());
                vec![
                    number.to_string(),
                    decimal.map(|parsed| parsed.to_string()).unwrap_or_default(),
                ]
            }
            DeValue::Float(number) => {
                let parsed: f64 = number.as_str().parse().unwrap_or_default();
                vec![number.to_string(), format!("{parsed}"), format!("{parsed:?}")]
            }
            DeValue::Datetime(time) => vec![time.to_string()],
            DeValue::Boolean(_) | DeValue::Array(_) | DeValue::Table(_) => Vec::new(),
        }
    }
}

/// A document's values, each with its span in the text.
pub(crate) struct Tree<'a> {
    root: DeValue<'a>,
}

impl<'a> Tree<'a> {
    /// Parses `text` into values with spans. Invalid TOML gives an empty tree.
    pub fn parse(text: &'a str) -> Self {
        let root = DeTable::parse(text).map(Spanned::into_inner).unwrap_or_default();
        Self { root: DeValue::Table(root) }
    }

    /// Lists every entry, each before its children.
    pub fn list_entries(&self) -> Vec<Entry<'_, 'a>> {
        fn list_children<'t, 'a>(path: &[String], parent: &'t DeValue<'a>) -> Vec<Entry<'t, 'a>> {
            let entry =
                |key, key_span, value| Entry { path: [path, &[key]].concat(), key_span, value };
            match parent {
                DeValue::Table(table) => (table.iter())
                    .map(|(key, value)| entry(key.get_ref().to_string(), Some(key.span()), value))
                    .collect(),
                DeValue::Array(items) => (items.iter().enumerate())
                    .map(|(index, value)| entry(index.to_string(), None, value))
                    .collect(),
                _ => Vec::new(),
            }
        }
        let mut entries = list_children(&[], &self.root);
        let mut index = 0;
        while let Some(entry) = entries.get(index) {
            let children = list_children(&entry.path, entry.value.get_ref());
            entries.extend(children);
            index += 1;
        }
        entries
    }

    /// Removes the values under `section` from `problem`, which is about the key `subject`.
    pub fn redact(&self, problem: &str, section: &[&str], subject: &[&str]) -> String {
        let entries = self.list_entries();
        let public_names: HashSet<_> = entries.iter().flat_map(Entry::list_public_names).collect();
        let values = entries.iter().filter_map(|entry| {
            let keys = entry.keys();
            let relative_keys = keys.strip_prefix(section)?;
            let depth = keys.strip_prefix(subject).map(<[_]>::len);
            let is_subject = depth == Some(0) || (depth == Some(1) && entry.key_span.is_none());
            let label = if is_subject { "value".into() } else { relative_keys.join(".") };
            Some(PrivateValue { label, spellings: entry.list_spellings(), is_subject })
        });
        let mut values: Vec<_> = values.collect();
        // Of two equal values, the first supplies the label.
        values.sort_by_key(|value| !value.is_subject);
        redact_values(problem, &values, &public_names)
    }

    /// Yields the value at each prefix of `keys`, as far as they exist. A number indexes an array.
    pub fn walk_path(&self, keys: &[&str]) -> impl Iterator<Item = &Spanned<DeValue<'a>>> {
        keys.iter().scan(&self.root, |parent, key| {
            let value = parent.get(*key).or_else(|| parent.get(key.parse::<usize>().ok()?))?;
            *parent = value.get_ref();
            Some(value)
        })
    }

    /// Returns the value at the non-empty path `keys`, or `None` if it does not exist.
    pub fn get_value(&self, keys: &[&str]) -> Option<&Spanned<DeValue<'a>>> {
        self.walk_path(keys).nth(keys.len() - 1)
    }
}
