//! Tests that need no database. The host's black-box tests cover the rest.

use assent_adapter::sql::Rows;
use assent_adapter::testing::Harness;
use assent_adapter::{Description, Error, Json, Mode, Value, json};

use crate::Settings;
use crate::statement::Statement;

/// Describes a participant whose only operation, `pay`, has the settings `operation`.
fn describe_operation(operation: Value) -> Description {
    Harness::<Settings>::new(json!({"database": "shop", "operations": {"pay": operation}}))
        .describe()
}

/// Checks `count` and `rows` against `statement`, and returns the JSON that it outputs, if any.
fn check_statement_rows(statement: Value, count: u64, rows: &str) -> Result<Option<String>, Error> {
    let statement: Statement = Json::from(statement).parse()?;
    let returned = statement.check_rows(Rows { count, rows: Json::new(rows)? }, "statement 1")?;
    Ok(returned.map(|(_, rows)| rows.into_string()))
}

#[test]
fn saga_mode_requires_compensate_statements() {
    let plain = describe_operation(json!({"statements": ["SELECT 1"]}));
    assert_eq!(plain.operations[0].modes, [Mode::TwoPhase, Mode::Pivot, Mode::Deferred]);
    assert_eq!(plain.needs.urls, ["database:shop"]);
    let undoable = describe_operation(json!({"statements": ["SELECT 1"], "compensate": []}));
    assert_eq!(undoable.operations[0].modes, Mode::ALL);
}

#[test]
fn invalid_statement_is_reported_with_index() {
    for (statement, expected) in [
        (json!(" "), "is empty"),
        (json!({"sql": "x", "row": 1}), "unknown field `row`"),
        (json!({"sql": "x", "rows": 1, "min_rows": 1}), "either"),
        (json!({"sql": "x", "min_rows": 2, "max_rows": 1}), "above"),
        (json!({"sql": "x", "refusal": "no"}), "needs `rows`"),
        (json!({"sql": "x", "returns": "a"}), "same name"),
    ] {
        let statements = json!([{"sql": "x", "returns": "a"}, statement]);
        let problem = describe_operation(json!({"statements": statements})).problems.concat();
        assert!(problem.starts_with("operations.pay.statements[1]"), "{problem}");
        assert!(problem.contains(expected), "{problem}");
    }
}

#[test]
fn row_count_is_checked_and_single_row_is_object() {
    let row = r#"[{"sum":10.50}]"#;
    let returned = |text: &str| Ok(Some(text.to_owned()));
    assert_eq!(check_statement_rows(json!({"sql": "x", "returns": "a"}), 1, row), returned(row));
    assert_eq!(
        check_statement_rows(json!({"sql": "x", "returns": "a", "rows": 1}), 1, row),
        returned(r#"{"sum":10.50}"#)
    );
    assert_eq!(
        check_statement_rows(json!({"sql": "x", "returns": "a", "max_rows": 1}), 0, "[]"),
        returned("null")
    );
    assert_eq!(
        check_statement_rows(json!({"sql": "x", "max_rows": 2}), 3, "[]"),
        Err(Error::refused("statement 1 matched 3 rows, and needs at most 2"))
    );
    let named = json!({"sql": "x", "min_rows": 1, "refusal": "no funds"});
    assert_eq!(check_statement_rows(named, 0, "[]"), Err(Error::refused("no funds")));
}
