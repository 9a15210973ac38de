//! Reads the top-level fields of a JSON reply in one pass, without building its tree.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::fields::{self, Content, Field, Role};

/// Describes the failure that `body` reports, if any. `body` is an object, or an array of objects
/// as batch APIs return. Fails if it is not valid JSON.
pub(super) fn find_failure(body: &str) -> serde_json::Result<Option<String>> {
    let check_object = |text| {
        let members: Members = serde_json::from_str(text)?;
        Ok(fields::find_failure(&members.to_fields(is_placeholder_error)))
    };
    if body.starts_with('{') {
        return check_object(body);
    }
    let items: Vec<&RawValue> = serde_json::from_str(body)?;
    let objects = items.into_iter().map(RawValue::get).filter(|item| item.starts_with('{'));
    objects.map(check_object).find_map(Result::transpose).transpose()
}

/// Whether `text` is an `error` object that is sent on success too, such as
/// `{"code": 0, "message": ""}`.
fn is_placeholder_error(text: &str) -> bool {
    serde_json::from_str::<Members>(text).is_ok_and(|members| {
        members.to_fields(|_| false).iter().all(|field| {
            matches!(field.content, Content::Empty)
                || field.as_scalar().is_some_and(fields::is_success_code)
        })
    })
}

/// A JSON string, borrowed unless it contains escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The names and unparsed values of an object's members, in order.
struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl Members<'_> {
    /// Classifies the members. An error object for which `is_empty_error` is true counts as empty.
    fn to_fields(&self, is_empty_error: fn(&str) -> bool) -> Vec<Field<'_>> {
        let members = self.0.iter().map(|(Text(name), value)| {
            let role = Role::from_name(name);
            let content = match read_content(value.get()) {
                Content::Nested if role == Role::Error && is_empty_error(value.get()) => {
                    Content::Empty
                }
                content => content,
            };
            Field { name, role, content }
        });
        members.collect()
    }
}

/// Classifies the JSON text `value` as empty, scalar or nested.
fn read_content(value: &str) -> Content<'_> {
    match value.as_bytes() {
        b"null" | b"\"\"" => Content::Empty,
        [b'{' | b'[', inner @ .., _] if inner.trim_ascii().is_empty() => Content::Empty,
        [b'{' | b'[', ..] => Content::Nested,
        [b'"', ..] if value.contains('\\') => {
            serde_json::from_str(value).map_or(Content::Nested, |Text(text)| Content::Scalar(text))
        }
        _ => Content::Scalar(value.trim_matches('"').into()),
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    /// Accepts only a JSON object, and keeps its duplicate keys.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    /// Collects every entry of `map` in order, including duplicate keys.
    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
