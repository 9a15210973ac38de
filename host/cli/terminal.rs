//! Terminal output. Control characters are escaped, so untrusted text cannot inject commands.

use std::io::Write;

/// Escapes the control and bidirectional formatting characters in `text`, except line feeds.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' => escaped.push(character),
            '\0'..' ' | '\u{7f}'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                // Use JSON's escape syntax, so that `--json` output keeps its meaning.
                escaped.push_str(&format!("\\u{:04x}", character as u32));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// Collapses the whitespace in `text` and truncates it to `width` characters. The result is one
/// line, so untrusted text cannot imitate further lines of output.
pub fn truncate_line(text: &str, width: usize) -> String {
    let words = text.split_whitespace().flat_map(|word| word.chars().chain([' ']));
    let line: Vec<char> = words.take(width + 2).collect();
    match line.len() > width + 1 {
        true => line[..width - 1].iter().chain(&['…']).collect(),
        false => line.iter().collect::<String>().trim_end().into(),
    }
}

/// Writes `text`, escaped, and a newline to standard output. Returns `false` if the reader, such as
/// `head`, has closed it. It does not panic then, since that must not stop a server.
pub fn write_line(text: &str) -> bool {
    writeln!(std::io::stdout(), "{}", escape_control_characters(text)).is_ok()
}

/// Prints `rows` with escaped cells and aligned columns.
pub fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let mut aligned = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        let _ =
            writeln!(aligned, "{}", row.map(|cell| escape_control_characters(&cell)).join("\t"));
    }
    let aligned = aligned.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned).lines().for_each(|line| _ = write_line(line.trim_end()));
}

/// Joins `items` with commas, or returns `none` if there are no items.
pub fn format_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
