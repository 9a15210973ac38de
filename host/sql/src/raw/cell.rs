//! Values that are decoded through serde: those of a custom driver, and of SQLite rows with
//! invalid UTF-8.

use std::fmt;

use serde::de::{self, DeserializeOwned, IntoDeserializer, value::SeqDeserializer};
use sqlx::{Result, Row, TypeInfo, ValueRef, sqlite::SqliteRow};

use super::{Arg, escape::escape_text};

/// An owned column value. `Int(None)` is `NULL`.
#[derive(Clone)]
pub enum Cell {
    Int(Option<i64>),
    /// Invalid UTF-8 is escaped.
    Text(String),
    Bytes(Vec<u8>),
}

/// Reads every column of `row`, escaping text that is not UTF-8.
pub fn read_cells(row: &SqliteRow) -> Result<Vec<Cell>> {
    let read_cell = |index| {
        let value = row.try_get_raw(index)?;
        Ok(match value.type_info().name() {
            _ if value.is_null() => Cell::Int(None),
            "TEXT" => Cell::Text(escape_text(row.try_get(index)?)),
            "BLOB" => Cell::Bytes(row.try_get(index)?),
            _ => Cell::Int(row.try_get(index)?),
        })
    };
    (0..row.len()).map(read_cell).collect()
}

/// Deserializes a tuple or struct from one row's `cells`, by position.
pub(super) fn decode_cells<T: DeserializeOwned>(
    cells: impl IntoIterator<Item = Cell>,
) -> Result<T> {
    T::deserialize(SeqDeserializer::new(cells.into_iter())).map_err(sqlx::Error::decode)
}

/// For the columns of a key. A blob shows only its size.
impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(None) => f.write_str("NULL"),
            Self::Int(Some(number)) => write!(f, "{number}"),
            Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
        }
    }
}

impl<'a> From<&'a Cell> for Arg<'a> {
    fn from(cell: &'a Cell) -> Self {
        match cell {
            Cell::Int(number) => Self::Int(*number),
            Cell::Text(text) => Self::Text(text),
            Cell::Bytes(bytes) => Self::Bytes(bytes),
        }
    }
}

impl<'de> de::Deserializer<'de> for Cell {
    type Error = de::value::Error;

    /// Passes the cell to `visitor` as `None`, an integer, a string or a sequence of bytes.
    fn deserialize_any<V: de::Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        match self {
            Self::Int(None) => visitor.visit_none(),
            Self::Int(Some(number)) => visitor.visit_i64(number),
            Self::Text(text) => visitor.visit_string(text),
            Self::Bytes(bytes) => visitor.visit_seq(SeqDeserializer::new(bytes.into_iter())),
        }
    }

    /// Maps SQL `NULL` to `None`, and any other value to `Some`.
    fn deserialize_option<V: de::Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        if matches!(self, Self::Int(None)) {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Cell {
    type Deserializer = Self;

    /// Returns the cell, which is its own deserializer.
    fn into_deserializer(self) -> Self {
        self
    }
}
