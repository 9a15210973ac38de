//! Partitions work among the nodes.

/// One node's partition of some work: the numbers that equal `index` modulo `count`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    pub index: i64,
    pub count: i64,
}

impl Shard {
    /// The shard that contains every number.
    pub const ALL: Self = Self { index: 0, count: 1 };

    /// Whether `number` belongs to this shard.
    pub fn contains(self, number: i64) -> bool {
        number.rem_euclid(self.count) == self.index
    }
}
