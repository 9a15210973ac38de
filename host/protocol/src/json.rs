//! JSON values that are kept as text, so that a caller's numbers are never rounded or reformatted.

mod container;
mod output;
mod tree;

use std::{fmt, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use self::{container::Container, output::Output};

pub use self::tree::Tree;

/// One well-formed JSON value. Clones share the text.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline, description = "Any JSON value. Its numbers keep their digits.")]
pub struct Json(#[schemars(with = "serde_json::Value")] Arc<RawValue>);

impl Json {
    /// Wraps `text`. Fails unless it is exactly one well-formed JSON value.
    pub fn parse(text: String) -> serde_json::Result<Self> {
        RawValue::from_string(text).map(|raw| Self(raw.into()))
    }

    /// The value's JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    /// A lazily indexed view, for reading and setting values by JSON Pointer.
    pub(crate) fn to_tree(&self) -> Tree<'_> {
        Tree::from(&*self.0)
    }

    /// Returns a form that is equal for values that differ only in spacing, key order or escapes.
    /// Numbers keep their digits, so `10.5` and `10.50` differ.
    pub(crate) fn canonicalize(&self) -> Self {
        let mut output = Output::new(self.as_str().len(), usize::MAX);
        write_canonical(self.as_str(), crate::limits::MAX_POINTER_DEPTH, &mut output);
        Self::from_well_formed(output.into_text().expect("no length exceeds `usize::MAX`"))
    }

    /// Serializes `tree`. The error is the length of the result, if that exceeds `max_length`.
    pub(crate) fn from_tree(tree: &Tree, max_length: usize) -> Result<Self, usize> {
        tree.to_text(max_length).map(Self::from_well_formed)
    }

    /// Wraps `text`, which this module assembled from well-formed values.
    fn from_well_formed(text: String) -> Self {
        Self::parse(text).expect("text that is built from well-formed values is JSON")
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::parse("{}".into()).expect("an empty object is JSON")
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

/// Shows only the size, so that a stray `{:?}` cannot log a payload.
impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json({} bytes)", self.as_str().len())
    }
}

impl<C> minicbor::Encode<C> for Json {
    /// Writes the JSON text as a CBOR string.
    fn encode<W: minicbor::encode::Write>(
        &self,
        encoder: &mut minicbor::Encoder<W>,
        _: &mut C,
    ) -> Result<(), minicbor::encode::Error<W::Error>> {
        encoder.str(self.as_str())?.ok()
    }
}

impl<C> minicbor::Decode<'_, C> for Json {
    /// Reads a CBOR string, and fails unless it is valid JSON.
    fn decode(
        decoder: &mut minicbor::Decoder<'_>,
        _: &mut C,
    ) -> Result<Self, minicbor::decode::Error> {
        Self::parse(decoder.str()?.into()).map_err(minicbor::decode::Error::custom)
    }
}

/// Splits the JSON Pointer `text` (RFC 6901) into unescaped tokens. The error states the syntax.
pub(crate) fn parse_pointer(text: &str) -> Result<Vec<String>, String> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let tokens = text.strip_prefix('/').ok_or("a JSON Pointer is empty or starts with `/`")?;
    if tokens.split('~').skip(1).any(|after| !after.starts_with(['0', '1'])) {
        return Err("in a JSON Pointer write `~` as `~0` and `/` as `~1`".into());
    }
    Ok(tokens.split('/').map(|token| token.replace("~1", "/").replace("~0", "~")).collect())
}

/// Appends the canonical form of the JSON `text` to `output`. Values nested deeper than `depth`
/// are copied unchanged, which bounds the stack and the cost.
fn write_canonical(text: &str, depth: usize, output: &mut Output) {
    let Some(remaining_depth) = depth.checked_sub(1) else {
        return output.push_text(text);
    };
    let Some(container) = Container::parse(text) else {
        let has_escapes = text.starts_with('"') && text.contains('\\');
        return match has_escapes.then(|| serde_json::from_str::<String>(text)) {
            Some(Ok(unescaped)) => output.push_quoted(&unescaped),
            _ => output.push_text(text),
        };
    };
    let write_value = |output: &mut Output, index| {
        write_canonical(container.get_value(index), remaining_depth, output);
    };
    match &container.keys {
        Some(keys) => {
            let members =
                keys.list_distinct_members().map(|index| (Some(keys.get_key(index)), index));
            output.push_container(true, members, write_value);
        }
        None => {
            let items = (0..container.count_values()).map(|index| (None, index));
            output.push_container(false, items, write_value);
        }
    }
}
