//! A lossless `String` for SQLite text that is not UTF-8.
//!
//! Each invalid byte is read as a private-use character, and is bound as that byte again. So a row
//! with damaged text does not fail its query, and its key still addresses it.

use std::fmt::Write;

/// The invalid byte `b`, which is at least 0x80, is the character `ESCAPE_BASE + b`.
const ESCAPE_BASE: u32 = 0x10_FF00;

/// Decodes `bytes` as UTF-8, with a private-use character for each invalid byte.
pub(super) fn escape_text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text.extend(
            chunk.invalid().iter().flat_map(|byte| char::from_u32(ESCAPE_BASE + u32::from(*byte))),
        );
    }
    text
}

/// The invalid byte that `character` encodes. `None` if it is not an escape.
fn get_escaped_byte(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(ESCAPE_BASE)?).ok();
    byte.filter(|byte| !byte.is_ascii())
}

/// The invalid UTF-8 that is read as `text`, if there is any.
pub fn unescape_text(text: &str) -> Option<Vec<u8>> {
    if text.is_ascii() || !text.chars().any(|character| get_escaped_byte(character).is_some()) {
        return None;
    }
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match get_escaped_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    // Otherwise a caller could spell another's name with escapes.
    (escape_text(&bytes) == text).then_some(bytes)
}

/// `text` with `?` for each invalid byte and NUL, which PostgreSQL or MySQL would reject.
pub fn replace_invalid_bytes(text: &str) -> String {
    text.replace(|character| character == '\0' || get_escaped_byte(character).is_some(), "?")
}

/// `key` with `\xNN` for each byte that is not printable ASCII.
pub fn format_key(key: &str) -> String {
    let mut text = String::new();
    for byte in unescape_text(key).unwrap_or_else(|| key.into()) {
        match byte {
            b' '..=b'~' => text.push(byte.into()),
            _ => _ = write!(text, "\\x{byte:02x}"),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_invalid_utf8_is_escaped_and_restored() {
        let damaged = b"b\xe1nk \xc3\xa9";
        let text = escape_text(damaged);
        assert_eq!(unescape_text(&text).unwrap(), damaged);
        assert_eq!(format_key(&text), r"b\xe1nk \xc3\xa9");
        assert_eq!(replace_invalid_bytes(&text), "b?nk é");
        for valid in ["bank", "é", "\u{10ffc3}\u{10ffa9}"] {
            assert_eq!(unescape_text(valid), None);
        }
    }
}
