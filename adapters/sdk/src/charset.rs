//! Decodes a reply's body in the character encoding that the reply declares.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

/// Decodes `body` by its byte order mark, else by the `charset` of `content_type`,
/// else by its XML declaration, else as UTF-8. Also returns whether invalid
/// bytes were replaced with U+FFFD.
pub(crate) fn decode_body<'a>(content_type: &str, body: &'a [u8]) -> (Cow<'a, str>, bool) {
    let encoding = match find_charset(content_type).or_else(|| find_xml_encoding(body)) {
        // Servlet containers label text ISO-8859-1 by default, whatever its bytes are,
        // and real ISO-8859-1 text outside ASCII is almost never valid UTF-8.
        Some(encoding) if encoding == WINDOWS_1252 && str::from_utf8(body).is_ok() => UTF_8,
        encoding => encoding.unwrap_or(UTF_8),
    };
    let (text, _, has_replacements) = encoding.decode(body);
    (text, has_replacements)
}

/// Returns the encoding that the `charset` parameter of `content_type` names, if it is known.
fn find_charset(content_type: &str) -> Option<&'static Encoding> {
    let mut parameters = content_type.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, label) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("charset"))?;
    Encoding::for_label_no_replacement(label.trim().trim_matches('"').as_bytes())
}

/// Returns the encoding that the XML declaration of `body` names, if it is known.
fn find_xml_encoding(body: &[u8]) -> Option<&'static Encoding> {
    let declaration = body.strip_prefix(b"<?xml")?.split(|byte| *byte == b'>').next()?;
    let (_, after_name) = str::from_utf8(declaration).ok()?.split_once("encoding")?;
    let label = after_name.split(['"', '\'']).nth(1)?;
    // The declaration was readable as ASCII, so a label of UTF-16 is wrong.
    Encoding::for_label_no_replacement(label.as_bytes()).map(Encoding::output_encoding)
}
