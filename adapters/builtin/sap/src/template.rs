//! OData text with placeholders, such as `A_Order('{output/Order}')`.
//!
//! Each value becomes one literal, so it cannot change the structure of the expression.

use assent_adapter::{Call, Error, Result};
use serde::Deserialize;

/// A parsed OData path or filter with placeholders.
#[derive(Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Template(Vec<Part>);

#[derive(PartialEq)]
enum Part {
    Literal(String),
    Placeholder { name: String, is_quoted: bool },
}

impl TryFrom<String> for Template {
    type Error = String;

    /// Splits `text` into literals and `{name}` placeholders. Fails on an unknown or unclosed one.
    fn try_from(text: String) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut is_quoted = false;
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').ok_or("has a `{` with no `}`")?;
            let is_known = ["reference", "context"].contains(&name)
                || name.starts_with("input/")
                || name.starts_with("output/");
            if !is_known {
                return Err(format!(
                    "has no placeholder {{{name}}}; use reference, context, input/POINTER or \
                     output/POINTER"
                ));
            }
            is_quoted ^= before.matches('\'').count() % 2 == 1;
            parts.push(Part::Literal(before.to_owned()));
            parts.push(Part::Placeholder { name: name.to_owned(), is_quoted });
            rest = after;
        }
        parts.push(Part::Literal(rest.to_owned()));
        Ok(Self(parts))
    }
}

impl Template {
    /// Whether the template contains `{reference}`.
    pub fn uses_reference(&self) -> bool {
        self.0
            .iter()
            .any(|part| matches!(part, Part::Placeholder { name, .. } if name == "reference"))
    }

    /// Substitutes `reference` and the values of `call`, each passed through `encode`. Refuses a
    /// missing value, and an unquoted one that is not a number, boolean or GUID.
    pub fn expand(
        &self,
        call: &Call,
        reference: &str,
        encode: fn(&str) -> String,
    ) -> Result<String> {
        let fill = |part: &Part| match part {
            Part::Literal(text) => Ok(text.clone()),
            Part::Placeholder { name, is_quoted } => {
                match get_placeholder_value(name, call, reference) {
                    Some(value) if *is_quoted => Ok(encode(&escape_quotes(&value))),
                    Some(value) if is_bare_literal(&value) => Ok(encode(&value)),
                    Some(_) => Err(Error::refused(format!(
                        "{{{name}}} is outside quotes, so it must be a number, boolean or GUID"
                    ))),
                    None => Err(Error::refused(format!("there is no value for {{{name}}}"))),
                }
            }
        };
        self.0.iter().map(fill).collect()
    }
}

/// Escapes `text` for use inside an OData string literal.
pub fn escape_quotes(text: &str) -> String {
    text.replace('\'', "''")
}

/// Returns the value of the placeholder `name`, or `None` if it is missing or not a scalar.
fn get_placeholder_value(name: &str, call: &Call, reference: &str) -> Option<String> {
    match name.split_at(name.find('/').unwrap_or(name.len())) {
        ("reference", _) => Some(reference.to_owned()),
        ("context", _) => call.context.clone(),
        ("input", pointer) => call.input.pointer(pointer)?.scalar_text(),
        (_, pointer) => call.output.as_ref()?.pointer(pointer)?.scalar_text(),
    }
}

/// Whether `text` is a GUID, a decimal or a boolean, which need no quotes.
fn is_bare_literal(text: &str) -> bool {
    let is_guid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_guid || crate::amount::parse_millionths(text).is_some() || ["true", "false"].contains(&text)
}
