//! Rewrites the placeholders of a statement in a dialect's own syntax.

use std::fmt::Write;

/// Concatenates `fragments`, the text around a statement's placeholders, into a string with the
/// initial `capacity`. `write_placeholder` appends the placeholder with the given zero-based index.
pub(crate) fn join_fragments<'a>(
    fragments: impl IntoIterator<Item = &'a str>,
    capacity: usize,
    mut write_placeholder: impl FnMut(&mut String, usize),
) -> String {
    let mut text = String::with_capacity(capacity);
    for (index, fragment) in fragments.into_iter().enumerate() {
        if index > 0 {
            write_placeholder(&mut text, index - 1);
        }
        text += fragment;
    }
    text
}

/// Replaces each `?` in `sql` with PostgreSQL's `$1`, `$2` and so on.
pub(super) fn number_placeholders(sql: &str) -> String {
    join_fragments(sql.split('?'), 2 * sql.len(), |text, index| _ = write!(text, "${}", index + 1))
}
