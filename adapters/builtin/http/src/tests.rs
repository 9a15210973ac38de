use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply, Sent};
use assent_adapter::{Call, Json, Later, Mode, Outcome, Phase, Resolution, Value, json};

use crate::settings::Settings;

/// Creates a harness from `settings`, with defaults for the required keys.
fn create_harness(mut settings: Value) -> Harness<Settings> {
    let table = settings.as_object_mut().unwrap();
    table.entry("url").or_insert(json!("http://bank.test"));
    table.entry("idempotent").or_insert(json!(true));
    Harness::new(settings)
}

fn build_debit_call() -> Call {
    testing::call(Mode::Saga, Phase::Commit, "debit", r#"{"amount": 10.50}"#)
}

/// Performs `call` with `settings` against a 200, and returns the request that was sent.
fn capture_request(settings: Value, call: &Call) -> Sent {
    let bank = create_harness(settings);
    assert_eq!(bank.describe().problems, [""; 0]);
    assert_eq!(bank.reply(200, "").perform(call), Outcome::applied(()));
    bank.requests().remove(0)
}

/// Returns the name of the kind of `outcome`, distinguishing `failed` and `rejected`.
fn classify_outcome(outcome: Outcome) -> &'static str {
    match outcome {
        _ if outcome.is_failed() => "failed",
        _ if outcome.is_rejected() => "rejected",
        Outcome::Applied(_) => "applied",
        Outcome::Refused(_) => "refused",
        Outcome::Retry(_) => "retry",
        Outcome::Unknown(_) => "unknown",
    }
}

