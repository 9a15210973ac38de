//! Paths with placeholders, such as `/orders/{output/id}?by={context}`.
//!
//! Each value is percent-encoded, so it cannot change the structure of the URL.

use assent_adapter::{Call, Error, Json, Phase, Result, encode};
use serde::Deserialize;

/// A parsed path with placeholders.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Template(Vec<Part>);

enum Part {
    Literal(String),
    Placeholder { name: String, source: Source },
}

/// Where a placeholder's value comes from.
enum Source {
    Call(fn(&Call) -> Option<&str>),
    Input { pointer: String },
    Output { pointer: String },
}

impl TryFrom<String> for Template {
    type Error = String;

    /// Splits `text` into literals and `{name}` placeholders.
    /// It must be empty, or start with `/` or `?`.
    fn try_from(text: String) -> Result<Self, String> {
        if !(text.is_empty() || text.starts_with(['/', '?'])) {
            return Err("must start with `/` or `?`, since it follows `url`".to_owned());
        }
        let mut parts = Vec::new();
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').ok_or("has a `{` with no `}`")?;
            parts.push(parse_literal(before)?);
            parts.push(Part::Placeholder { name: name.to_owned(), source: Source::parse(name)? });
            rest = after;
        }
        parts.push(parse_literal(rest)?);
        Ok(Self(parts))
    }
}

/// Validates `text` between placeholders. Fails on a character that must be percent-encoded.
fn parse_literal(text: &str) -> Result<Part, String> {
    if let Some(invalid) = text.chars().find(|c| !c.is_ascii_graphic() || "}#\\".contains(*c)) {
        return Err(format!("holds `{invalid}`; percent-encode it"));
    }
    // The next value would complete an unfinished escape, and could so produce any byte.
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err("holds a `%` that starts no escape; write `%25`".to_owned());
    }
    Ok(Part::Literal(text.to_owned()))
}

impl Template {
    /// Whether any placeholder refers to the step's output.
    pub fn uses_output(&self) -> bool {
        let is_output =
            |part: &Part| matches!(part, Part::Placeholder { source: Source::Output { .. }, .. });
        self.0.iter().any(is_output)
    }

    /// Returns the template's text with `{operation}` and `{phase}` filled in, for
    /// comparing the paths of two phases.
    pub fn expand_constants(&self, operation: &str, phase: Phase) -> String {
        let expand_part = |part: &Part| match part {
            Part::Literal(text) => text.clone(),
            Part::Placeholder { name, .. } if name == "operation" => operation.to_owned(),
            Part::Placeholder { name, .. } if name == "phase" => phase.name().to_owned(),
            Part::Placeholder { name, .. } => format!("{{{name}}}"),
        };
        self.0.iter().map(expand_part).collect()
    }

    /// Returns the encoded path and query, with the values of `call` substituted.
    /// Refuses a missing value, since no retry can supply it.
    pub fn expand(&self, call: &Call) -> Result<String> {
        let mut filled = String::new();
        for part in &self.0 {
            match part {
                Part::Literal(text) => filled.push_str(text),
                Part::Placeholder { name, source } => {
                    let encoded = match source.get_value(call) {
                        None => Err(Error::refused(
                            "the placeholder has no string, number or boolean value",
                        )),
                        Some(value) if filled.contains('?') => Ok(encode::component(&value)),
                        Some(value) => encode::segment(&value),
                    };
                    filled +=
                        &encoded.map_err(|error| error.context(format_args!("{{{name}}}")))?;
                }
            }
        }
        Ok(filled)
    }
}

impl Source {
    /// Parses the placeholder `name`. Fails if it is unknown.
    fn parse(name: &str) -> Result<Self, String> {
        let (head, pointer) = name.split_at(name.find('/').unwrap_or(name.len()));
        Ok(match (head, pointer) {
            ("input", _) => Self::Input { pointer: pointer.to_owned() },
            ("output", _) => Self::Output { pointer: pointer.to_owned() },
            ("transaction", "") => Self::Call(|call| Some(&call.transaction)),
            ("step", "") => Self::Call(|call| Some(&call.step)),
            ("operation", "") => Self::Call(|call| Some(&call.operation)),
            ("phase", "") => Self::Call(|call| Some(call.phase.name())),
            ("idempotency_key", "") => Self::Call(|call| Some(&call.idempotency_key)),
            ("resource_id", "") => Self::Call(|call| call.resource_id.as_deref()),
            ("context", "") => Self::Call(|call| call.context.as_deref()),
            _ => {
                return Err(format!(
                    "has no placeholder {{{name}}}; use transaction, step, operation, phase, \
                     idempotency_key, resource_id, context, input/POINTER or output/POINTER"
                ));
            }
        })
    }

    /// Returns the value in `call` as text, or `None` if it is missing or not a scalar.
    fn get_value(&self, call: &Call) -> Option<String> {
        let get_scalar = |json: &Json, pointer| json.pointer(pointer)?.scalar_text();
        match self {
            Self::Call(get_field) => get_field(call).map(str::to_owned),
            Self::Input { pointer } => get_scalar(&call.input, pointer),
            Self::Output { pointer } => get_scalar(call.output.as_ref()?, pointer),
        }
    }
}
