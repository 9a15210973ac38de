//! The index type of steps.

use std::{
    fmt,
    ops::{Index, IndexMut},
};

use minicbor::{Decode, Encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The position of a step in its request, from 0.
///
/// It indexes any slice or `Vec` that has one item for each step. It is encoded, hashed and
/// printed as the bare number.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Encode,
    Decode,
    JsonSchema,
)]
#[serde(transparent)]
#[schemars(inline, description = "")]
#[cbor(transparent)]
pub struct StepIndex(usize);

impl StepIndex {
    /// The index of the step at `position`, counted from 0.
    pub const fn new(position: usize) -> Self {
        Self(position)
    }

    /// The step's position, counted from 0.
    pub const fn get(self) -> usize {
        self.0
    }

    /// The indexes of the first `step_count` steps, in ascending order.
    pub fn range(
        step_count: usize,
    ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
        (0..step_count).map(Self)
    }

    /// Pairs each of `items`, which has one item for each step, with the index of its step.
    pub fn enumerate<I: IntoIterator>(items: I) -> impl Iterator<Item = (Self, I::Item)> {
        items.into_iter().enumerate().map(|(position, item)| (Self(position), item))
    }
}

impl From<usize> for StepIndex {
    fn from(position: usize) -> Self {
        Self(position)
    }
}

impl From<StepIndex> for usize {
    fn from(index: StepIndex) -> Self {
        index.0
    }
}

impl fmt::Debug for StepIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl fmt::Display for StepIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl<T> Index<StepIndex> for [T] {
    type Output = T;

    #[track_caller]
    fn index(&self, index: StepIndex) -> &T {
        &self[index.0]
    }
}

impl<T> IndexMut<StepIndex> for [T] {
    #[track_caller]
    fn index_mut(&mut self, index: StepIndex) -> &mut T {
        &mut self[index.0]
    }
}

impl<T> Index<StepIndex> for Vec<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, index: StepIndex) -> &T {
        &self[index.0]
    }
}

impl<T> IndexMut<StepIndex> for Vec<T> {
    #[track_caller]
    fn index_mut(&mut self, index: StepIndex) -> &mut T {
        &mut self[index.0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodes_as_bare_number() {
        for position in [0, 23, 24, 255] {
            let index = StepIndex::new(position);
            let cbor = minicbor::to_vec(position).unwrap();
            assert_eq!(minicbor::to_vec(index).unwrap(), cbor);
            assert_eq!(minicbor::decode::<StepIndex>(&cbor).unwrap(), index);
            assert_eq!(serde_json::to_string(&index).unwrap(), position.to_string());
            assert_eq!(format!("{index} {index:?}"), format!("{position} {position}"));
        }
    }
}
