//! Summary statistics over rounds.

/// Returns the median of `values`, the upper one for an even count. Panics if empty or on NaN.
pub fn median<T: PartialOrd + Copy>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("a measured value is NaN"));
    values[values.len() / 2]
}
