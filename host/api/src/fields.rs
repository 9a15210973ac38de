//! Parses the text fields of a request. An empty string and JSON `null` both mean absent.

use assent_protocol::{Json, Trace, ValidationError, parse_enum};
use assent_store::Cursor;
use http::HeaderMap;
use serde::de::DeserializeOwned;

/// Parses `text` as JSON. Returns `None` if it is empty or `null`. An error names `field`.
pub(crate) fn parse_json_field(field: &str, text: String) -> Result<Option<Json>, ValidationError> {
    let create_error =
        |error| ValidationError::new(field, format!("the value is not JSON: {error}"));
    let value = filter_non_empty(text).map(Json::parse).transpose().map_err(create_error)?;
    Ok(value.filter(|value| value.as_str() != "null"))
}

/// Adds `null` to the type of a scalar field in the OpenAPI document.
pub(crate) fn allow_null(schema: &mut schemars::Schema) {
    if let Some(json_type) = schema.get_mut("type").filter(|json_type| json_type.is_string()) {
        *json_type = serde_json::json!([json_type.take(), "null"]);
    }
}

/// Returns `None` if `text` is empty.
pub(crate) fn filter_non_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

/// Parses `text` as a pagination cursor. Returns `None` if it is empty.
pub(crate) fn parse_cursor(text: &str) -> Result<Option<Cursor>, ValidationError> {
    let create_error =
        |()| ValidationError::new("cursor", "pass the previous page's `next_cursor`");
    (!text.is_empty()).then(|| text.parse().map_err(create_error)).transpose()
}

/// Parses `name` as a variant of `T`. Returns `None` if it is empty. An error names `field`.
pub(crate) fn parse_enum_field<T: DeserializeOwned>(
    field: &str,
    name: &str,
) -> Result<Option<T>, ValidationError> {
    let parsed = (!name.is_empty()).then(|| parse_enum(name));
    parsed.transpose().map_err(|error| ValidationError::new(field, error.to_string()))
}

/// Parses the W3C `traceparent` in `headers`. Returns `None` if it is absent or malformed.
pub(crate) fn parse_traceparent(headers: &HeaderMap) -> Option<Trace> {
    Trace::from_traceparent(headers.get("traceparent")?.to_str().ok()?)
}
