//! Recognizes a reply whose body contradicts its 2xx status.
//!
//! `json` and `markup` reduce a body to its top-level fields, and `fields` holds
//! the conventions by which APIs report a failure in them. A match is evidence,
//! never proof, so it may only turn `applied` into `unknown`.

mod fields;
mod json;
mod markup;

/// Describes the failure that `body` reports, if any. The format is taken from the
/// body, because many servers label JSON as `text/html`.
pub(crate) fn find_failure(content_type: &str, body: &str) -> Option<String> {
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let is_type = |expected: &str| media_type.eq_ignore_ascii_case(expected);
    if is_type("application/problem+json") || is_type("application/problem+xml") {
        return Some(format!("the reply is a problem report ({media_type})"));
    }
    let body = body.trim_ascii();
    match body.as_bytes().first()? {
        b'{' | b'[' => json::find_failure(body).unwrap_or_else(|_| {
            is_type("application/json").then(|| "the reply is truncated or invalid JSON".to_owned())
        }),
        b'<' => markup::find_failure(body, is_type("text/html")),
        _ => fields::is_failure_word(body.trim_matches('"'))
            .then(|| "the reply's whole body reports a failure".to_owned()),
    }
}