#[test]
fn input_is_posted_verbatim_with_call_headers() {
    let request = capture_request(json!({"headers": {"X-Tenant": "7"}}), &build_debit_call());
    assert_eq!((&*request.method, &*request.url), ("POST", "http://bank.test/debit/commit"));
    assert_eq!(request.text(), r#"{"amount": 10.50}"#);
    for (name, value) in [
        ("content-type", "application/json"),
        ("assent-transaction", "order-1"),
        ("assent-step", "step"),
        ("idempotency-key", "order-1/step/commit"),
        ("traceparent", &build_debit_call().traceparent),
        ("x-tenant", "7"),
    ] {
        assert_eq!(request.header(name), Some(value), "{name}");
    }
    assert_eq!((request.header("assent-resource"), request.header("assent-context")), (None, None));
}

#[test]
fn path_is_appended_to_base_or_endpoint_url() {
    let url = |base: &str, call: Call| capture_request(json!({"url": base}), &call).url;
    let unnamed = Call { operation: String::new(), ..build_debit_call() };
    assert_eq!(url("http://a.test/v1/", unnamed), "http://a.test/v1/commit");
    assert_eq!(
        url("http://a.test/v1?k=1", build_debit_call()),
        "http://a.test/v1/debit/commit?k=1"
    );
    let elsewhere = Call { endpoint_url: Some("http://b.test/x#top".into()), ..build_debit_call() };
    assert_eq!(url("http://a.test", elsewhere), "http://b.test/x/debit/commit");
}

#[test]
fn header_values_are_percent_encoded() {
    let resource_id = Some("50%\r\nx: y".into());
    let context = Some("张@hq".into());
    let request = capture_request(json!({}), &Call { resource_id, context, ..build_debit_call() });
    assert_eq!(request.header("assent-resource"), Some("50%25%0D%0Ax:%20y"));
    assert_eq!(request.header("assent-context"), Some("%E5%BC%A0@hq"));
}

#[test]
fn each_status_maps_to_expected_outcome() {
    let bank = create_harness(json!({}));
    for status in 200..600 {
        let expected = match status {
            202 | 207 => "unknown",
            _ if status < 300 => "applied",
            409 | 422 => "refused",
            401 | 403 | 404 | 425 | 429 => "retry",
            400 | 402 | 405 | 406 | 410..=417 | 428 | 431 | 451 => "rejected",
            _ => "unknown",
        };
        assert_eq!(
            classify_outcome(bank.reply(status, "").perform(&build_debit_call())),
            expected,
            "{status}"
        );
    }
    assert_eq!(classify_outcome(bank.refuse_connection().perform(&build_debit_call())), "retry");
    assert_eq!(classify_outcome(bank.lose_reply().perform(&build_debit_call())), "unknown");

    bank.reply_with(Reply::new(429, "slow").header("Retry-After", "3"));
    let later = Later { reason: "HTTP 429: slow".into(), delay_ms: Some(3000) };
    assert_eq!(bank.perform(&build_debit_call()), Outcome::Retry(later));
}

#[test]
fn status_413_with_retry_after_is_not_rejected() {
    let bank = create_harness(json!({}));
    bank.reply_with(Reply::new(413, "").header("Retry-After", "20"));
    assert_eq!(classify_outcome(bank.perform(&build_debit_call())), "unknown");
}

#[test]
fn statuses_setting_overrides_rejection() {
    for dialect in ["assent", "dtm"] {
        let statuses = json!({"400": "unknown", "500": "rejected"});
        let bank = create_harness(json!({"dialect": dialect, "commit": {"statuses": statuses}}));
        assert_eq!(bank.describe().problems, [""; 0]);
        assert_eq!(
            classify_outcome(bank.reply(400, "").perform(&build_debit_call())),
            "unknown",
            "{dialect}"
        );
        assert_eq!(
            classify_outcome(bank.reply(500, "").perform(&build_debit_call())),
            "rejected",
            "{dialect}"
        );
        assert_eq!(bank.get_refinements().is_participant_available, Some(true));
    }
}

#[test]
fn unknown_outcome_propagates_retry_after() {
    for dialect in ["assent", "dtm"] {
        let bank = create_harness(json!({"dialect": dialect}));
        for (status, body) in [
            (200, r#"{"success": false}"#),
            (202, ""),
            (202, "ONGOING"),
            (207, ""),
            (400, ""),
            (413, ""),
            (500, "FAILURE"),
            (503, ""),
        ] {
            bank.reply_with(Reply::new(status, body).header("Retry-After", "20"));
            assert!(
                matches!(bank.perform(&build_debit_call()), Outcome::Unknown(_)),
                "{dialect} {status}"
            );
            let delay = bank.get_refinements().retry_delay;
            assert_eq!(delay, Some(Duration::from_secs(20)), "{dialect} {status} {body}");

            bank.reply(status, body).perform(&build_debit_call());
            assert_eq!(bank.get_refinements().retry_delay, None, "{dialect} {status} {body}");
        }
    }
}

#[test]
fn dtm_status_is_never_rejected() {
    let bank = create_harness(json!({"dialect": "dtm"}));
    for status in 200..600 {
        assert!(!bank.reply(status, "").perform(&build_debit_call()).is_rejected(), "{status}");
    }
}

#[test]
fn dtm_result_marks_participant_available() {
    let bank = create_harness(json!({"dialect": "dtm"}));
    for (status, body, expected) in [
        (425, "", Some(true)),
        (200, r#"{"dtm_result":"ONGOING"}"#, Some(true)),
        (200, r#"{"dtm_result":"FAILURE"}"#, Some(true)),
        (409, "", Some(true)),
        (503, "FAILURE while connecting", None),
        (503, "", None),
    ] {
        for phase in [Phase::Commit, Phase::Compensate] {
            bank.reply(status, body).perform(&Call { phase, ..build_debit_call() });
            let is_available = bank.get_refinements().is_participant_available;
            assert_eq!(is_available, expected, "{phase}: {status} {body}");
        }
    }
}

#[test]
fn get_phase_with_lost_reply_is_unknown() {
    let bank = create_harness(json!({"commit": {"method": "GET"}}));
    assert_eq!(classify_outcome(bank.lose_reply().perform(&build_debit_call())), "unknown");
}

#[test]
fn resolve_requests_status_path_with_call_headers() {
    let bank = create_harness(json!({}));
    bank.reply(200, r#"{"applied": true, "output": {"n": 1.10}}"#);
    assert_eq!(bank.resolve(&build_debit_call()), Resolution::Applied(r#"{"n": 1.10}"#.into()));
    let request = &bank.requests()[0];
    assert_eq!((&*request.method, &*request.url), ("GET", "http://bank.test/debit/commit/status"));
    assert_eq!(request.header("idempotency-key"), Some("order-1/step/commit"));
    assert!(request.body.is_empty());
}

#[test]
fn resolve_requires_200_with_boolean_applied() {
    let bank = create_harness(json!({}));
    let resolve = |status, body| bank.reply(status, body).resolve(&build_debit_call());
    let not_applied_body = r#"{"applied": false}"#;
    assert_eq!(resolve(200, not_applied_body), Resolution::NotApplied);
    assert_eq!(resolve(200, r#"{"applied": true}"#), Resolution::applied(()));
    for body in ["", "{}", "[false]", r#"{"applied": "false"}"#, r#"{"applied": null}"#, "<p>"] {
        assert!(matches!(resolve(200, body), Resolution::CannotTell(_)), "{body}");
    }
    for status in [201, 302, 404, 405, 501] {
        assert!(matches!(resolve(status, not_applied_body), Resolution::CannotTell(_)), "{status}");
    }
    for status in [401, 429, 500, 503] {
        assert!(matches!(resolve(status, not_applied_body), Resolution::Retry(_)), "{status}");
    }
    assert!(matches!(bank.lose_reply().resolve(&build_debit_call()), Resolution::Retry(_)));
}

#[test]
fn operation_settings_override_phase_settings_by_key() {
    let settings = json!({
        "commit": {"method": "PUT", "path": "/any", "statuses": {"400": "refused", "503": "retry"}},
        "operations": {"debit": {"commit": {
            "path": "/debits", "status_path": "/debits/{step}", "statuses": {"503": "unknown"},
        }}},
    });
    let request = capture_request(settings.clone(), &build_debit_call());
    assert_eq!((&*request.method, &*request.url), ("PUT", "http://bank.test/debits"));

    let bank = create_harness(settings);
    bank.reply(404, "").resolve(&build_debit_call());
    assert_eq!(bank.requests()[0].url, "http://bank.test/debits/step");
    let credit = Call { operation: "credit".into(), ..build_debit_call() };
    assert_eq!(classify_outcome(bank.reply(400, "").perform(&build_debit_call())), "refused");
    assert_eq!(classify_outcome(bank.reply(503, "").perform(&build_debit_call())), "unknown");
    assert_eq!(classify_outcome(bank.reply(503, "").perform(&credit)), "retry");
}

#[test]
fn placeholders_are_encoded_and_keep_their_digits() {
    let path = "/{output/id}/{resource_id}?amount={input/amount}&by={context}";
    let call = Call {
        phase: Phase::Compensate,
        output: Some(json!({"id": "a/../b"}).into()),
        resource_id: Some("é?#".into()),
        context: Some("x&y=z".into()),
        ..build_debit_call()
    };
    let request = capture_request(json!({"compensate": {"method": "DELETE", "path": path}}), &call);
    assert_eq!(request.url, "http://bank.test/a%2F..%2Fb/%C3%A9%3F%23?amount=10.50&by=x%26y%3Dz");
    assert!(request.body.is_empty());
    assert_eq!(
        capture_request(json!({"compensate": {"body": "output"}}), &call).text(),
        r#"{"id":"a/../b"}"#
    );
}

#[test]
fn invalid_path_segment_is_refused_before_sending() {
    let bank = create_harness(
        json!({"operations": {"debit": {"commit": {"path": "/orders/{input/id}"}}}}),
    );
    for id in [json!(""), json!("."), json!(".."), json!(null), json!([1])] {
        let call = Call { input: Json::from(json!({"id": id})), ..build_debit_call() };
        assert_eq!(classify_outcome(bank.perform(&call)), "refused", "{id}");
    }
    assert_eq!(classify_outcome(bank.perform(&build_debit_call())), "refused");
    assert_eq!(
        classify_outcome(bank.perform(&Call { operation: "..".into(), ..build_debit_call() })),
        "refused"
    );
    assert_eq!(bank.requests(), []);
}

#[test]
fn dtm_query_identifies_branch() {
    for (mode, phase, trans_type, op) in [
        (Mode::TwoPhase, Phase::Prepare, "tcc", "try"),
        (Mode::TwoPhase, Phase::Commit, "tcc", "confirm"),
        (Mode::TwoPhase, Phase::Compensate, "tcc", "cancel"),
        (Mode::Saga, Phase::Commit, "saga", "action"),
        (Mode::Saga, Phase::Compensate, "saga", "compensate"),
        (Mode::Pivot, Phase::Commit, "saga", "action"),
        (Mode::Deferred, Phase::Commit, "msg", "action"),
    ] {
        let request = capture_request(
            json!({"dialect": "dtm"}),
            &Call { mode, phase, attempt: 3, ..build_debit_call() },
        );
        let query = format!("gid=order-1&trans_type={trans_type}&branch_id=step&op={op}");
        assert_eq!(request.url, format!("http://bank.test/debit/{phase}?{query}"));
    }
}

#[test]
fn dtm_markers_override_the_status() {
    let bank = create_harness(json!({"dialect": "dtm"}));
    // The outcome of a saga action or a try, of a pivot, and of every other phase.
    let applied = ["applied"; 3];
    let unknown = ["unknown"; 3];
    let explicit = ["failed", "refused", "unknown"];
    let implicit = ["failed", "unknown", "unknown"];
    for (status, body, [action, pivot, other]) in [
        (200, r#"{"dtm_result":"SUCCESS"}"#, applied),
        (200, "no failure", applied),
        (200, r#"{"dtm_result":"FAILURE"}"#, explicit),
        (200, r#"{"result": "FAILURE"}"#, explicit),
        (200, "FAILURE\n", explicit),
        (409, "", explicit),
        (200, "ONGOING", unknown),
        (200, r#"{"state":"ONGOING"}"#, unknown),
        (409, "ONGOING", unknown),
        (425, "FAILURE", unknown),
        (200, r#"{"memo":"POWER FAILURE refund"}"#, implicit),
        (500, "FAILURE while replying", implicit),
        (200, r#"{"dtm_result":"SUCCESS","memo":"FAILURE"}"#, applied),
        (200, r#"{"success": false}"#, unknown),
        (200, "<html>Sign in</html>", unknown),
        (201, "", unknown),
        (204, "", unknown),
        (422, "", unknown),
    ] {
        for (mode, phase, expected) in [
            (Mode::Saga, Phase::Commit, action),
            (Mode::TwoPhase, Phase::Prepare, action),
            (Mode::Pivot, Phase::Commit, pivot),
            (Mode::Saga, Phase::Compensate, other),
            (Mode::TwoPhase, Phase::Commit, other),
            (Mode::TwoPhase, Phase::Compensate, other),
            (Mode::Deferred, Phase::Commit, other),
        ] {
            let outcome =
                bank.reply(status, body).perform(&Call { mode, phase, ..build_debit_call() });
            assert_eq!(classify_outcome(outcome), expected, "{mode} {phase}: {status} {body}");
        }
    }
}

#[test]
fn dtm_pivot_with_echoed_failure_marker_is_unknown() {
    let input = r#"{"result": "FAILURE"}"#;
    let call = testing::call(Mode::Pivot, Phase::Commit, "record", input);
    assert_eq!(
        classify_outcome(
            create_harness(json!({"dialect": "dtm"})).reply(200, input).perform(&call)
        ),
        "unknown"
    );
}

#[test]
fn dtm_statuses_setting_maps_failure_to_refused() {
    let statuses = json!({"200": "applied", "409": "refused"});
    let bank = create_harness(json!({"dialect": "dtm", "commit": {"statuses": statuses}}));
    let failure = r#"{"dtm_result":"FAILURE"}"#;
    assert_eq!(classify_outcome(bank.reply(409, failure).perform(&build_debit_call())), "refused");
    assert_eq!(classify_outcome(bank.reply(200, failure).perform(&build_debit_call())), "failed");
}

#[test]
fn success_status_with_failure_body_is_unknown_unless_mapped() {
    let body = r#"{"success": false}"#;
    let outcome = create_harness(json!({})).reply(200, body).perform(&build_debit_call());
    let Outcome::Unknown(reason) = outcome else { panic!("{outcome:?}") };
    assert!(reason.contains(r#"`operations.debit.commit.statuses.200 = "applied"`"#), "{reason}");

    let bank = create_harness(
        json!({"operations": {"debit": {"commit": {"statuses": {"200": "applied"}}}}}),
    );
    assert_eq!(bank.reply(200, body).perform(&build_debit_call()), Outcome::Applied(body.into()));
    assert_eq!(classify_outcome(bank.reply(201, body).perform(&build_debit_call())), "unknown");
}

#[test]
fn cached_reply_is_not_trusted() {
    let request = capture_request(json!({"commit": {"method": "GET"}}), &build_debit_call());
    assert_eq!(request.header("cache-control"), Some("no-cache"));
    let resolve = |age| {
        let reply = Reply::new(200, r#"{"applied": false}"#).header("age", age);
        create_harness(json!({})).reply_with(reply).resolve(&build_debit_call())
    };
    assert_eq!(resolve("0"), Resolution::NotApplied);
    assert!(matches!(resolve("3"), Resolution::CannotTell(_)));
}

#[test]
fn describe_reports_phases_with_identical_requests() {
    let list_problems =
        |order| create_harness(json!({"operations": {"order": order}})).describe().problems;
    let orders = json!({"path": "/orders"});
    let keyed = json!({"method": "PUT", "path": "/{idempotency_key}"});
    for (order, phase) in [
        (json!({"commit": orders, "compensate": orders}), "compensate"),
        (json!({"commit": orders, "compensate": {"path": "/{operation}s/"}}), "compensate"),
        (json!({"commit": keyed, "compensate": keyed}), "compensate"),
        (json!({"compensate": {"path": "/order/commit"}}), "compensate"),
        (json!({"prepare": orders, "compensate": orders}), "compensate"),
        (json!({"prepare": orders, "commit": orders}), "commit"),
    ] {
        let problems = list_problems(order);
        let expected = format!("operations.order.{phase}: has the same method, path and body");
        assert!(problems.len() == 1 && problems[0].starts_with(&expected), "{problems:?}");
    }
    let by_phase = json!({"path": "/orders?do={phase}"});
    for order in [
        json!({"commit": orders, "compensate": {"path": "/orders", "method": "DELETE"}}),
        json!({"commit": orders, "compensate": {"path": "/orders", "body": "output"}}),
        json!({"commit": orders, "compensate": orders, "modes": ["pivot", "deferred"]}),
        json!({"prepare": orders, "commit": orders, "modes": ["saga"]}),
        json!({"commit": by_phase, "compensate": by_phase}),
    ] {
        assert_eq!(list_problems(order), [""; 0]);
    }
    let dtm = json!({"dialect": "dtm", "commit": orders, "compensate": orders});
    assert_eq!(create_harness(dtm).describe().problems, [""; 0]);
}

#[test]
fn describe_declares_operations_and_needs() {
    let description = create_harness(json!({
        "idempotent": false,
        "compensate": {"idempotent": true},
        "auth": {"oauth2": {"token_url": "http://id.test/token", "client_id": "me", "secret": "key"}},
        "operations": {
            "hold": {"idempotent": true, "prepare": {"idempotent": false}},
            "mail": {"idempotent": false, "modes": ["deferred"]},
        },
    }))
    .describe();
    assert_eq!(description.problems, [""; 0]);
    assert_eq!(description.needs.urls, ["http://id.test/token", "http://bank.test"]);
    assert_eq!(description.needs.secrets, ["key"]);
    assert!(description.needs.cache && description.reusable);
    let [hold, mail, other] = &description.operations[..] else { panic!("{description:?}") };
    assert_eq!(hold.idempotent, [Phase::Commit, Phase::Compensate]);
    assert_eq!((&mail.modes[..], mail.idempotent.len()), (&[Mode::Deferred][..], 0));
    assert_eq!((&other.name, &other.idempotent[..]), (&None, &[Phase::Compensate][..]));
}

#[test]
fn describe_names_each_invalid_setting() {
    for (settings, expected_prefix) in [
        (json!({"idempotent": null}), "idempotent: has no default"),
        (json!({"idempotent": "yes"}), "idempotent: invalid type"),
        (json!({"urll": ""}), "urll: unknown field"),
        (json!({"url": "bank.test"}), "url: must start with http"),
        (json!({"url": "http://me:pw@bank.test"}), "url: must not hold a user"),
        (json!({"headers": {"Host": "x"}}), "headers.Host: is set by the host"),
        (json!({"headers": {"Idempotency-Key": "x"}}), "headers.Idempotency-Key: is set for"),
        (json!({"headers": {"X": "a\nb"}}), "headers.X: must hold only"),
        (json!({"modes": ["tcc"]}), "modes[0]: unknown variant `tcc`"),
        (json!({"commit": {"method": "SEND"}}), "commit.method: unknown variant"),
        (json!({"commit": {"path": ".evil.test"}}), "commit.path: must start with"),
        (json!({"commit": {"path": "/{id}"}}), "commit.path: has no placeholder {id}"),
        (json!({"commit": {"path": "/{step"}}), "commit.path: has a `{`"),
        (json!({"commit": {"path": "/%{step}"}}), "commit.path: holds a `%`"),
        (json!({"commit": {"statuses": {"99": "retry"}}}), "commit.statuses.99: use a status"),
        (json!({"commit": {"statuses": {"504": "retry"}}}), "commit.statuses.504: a gateway"),
        (json!({"commit": {"statuses": {"502": "rejected"}}}), "commit.statuses.502: a gateway"),
        (json!({"commit": {"path": ""}, "compensate": {"path": ""}}), "compensate: has the same"),
        (json!({"operations": {"a b": {}}}), "operations.a b: use up to 64"),
        (
            json!({"operations": {"a": {"prepare": {"body": "output"}}}}),
            "operations.a.prepare: there",
        ),
    ] {
        let problems = create_harness(settings).describe().problems;
        assert!(
            problems.len() == 1 && problems[0].starts_with(expected_prefix),
            "{expected_prefix}: {problems:?}"
        );
    }
}
