//! Chooses between `REAL` and `TEXT` for a fraction, because SQLite has no decimal type.
//!
//! Only text keeps every digit in a `TEXT` column, and a numeric column converts it. Anywhere else
//! text is greater than every number, so `sum(amount) > '10.50'` is always false.

use crate::{Dialect, Statement, Value, value::parse_exact_double};

/// The digits that every conversion from `REAL` to `TEXT` keeps.
const EXACT_DIGITS: usize = 15;

#[derive(Debug, PartialEq)]
enum Position {
    /// Stored in a column, matched against one, or used as a string.
    Column,
    /// An operand of any other comparison.
    Comparison,
    Expression,
}

/// The form in which a `REAL` returns, and in which it binds as a `REAL` at any position.
pub(super) fn format_real(number: f64) -> String {
    let text = format!("{number:?}");
    let digit_count = text.bytes().filter(u8::is_ascii_digit).count();
    if digit_count > EXACT_DIGITS { format!("{number:e}") } else { text }
}

/// For each of `values`, the `REAL` to bind in its place, if any.
pub(super) fn convert_to_reals(statement: &Statement, values: &[Value]) -> Vec<Option<f64>> {
    if !values.iter().any(|value| matches!(value, Value::Decimal(_))) {
        return vec![None; values.len()];
    }
    let convert = |(value, position): (&Value, Position)| {
        let Value::Decimal(digits) = value else { return None };
        match position {
            Position::Column => digits.parse().ok().filter(|real| format_real(*real) == *digits),
            Position::Comparison => digits.parse().ok(),
            Position::Expression => parse_exact_double(digits),
        }
    };
    values.iter().zip(list_positions(statement)).map(convert).collect()
}

/// Classifies the position of each placeholder in `statement`, in order.
fn list_positions(statement: &Statement) -> Vec<Position> {
    let tokens = statement.list_tokens(Dialect::Sqlite);
    let is_insert = is_any_of(statement.verb, &["INSERT", "REPLACE"]);
    // For each open parenthesis, whether its items are column values.
    let mut lists = Vec::new();
    let mut positions = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let before = &tokens[..index];
        let after = &tokens[index + 1..];
        match *token {
            "(" => lists.push(match before {
                [.., ")", ","] => true,
                [.., word] => is_any_of(word, &["VALUES", "IN", "CAST", "="]),
                [] => false,
            }),
            ")" => drop(lists.pop()),
            "" => positions.push(classify_position(
                before,
                after,
                *lists.last().unwrap_or(&is_insert),
            )),
            _ => {}
        }
    }
    positions
}

/// Classifies one placeholder from the tokens `before` and `after` it.
fn classify_position(before: &[&str], after: &[&str], is_in_column_list: bool) -> Position {
    let (previous, next) = (before.last().unwrap_or(&";"), after.first().unwrap_or(&";"));
    let is_column = match (before, after) {
        ([.., "|"], _) | (_, ["|", ..]) => true,
        ([left @ .., "!" | "=", "="] | [left @ .., "<", ">"] | [left @ .., "="], _) => {
            !is_operator(next) && is_column_name(left.iter().rev())
        }
        (_, ["!" | "=", "=", right @ ..] | ["<", ">", right @ ..] | ["=", right @ ..]) => {
            !is_operator(previous) && is_column_name(right.iter())
        }
        _ => is_in_column_list && is_any_of(previous, &["(", ",", "SELECT"]) && !is_operator(next),
    };
    if is_column {
        Position::Column
    } else if [previous, next]
        .iter()
        .any(|token| is_any_of(token, &["<", ">", "=", "!", "BETWEEN"]))
    {
        Position::Comparison
    } else {
        Position::Expression
    }
}

/// Whether the operand that `tokens` begin with is a name, qualified or not, and nothing more.
fn is_column_name<'a>(tokens: impl Iterator<Item = &'a &'a str>) -> bool {
    let mut tokens = tokens.copied();
    loop {
        let is_name =
            |name: &str| name.starts_with(|c: char| c.is_alphabetic() || "_\"`[".contains(c));
        if !tokens.next().is_some_and(is_name) {
            return false;
        }
        match tokens.next() {
            Some(".") => {}
            other => return !other.is_some_and(is_operator),
        }
    }
}

fn is_operator(token: &str) -> bool {
    is_any_of(token, &["+", "-", "*", "/", "%", "<", ">", "=", "!", "BETWEEN"])
}

/// Whether `token` equals one of `words`, ignoring ASCII case.
fn is_any_of(token: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(token))
}

#[cfg(test)]
mod tests {
    use super::{Position::*, *};

    #[test]
    fn position_is_a_column_only_without_an_operator_or_function() {
        for (sql, expected) in [
            (
                "INSERT INTO t VALUES (?, abs(?)), (?, ? + 1)",
                &[Column, Expression, Column, Expression][..],
            ),
            ("INSERT INTO t SELECT ?, max(?, 0) WHERE ? > 1", &[Column, Expression, Comparison]),
            ("UPDATE t SET a = ?, b = b - ? WHERE (t.c <> ?)", &[Column, Expression, Column]),
            (
                "SELECT ? WHERE a - b = ? OR ? = c OR d >= ?",
                &[Expression, Comparison, Column, Comparison],
            ),
            ("SELECT a FROM t WHERE a IN (?) HAVING sum(b) = ?", &[Column, Comparison]),
        ] {
            let statement = Statement::parse_positional(sql, Dialect::Sqlite).unwrap();
            assert_eq!(list_positions(&statement), expected, "{sql}");
        }
    }
}
