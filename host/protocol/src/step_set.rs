//! A fixed-size bit set of step indexes. It never allocates.

use std::{
    array,
    ops::{BitAnd, Sub},
};

use crate::{StepIndex, limits::MAX_STEPS};

const WORD_BITS: usize = u64::BITS as usize;

/// A set of step indexes below [`MAX_STEPS`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct StepSet([u64; MAX_STEPS.div_ceil(WORD_BITS)]);

impl StepSet {
    /// Whether the index `step` is in the set.
    pub fn contains(self, step: StepIndex) -> bool {
        self.0[step.get() / WORD_BITS] & 1 << (step.get() % WORD_BITS) != 0
    }

    /// Inserts `step` if `is_member`, and otherwise removes it.
    pub fn set(&mut self, step: StepIndex, is_member: bool) {
        let word = &mut self.0[step.get() / WORD_BITS];
        let bit = 1 << (step.get() % WORD_BITS);
        *word = if is_member { *word | bit } else { *word & !bit };
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Whether every step of this set is also in `other`.
    pub fn is_subset(self, other: Self) -> bool {
        (self - other).is_empty()
    }

    /// The lowest step index, or `None` if the set is empty.
    pub fn first(self) -> Option<StepIndex> {
        let word = self.0.iter().position(|bits| *bits != 0)?;
        Some(StepIndex::new(word * WORD_BITS + self.0[word].trailing_zeros() as usize))
    }

    /// Iterates over the step indexes in ascending order.
    pub fn iter(mut self) -> impl Iterator<Item = StepIndex> {
        std::iter::from_fn(move || self.first().inspect(|step| self.set(*step, false)))
    }

    /// Applies `combine_words` to each pair of corresponding words of this set and `other`.
    fn combine(self, other: Self, combine_words: impl Fn(u64, u64) -> u64) -> Self {
        Self(array::from_fn(|word| combine_words(self.0[word], other.0[word])))
    }
}

impl BitAnd for StepSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.combine(other, |left, right| left & right)
    }
}

impl Sub for StepSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |left, right| left & !right)
    }
}
