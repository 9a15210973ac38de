//! An index of one level of a JSON array or object.
//!
//! It takes 4 bytes for each array item and 12 for each object member, plus the keys, so its size
//! stays within a small multiple of the text's however short the items are.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

/// The positions of the direct children of one JSON array or object.
pub(super) struct Container<'a> {
    text: &'a str,
    /// The offset in `text` of each value.
    value_offsets: Vec<u32>,
    /// `None` for an array.
    pub keys: Option<Keys>,
}

/// The unescaped keys of an object.
#[derive(Default)]
pub(super) struct Keys {
    concatenated: String,
    end_offsets: Vec<u32>,
    /// The members' indexes, ordered by key and then by index.
    sorted_indexes: Vec<u32>,
}

impl<'a> Container<'a> {
    /// Indexes `text`. `None` for a scalar, or an object with a key that is not valid Unicode.
    pub fn parse(text: &'a str) -> Option<Self> {
        if !text.starts_with(['[', '{']) || u32::try_from(text.len()).is_err() {
            return None;
        }
        let empty = Self { text, value_offsets: Vec::new(), keys: None };
        serde_json::Deserializer::from_str(text).deserialize_any(empty).ok()
    }

    /// The number of items or members, including members with duplicate keys.
    pub fn count_values(&self) -> usize {
        self.value_offsets.len()
    }

    /// The JSON text of the item or member value at `index`.
    pub fn get_value(&self, index: usize) -> &'a str {
        let rest = &self.text[self.value_offsets[index] as usize..];
        let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(rest));
        value.expect("`parse` read a value at this offset").get()
    }

    /// Records the offset of `value`, which must be a slice of `text`.
    fn push_value(&mut self, value: &RawValue) {
        self.value_offsets.push((value.get().as_ptr().addr() - self.text.as_ptr().addr()) as u32);
    }
}

impl Keys {
    /// The key of the member at `index`.
    pub fn get_key(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.end_offsets[previous]);
        &self.concatenated[start as usize..self.end_offsets[index] as usize]
    }

    /// The indexes of the first and the last member named `key`, or `None` if there is none.
    pub fn find_members(&self, key: &str) -> Option<(usize, usize)> {
        let indexes = &self.sorted_indexes;
        let start = indexes.partition_point(|index| self.get_key(*index as usize) < key);
        let end = indexes.partition_point(|index| self.get_key(*index as usize) <= key);
        (start < end).then(|| (indexes[start] as usize, indexes[end - 1] as usize))
    }

    /// The index of the last member with each key, in the order of the keys.
    pub fn list_distinct_members(&self) -> impl Iterator<Item = usize> {
        self.sorted_indexes
            .chunk_by(|a, b| self.get_key(*a as usize) == self.get_key(*b as usize))
            .map(|duplicates| duplicates[duplicates.len() - 1] as usize)
    }
}

impl<'de> de::Visitor<'de> for Container<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    /// Records each member's key and unparsed value, and builds a sorted index of the keys.
    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut keys = Keys::default();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            keys.concatenated += &key;
            keys.end_offsets.push(keys.concatenated.len() as u32);
            self.push_value(value);
        }
        let mut sorted_indexes = Vec::from_iter(0..self.count_values() as u32);
        sorted_indexes.sort_unstable_by_key(|index| (keys.get_key(*index as usize), *index));
        self.keys = Some(Keys { sorted_indexes, ..keys });
        Ok(self)
    }

    /// Records each array element, unparsed.
    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut seq: A) -> Result<Self, A::Error> {
        while let Some(item) = seq.next_element()? {
            self.push_value(item);
        }
        Ok(self)
    }
}
