//! Percent-encoding, which keeps untrusted text from being parsed as URL or header syntax.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Error, Result};

/// Every ASCII character but the unreserved ones of RFC 3986.
const COMPONENT_ESCAPES: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const HEADER_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// Percent-encodes `text` as a query or form name or value. For a path, use [`segment`].
pub fn component(text: &str) -> String {
    percent_encode(text, COMPONENT_ESCAPES)
}

/// Percent-encodes `text` as one segment of a path.
///
/// Refuses the empty string, `.` and `..`. However they are encoded, those address the
/// collection or its parent instead of one of its members.
pub fn segment(text: &str) -> Result<String> {
    match text {
        "" | "." | ".." => {
            Err(Error::refused(format!("\"{text}\" is not a valid segment of a URL's path")))
        }
        _ => Ok(component(text)),
    }
}

/// Percent-encodes the `%`, spaces, control characters and non-ASCII characters in `text`.
pub fn header_value(text: &str) -> String {
    percent_encode(text, HEADER_ESCAPES)
}

/// Encodes `pairs` as a query string or an `application/x-www-form-urlencoded` body.
pub fn form<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let encode_pair = |(name, value)| [component(name), component(value)].join("=");
    pairs.into_iter().map(encode_pair).collect::<Vec<_>>().join("&")
}

/// Percent-encodes the characters of `text` that are in `escapes` or are not ASCII.
fn percent_encode(text: &str, escapes: &'static AsciiSet) -> String {
    let mut encoded = String::with_capacity(text.len());
    encoded.extend(utf8_percent_encode(text, escapes));
    encoded
}
