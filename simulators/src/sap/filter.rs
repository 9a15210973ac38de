//! OData 2 queries: `$select`, and a `$filter` of `eq` and `ge` comparisons joined by `and`.

use jiff::civil::DateTime;
use serde_json::{Value, json};

use super::odata::{build_odata_error, format_date};
use crate::server::{Reply, Request};

/// One comparison of a property with a literal.
pub struct Condition {
    pub property: String,
    /// `ge` rather than `eq`.
    is_lower_bound: bool,
    pub literal: Literal,
}

/// The right-hand side of a comparison.
pub enum Literal {
    Text(String),
    /// An `Edm.Decimal` or an `Edm.DateTime`, as [`parse_number`] reads it.
    Number(f64),
}

impl Condition {
    fn matches(&self, row: &Value) -> bool {
        let value = row[&self.property].as_str().unwrap_or_default();
        let ordering = match &self.literal {
            // The gateway pads a document number with zeros before it compares.
            Literal::Text(text) if self.property == "AccountingDocument" => {
                Some(value.cmp(text.trim_start_matches('0')))
            }
            Literal::Text(text) => Some(value.cmp(text)),
            Literal::Number(number) => {
                parse_number(value).and_then(|value| value.partial_cmp(number))
            }
        };
        ordering
            .is_some_and(|ordering| ordering.is_eq() || (self.is_lower_bound && ordering.is_gt()))
    }
}

/// Replies with the rows that match the `$filter` of `request`, reduced to its `$select`.
/// `candidates` receives the parsed conditions, and returns a superset of the matching rows.
pub fn answer_query(
    request: &Request,
    candidates: impl FnOnce(&[Condition]) -> Vec<Value>,
) -> Reply {
    let Some(conditions) =
        request.query.get("$filter").map_or(Some(Vec::new()), |filter| parse_filter(filter))
    else {
        return build_odata_error(400, "/IWCOR/CX_OD_EXPR_SYNTAX_ERROR", "Invalid token detected");
    };
    let accepts_json = request.header("accept").contains("json")
        || request.query.get("$format").is_some_and(|format| format == "json");
    if !accepts_json {
        return Reply::new(200, "application/atom+xml", "<feed/>");
    }
    let mut rows = candidates(&conditions);
    rows.retain(|row| conditions.iter().all(|condition| condition.matches(row)));
    if let Some(selected) = request.query.get("$select") {
        for row in rows.iter_mut().filter_map(Value::as_object_mut) {
            row.retain(|name, _| selected.split(',').any(|selected_name| selected_name == name));
        }
    }
    Reply::json(200, json!({"d": {"results": rows}}))
}

/// Parses a `$filter` expression. Returns `None` for unsupported syntax.
fn parse_filter(mut filter: &str) -> Option<Vec<Condition>> {
    let mut conditions = Vec::new();
    loop {
        let (property, rest) = filter.split_once(' ')?;
        let (operator, rest) = rest.split_once(' ')?;
        if !property.chars().all(|c| c.is_ascii_alphanumeric()) || !["eq", "ge"].contains(&operator)
        {
            return None;
        }
        let (literal, rest) = parse_literal(rest)?;
        let property = property.to_owned();
        let is_lower_bound = operator == "ge";
        conditions.push(Condition { property, is_lower_bound, literal });
        if rest.is_empty() {
            return Some(conditions);
        }
        filter = rest.strip_prefix(" and ")?;
    }
}

/// Returns the literal at the start of `text`, and the text after it.
fn parse_literal(text: &str) -> Option<(Literal, &str)> {
    if let Some(rest) = text.strip_prefix("datetime'") {
        let (date_time, rest) = rest.split_once('\'')?;
        let date = date_time.parse::<DateTime>().ok()?.date();
        return Some((Literal::Number(parse_number(&format_date(date))?), rest));
    }
    let Some(mut rest) = text.strip_prefix('\'') else {
        let (decimal, rest) = text.split_once('M')?;
        return Some((Literal::Number(decimal.parse().ok()?), rest));
    };
    let mut value = String::new();
    loop {
        let (part, after) = rest.split_once('\'')?;
        value += part;
        let Some(after) = after.strip_prefix('\'') else {
            return Some((Literal::Text(value), after));
        };
        value.push('\'');
        rest = after;
    }
}

/// Reads a decimal, or the milliseconds of a `/Date(…)/`.
fn parse_number(value: &str) -> Option<f64> {
    value.trim_start_matches("/Date(").trim_end_matches(")/").parse().ok()
}
