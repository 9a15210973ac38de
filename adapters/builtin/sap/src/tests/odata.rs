use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Call, Json, Mode, Outcome, Phase, Resolution, json};

use super::{build_results_body, create_harness, unwrap_output, unwrap_refusal};
use crate::settings::Settings;

/// Creates a harness with the OData operation `order`.
fn create_order_harness() -> Harness<Settings> {
    create_harness(json!({"odata": {"order": {
        "service": "/orders",
        "commit": {
            "path": "Order", "reference_field": "Ref",
            "lookup": {"path": "Order", "filter": "Name eq '{input/Name}' and Net eq {input/Net}"},
        },
        "compensate": {
            "method": "DELETE", "path": "Order('{output/Id}')", "if_match": {"output": "/etag"},
        },
    }}}))
}

fn build_order_call(input: &str) -> Call {
    testing::call(Mode::Saga, Phase::Commit, "order", input)
}

/// Builds a reply that grants the CSRF `token` and sets its cookies.
fn build_token_reply(token: &str) -> Reply {
    let reply = Reply::new(200, "").header("x-csrf-token", token);
    reply.header("set-cookie", "a=1; path=/").header("set-cookie", &format!("session={token}"))
}

#[test]
fn csrf_session_is_cached_until_rejected() {
    let sap = create_order_harness();
    let call = build_order_call(r#"{"Net": 10.50}"#);
    sap.reply_with(build_token_reply("one")).reply(201, r#"{"d": {"Id": "5"}}"#);
    assert_eq!(unwrap_output(sap.perform(&call)), json!({"Id": "5"}));
    assert!(sap.requests()[1].text().starts_with(r#"{"Net":10.50,"Ref":":"#));

    let expired = || Reply::new(403, "").header("x-csrf-token", "Required");
    unwrap_output(
        sap.reply_with(expired())
            .reply_with(build_token_reply("two"))
            .reply(204, "")
            .perform(&call),
    );
    let requests = sap.requests();
    let tokens: Vec<_> = requests.iter().filter_map(|sent| sent.header("x-csrf-token")).collect();
    assert_eq!(tokens, ["one", "Fetch", "two"]);
    assert_eq!(requests[2].header("cookie"), Some("a=1; session=two"));

    assert!(matches!(sap.reply_with(expired()).lose_reply().perform(&call), Outcome::Retry(_)));
}

#[test]
fn write_is_refused_only_with_odata_error() {
    let sap = create_order_harness();
    sap.reply_with(build_token_reply("one")).reply(400, r#"{"error": {"code": "V1/022"}}"#);
    assert!(unwrap_refusal(sap.perform(&build_order_call("{}"))).contains("V1/022"));
    for status in [202, 400, 500, 503] {
        assert!(matches!(
            sap.reply(status, "").perform(&build_order_call("{}")),
            Outcome::Unknown(_)
        ));
    }
}

#[test]
fn write_is_rejected_only_with_odata_error_for_invalid_request() {
    let error = r#"{"error": {"code": "V1/022"}}"#;
    for (status, body, expected) in [
        (406, error, true),
        (410, error, true),
        (415, error, true),
        (415, "", false),
        (500, error, false),
    ] {
        let outcome = create_order_harness()
            .reply_with(build_token_reply("one"))
            .reply(status, body)
            .perform(&build_order_call("{}"));
        assert!(matches!(outcome, Outcome::Unknown(_)), "{status} {body}");
        assert_eq!(outcome.is_rejected(), expected, "{status} {body}");
    }
}

#[test]
fn unknown_write_propagates_retry_after() {
    for (status, body) in [(503, ""), (200, "<html>Maintenance</html>")] {
        let sap = create_order_harness();
        sap.reply_with(build_token_reply("one"))
            .reply_with(Reply::new(status, body).header("retry-after", "20"));
        assert!(matches!(sap.perform(&build_order_call("{}")), Outcome::Unknown(_)), "{status}");
        assert_eq!(sap.get_refinements().retry_delay, Some(Duration::from_secs(20)), "{status}");
    }
}

#[test]
fn failure_body_in_200_is_unknown() {
    let sap = create_order_harness();
    for body in [r#"{"error": {"code": "V1/022"}}"#, "<!DOCTYPE html><html><form></form></html>"] {
        let outcome = sap
            .reply_with(build_token_reply("one"))
            .reply(200, body)
            .perform(&build_order_call("{}"));
        let Outcome::Unknown(reason) = outcome else { panic!("{outcome:?}") };
        assert!(reason.contains("odata.order.commit.lookup"), "{reason}");
    }
}

#[test]
fn placeholder_values_are_escaped() {
    let sap = create_order_harness();
    let call = build_order_call(r#"{"Name": "O'Neil&", "Net": 1.50}"#);
    assert_eq!(sap.reply(200, build_results_body(&[])).resolve(&call), Resolution::NotApplied);
    let filter = "Name%20eq%20%27O%27%27Neil%26%27%20and%20Net%20eq%201.50";
    assert!(sap.requests()[0].url.ends_with(filter));
    let injection_call = build_order_call(r#"{"Name": "", "Net": "1 or true"}"#);
    assert!(matches!(sap.resolve(&injection_call), Resolution::CannotTell(_)));

    let output = Some(Json::from(json!({"Id": "5')/x?", "etag": "W/\"1\""})));
    let compensation = Call { phase: Phase::Compensate, output, ..call };
    sap.reply_with(build_token_reply("one")).reply(204, "").perform(&compensation);
    let sent = sap.requests().remove(1);
    assert_eq!(sent.url, "http://sap.test/orders/Order('5%27%27%29%2Fx%3F')");
    assert_eq!((sent.header("if-match"), sent.body.len()), (Some("W/\"1\""), 0));
    assert!(matches!(sap.resolve(&compensation), Resolution::CannotTell(_)));
}

#[test]
fn lookup_requires_exactly_one_matching_entity() {
    let sap = create_order_harness();
    let call = build_order_call(r#"{"Name": "a", "Net": 1}"#);
    sap.reply(200, r#"{"value": [{"Id":5}]}"#);
    assert_eq!(sap.resolve(&call), Resolution::applied(json!({"Id": 5})));
    for found in [vec![json!({}), json!({})], vec![json!({"Ref": "another"})]] {
        assert!(matches!(
            sap.reply(200, build_results_body(&found)).resolve(&call),
            Resolution::CannotTell(_)
        ));
    }
}
