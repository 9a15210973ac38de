//! Text helpers: byte order marks and plurals.

const BOM: &str = "\u{feff}";

/// Returns `text` without leading byte order marks, which some editors add to a file.
pub fn strip_bom(text: &str) -> &str {
    text.trim_start_matches(BOM)
}

/// Returns `bytes` without a leading UTF-8 byte order mark.
pub fn strip_bom_bytes(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM.as_bytes()).unwrap_or(bytes)
}

/// Formats `count` with `noun`, adding a plural `s` unless `count` is 1: "1 node", "2 nodes".
pub fn format_count(count: i64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
