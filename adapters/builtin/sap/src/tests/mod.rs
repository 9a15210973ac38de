mod journal;
mod odata;

use assent_adapter::testing::Harness;
use assent_adapter::{Outcome, Value, json, serde_json};

use crate::date::{self, Date};
use crate::settings::Settings;

/// Creates a harness from `settings`, with defaults for the URL, company code and currency.
fn create_harness(mut settings: Value) -> Harness<Settings> {
    let table = settings.as_object_mut().unwrap();
    table.entry("url").or_insert(json!("http://sap.test"));
    table.entry("company_code").or_insert(json!(1010));
    table.entry("currency").or_insert(json!("CNY"));
    Harness::new(settings)
}

/// Builds an OData 2 reply body that contains `rows`.
fn build_results_body(rows: &[Value]) -> String {
    json!({"d": {"results": rows}}).to_string()
}

/// Returns the parsed output of `outcome`. Panics unless it is `Applied`.
#[track_caller]
fn unwrap_output(outcome: Outcome) -> Value {
    let Outcome::Applied(output) = outcome else { panic!("{outcome:?}") };
    serde_json::from_str(&output).unwrap()
}

/// Returns the reason of `outcome`. Panics unless it is `Refused`.
#[track_caller]
fn unwrap_refusal(outcome: Outcome) -> String {
    let Outcome::Refused(reason) = outcome else { panic!("{outcome:?}") };
    reason
}

#[test]
fn describe_names_each_invalid_setting() {
    assert_eq!(create_harness(json!({})).describe().problems, [""; 0]);
    let write = |path| json!({"service": "/s", "commit": {"path": path}});
    let mut unsent_reference = write("A");
    let mut repeated_write = write("A");
    unsent_reference["commit"]["lookup"] = json!({"path": "A", "filter": "R eq '{reference}'"});
    repeated_write["compensate"] = json!({"path": "A", "body": ""});
    for (settings, expected) in [
        (json!({"url": "sap.test"}), "url: must start with"),
        (json!({"created_by": "A-NAME-TOO-LONG"}), "created_by: has 15 characters"),
        (json!({"lookup_path": "no/slash"}), "lookup_path: must start with `/`"),
        (json!({"odata": {"post": write("A")}}), "odata.post: that name"),
        (json!({"odata": {"a": unsent_reference}}), "odata.a.commit.lookup: searches for"),
        (json!({"odata": {"a": repeated_write}}), "odata.a.compensate: has the same method"),
        (json!({"odata": {"a": write("A({id})")}}), "has no placeholder {id}"),
    ] {
        let problems = create_harness(settings).describe().problems.join("\n");
        assert!(problems.contains(expected), "{problems}");
    }
}

#[test]
fn date_respects_calendar_and_utc_offset() {
    let march_first = assent_adapter::testing::START;
    assert_eq!(Date::from_unix_ms(march_first, 0).to_string(), "2024-03-01");
    assert_eq!(Date::from_unix_ms(march_first, -1).to_string(), "2024-02-29");
    assert_eq!(Date::from_unix_ms(1_735_660_800_000, 480).to_string(), "2025-01-01");
    for text in [
        "2023-02-29",
        "2024-13-01",
        "2024-1-1",
        "2024-01-01T00",
        "二〇二四",
        "20240101",
        "-000001-01-01",
    ] {
        assert!(Date::try_from(text.to_owned()).is_err(), "{text}");
    }
}

#[test]
fn odata_dates_and_timestamps_use_sap_formats() {
    let parse = |text| Date::parse_odata(text).map(|date| date.to_string());
    assert_eq!(parse("/Date(253402214400000)/").as_deref(), Some("9999-12-31"));
    assert_eq!(parse("/Date(253402300800000)/"), None);
    assert_eq!(date::format_timestamp(1_709_254_923_456), "2024-03-01T01:02:03Z");
}
