//! Deserializes a list or map without building more than one item past its limit.
//!
//! The rest is skipped without allocating. The extra item lets validation report the same error
//! as it would for the whole collection.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// The first `LIMIT + 1` items of a list.
#[derive(Default)]
pub struct TruncatedList<const LIMIT: usize>(pub Vec<String>);

/// The members of a map, up to its first `LIMIT + 1` distinct keys.
pub struct TruncatedMap<V, const LIMIT: usize>(pub BTreeMap<String, V>);

struct MapVisitor<V, const LIMIT: usize>(PhantomData<V>);

impl<'de, const LIMIT: usize> Deserialize<'de> for TruncatedList<LIMIT> {
    /// Reads a list, keeping at most `LIMIT + 1` items so that an excess remains detectable.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, const LIMIT: usize> Visitor<'de> for TruncatedList<LIMIT> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a sequence")
    }

    /// Collects up to `LIMIT + 1` items, and skips the rest without storing them.
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut seq: A) -> Result<Self, A::Error> {
        while let Some(item) = seq.next_element()? {
            self.0.push(item);
            if self.0.len() > LIMIT {
                IgnoredAny.visit_seq(seq)?;
                break;
            }
        }
        Ok(self)
    }
}

impl<'de, V: Deserialize<'de>, const LIMIT: usize> Deserialize<'de> for TruncatedMap<V, LIMIT> {
    /// Reads a map, keeping at most `LIMIT + 1` entries so that an excess remains detectable.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MapVisitor(PhantomData))
    }
}

impl<'de, V: Deserialize<'de>, const LIMIT: usize> Visitor<'de> for MapVisitor<V, LIMIT> {
    type Value = TruncatedMap<V, LIMIT>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    /// Collects up to `LIMIT + 1` entries, and skips the rest without storing them.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = BTreeMap::new();
        while let Some((key, value)) = map.next_entry()? {
            members.insert(key, value);
            if members.len() > LIMIT {
                IgnoredAny.visit_map(map)?;
                break;
            }
        }
        Ok(TruncatedMap(members))
    }
}
