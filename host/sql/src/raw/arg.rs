//! The borrowed, typed parameters of a statement.

/// A bound parameter of a statement. `Int(None)` is `NULL`.
#[derive(Clone, Copy)]
pub enum Arg<'a> {
    Int(Option<i64>),
    Text(&'a str),
    Bytes(&'a [u8]),
}

impl From<i64> for Arg<'_> {
    fn from(number: i64) -> Self {
        Self::Int(Some(number))
    }
}

impl<'a> From<&'a str> for Arg<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a String> for Arg<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a Vec<u8>> for Arg<'a> {
    fn from(bytes: &'a Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

/// Builds a query from `$sql`, with `$args` bound in order.
macro_rules! bind_args {
    ($sql:expr, $args:expr) => {
        $args.iter().fold(sqlx::query(sqlx::AssertSqlSafe($sql)), |query, arg| match *arg {
            Arg::Int(number) => query.bind(number),
            Arg::Text(text) => query.bind(text),
            Arg::Bytes(bytes) => query.bind(bytes),
        })
    };
}
pub(super) use bind_args;
