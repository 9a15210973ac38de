//! Binds lists of values to statements, in a few fixed lengths.

use assent_sql::Value;

/// The maximum number of rows in one statement.
pub(crate) const PAGE_SIZE: usize = 256;

/// Pads `items` to a power of four with its last item, so that few statements need preparing.
pub(super) fn pad_list<T: Clone>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    let length = [1, 4, 16, 64].into_iter().find(|length| *length >= items.len());
    if let Some(last) = items.last().cloned() {
        items.resize(length.unwrap_or(PAGE_SIZE), last);
    }
    items
}

/// Returns the placeholders `?,?,…` and the padded `values`, which has 1 to [`PAGE_SIZE`] items.
pub(super) fn bind_list<T: Into<Value>>(
    values: impl IntoIterator<Item = T>,
) -> (String, Vec<Value>) {
    let values = pad_list(values.into_iter().map(Into::into));
    (vec!["?"; values.len()].join(","), values)
}
