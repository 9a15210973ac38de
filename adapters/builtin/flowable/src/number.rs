//! The engine parses a JSON number that has a fraction or an exponent as a Java `double`.

use assent_adapter::Value;

/// Whether `value` contains a number that would be read back from the engine as another.
pub fn has_inexact_number(value: &Value) -> bool {
    match value {
        Value::Number(number) if number.as_str().contains(['.', 'e', 'E']) => {
            let text = number.as_str();
            let shortest = text.parse::<f64>().map(|float| format!("{float:e}"));
            !shortest.is_ok_and(|shortest| {
                extract_significant_digits(&shortest) == extract_significant_digits(text)
            })
        }
        Value::Array(items) => items.iter().any(has_inexact_number),
        Value::Object(members) => members.values().any(has_inexact_number),
        _ => false,
    }
}

/// Returns the mantissa of `number` without its sign, point, and leading and trailing zeros.
fn extract_significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}
