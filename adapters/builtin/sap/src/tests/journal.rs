use std::time::Duration;

use assent_adapter::testing::{self, Reply};
use assent_adapter::{Call, Json, Mode, Outcome, Phase, Resolution, Value, json};

use super::{build_results_body, create_harness, unwrap_output, unwrap_refusal};

/// The key of the step in `testing::call`. Documents in SAP hold such keys, so it is pinned.
const OWNER: &str = ":4N9WDX7VTEX90RBXW4W";
const OTHER_OWNER: &str = ":0000000000000000000";
const ITEMS: &str = r#""items": [{"creditor": "V1", "credit": "10.5"},
    {"gl_account": 6100, "debit": 10.50, "cost_center": "C1"}]"#;

/// Builds a saga commit of `post` whose input has the JSON members `fields` and `ITEMS`.
fn build_post_call(fields: &str) -> Call {
    testing::call(Mode::Saga, Phase::Commit, "post", &format!("{{{fields} {ITEMS}}}"))
}

/// Builds a `post` call with the shared reference `EXP-7`.
fn build_shared_post_call() -> Call {
    build_post_call(r#""reference": "EXP-7","#)
}

/// Builds the compensation of `call`, whose output names document 0100000001.
fn build_compensation_call(call: Call, created: bool) -> Call {
    let output = json!({"document": "0100000001", "fiscal_year": "2024", "created": created});
    Call { phase: Phase::Compensate, output: Some(Json::from(output)), ..call }
}

/// Builds a SOAP confirmation of document `number`, with one log item of `severity`.
fn build_confirmation(number: &str, severity: u8) -> String {
    format!(
        "<n:JournalEntryBulkCreateConfirmation xmlns:n='x'><AccountingDocument>{number}\
         </AccountingDocument><FiscalYear>2024</FiscalYear><Log><Item><TypeID>201(F5)</TypeID>\
         <SeverityCode>{severity}</SeverityCode><Note>a note</Note></Item></Log>\
         </n:JournalEntryBulkCreateConfirmation>"
    )
}

/// Builds a lookup row for a debit posted by `owner`, with the fields in `overrides` replaced.
fn build_line_item(owner: &str, overrides: Value) -> Value {
    let mut line = json!({
        "FiscalYear": "2024", "AccountingDocument": "100000001",
        "Reference1InDocumentHeader": "EXP-7", "PostingDate": "/Date(1706659200000)/",
        "Reference2InDocumentHeader": owner, "IsReversal": false, "IsReversed": false,
        "ReverseDocument": "", "DebitCreditCode": "S", "AmountInTransactionCurrency": "10.500",
        "TransactionCurrency": "CNY",
    });
    line.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    line
}

/// Returns the overrides that mark a lookup row as reversed.
fn build_reversed_fields() -> Value {
    json!({"IsReversed": true, "ReverseDocument": "100000002"})
}

#[test]
fn post_preserves_digits_and_text() {
    let sap = create_harness(json!({"client": 100}));
    sap.reply(200, build_confirmation("0100000001", 2));
    let posted = unwrap_output(sap.perform(&build_post_call(r#""text": "</a> & \"差旅\"","#)));
    assert_eq!((&posted["document"], &posted["reference"]), (&json!("0100000001"), &json!(OWNER)));

    let request = sap.requests().remove(0);
    assert!(request.url.ends_with("confi?sap-client=100"), "{}", request.url);
    let body = request.text();
    let xml = roxmltree::Document::parse(&body).unwrap();
    let texts = |name| -> Vec<_> {
        xml.descendants()
            .filter(|node| node.has_tag_name(name))
            .filter_map(|node| node.text())
            .collect()
    };
    assert_eq!(texts("DocumentHeaderText"), ["</a> & \"差旅\""]);
    assert_eq!(texts("AmountInTransactionCurrency"), ["10.50", "-10.5"]);
    assert_eq!(texts("PostingDate"), ["2024-03-01"]);
    assert_eq!(texts("TestDataIndicator"), [""; 0]);
}

#[test]
fn invalid_entry_is_refused_before_sending() {
    let sap = create_harness(json!({}));
    let pair = |debit: &str, credit: &str| {
        let input = format!(
            r#"{{"items": [{{"gl_account": 1, "debit": {debit}}},
                {{"gl_account": 2, "credit": {credit}}}]}}"#
        );
        testing::call(Mode::Saga, Phase::Commit, "post", &input)
    };
    for (call, expected) in [
        (build_post_call(r#""text": "abcdefghijklmnopqrstuvwxyz","#), "text: has 26 characters"),
        (build_post_call(r#""text": "a\u0000","#), "control character"),
        (build_post_call(r#""reference": "","#), "must not be empty"),
        (pair("1e2", "100"), "no exponent"),
        (pair("-1", "-1"), "above zero"),
        (pair("9007199254740993.01", "9007199254740993.02"), "differ"),
    ] {
        let reason = unwrap_refusal(sap.perform(&call));
        assert!(reason.contains(expected), "{reason}");
    }
    assert!(sap.requests().is_empty());
}

#[test]
fn post_is_refused_only_on_error_without_document() {
    let sap = create_harness(json!({}));
    for number in ["0000000000", " ", ""] {
        sap.reply(200, build_confirmation(number, 3));
        assert_eq!(unwrap_refusal(sap.perform(&build_post_call(""))), "201(F5) a note");
    }
    for (status, body) in [
        (200, build_confirmation("", 1)),
        (200, build_confirmation("0100000001", 3)),
        (200, "<html/>".into()),
        (500, "".into()),
    ] {
        assert!(matches!(
            sap.reply(status, body).perform(&build_post_call("")),
            Outcome::Unknown(_)
        ));
    }
    assert!(matches!(sap.lose_reply().perform(&build_post_call("")), Outcome::Unknown(_)));
    assert!(matches!(sap.reply(401, "").perform(&build_post_call("")), Outcome::Retry(_)));
}

#[test]
fn unknown_post_propagates_retry_after() {
    let sap = create_harness(json!({}));
    sap.reply_with(Reply::new(503, "").header("retry-after", "20"));
    assert!(matches!(sap.perform(&build_post_call("")), Outcome::Unknown(_)));
    assert_eq!(sap.get_refinements().retry_delay, Some(Duration::from_secs(20)));
}

#[test]
fn compensation_of_test_run_reverses_nothing() {
    let sap = create_harness(json!({}));
    let prepare = Call { mode: Mode::TwoPhase, phase: Phase::Prepare, ..build_post_call("") };
    assert!(matches!(
        sap.reply(200, build_results_body(&[])).lose_reply().perform(&prepare),
        Outcome::Retry(_)
    ));
    sap.reply(200, build_results_body(&[]));
    let checked = unwrap_output(sap.reply(200, build_confirmation("$", 1)).perform(&prepare));
    assert_eq!(checked["reference"], OWNER);
    assert!(sap.requests()[3].text().contains("<TestDataIndicator>true<"));
    let release = Call { phase: Phase::Compensate, output: Some(checked.into()), ..prepare };
    assert_eq!(unwrap_output(sap.perform(&release)), json!({"reversal": null}));
}

#[test]
fn similar_references_get_distinct_keys() {
    let sap = create_harness(json!({"reference_prefix": "E-"}));
    let key = |reference: &str| {
        sap.reply(200, build_results_body(&[build_line_item(":OTHER", json!({}))]));
        let posted =
            unwrap_output(sap.perform(&build_post_call(&format!(r#""reference": {reference},"#))));
        posted["reference"].as_str().unwrap().to_owned()
    };
    assert_eq!(key("17"), "E-17");
    let references =
        ["A", "a", "A ", "' or 1 eq 1", "12345678901234567890", "12345678901234567891"];
    let keys = std::collections::BTreeSet::from(
        references.map(|reference| key(&json!(reference).to_string())),
    );
    assert_eq!(keys.len(), references.len());
    assert!(keys.iter().all(|key| key.len() <= 20 && *key == key.to_uppercase()), "{keys:?}");
}

#[test]
fn document_of_other_step_is_adopted_and_not_reversed() {
    let sap = create_harness(json!({}));
    sap.reply(200, build_results_body(&[build_line_item(":OTHER", json!({}))]));
    assert_eq!(unwrap_output(sap.perform(&build_shared_post_call()))["created"], false);
    assert_eq!(
        unwrap_output(sap.perform(&build_compensation_call(build_shared_post_call(), false))),
        json!({"reversal": null})
    );
    assert_eq!(sap.requests().len(), 1);

    sap.reply(
        200,
        build_results_body(&[build_line_item(
            ":OTHER",
            json!({"AmountInTransactionCurrency": "10.51"}),
        )]),
    );
    assert!(unwrap_refusal(sap.perform(&build_shared_post_call())).contains("another amount"));
}

#[test]
fn post_ignores_reversed_document_and_its_reversal() {
    let sap = create_harness(json!({}));
    let reversal = json!({"AccountingDocument": "100000002", "IsReversal": true});
    sap.reply(
        200,
        build_results_body(&[
            build_line_item(":OTHER", build_reversed_fields()),
            build_line_item(":OTHER", reversal),
        ]),
    );
    sap.reply(200, build_confirmation("0100000003", 1));
    sap.reply(
        200,
        build_results_body(&[build_line_item(OWNER, json!({"AccountingDocument": "100000003"}))]),
    );
    assert_eq!(unwrap_output(sap.perform(&build_shared_post_call()))["document"], "0100000003");
}

#[test]
fn shared_post_is_unknown_until_visible_in_lookup() {
    let sap = create_harness(json!({}));
    sap.reply(200, build_results_body(&[]))
        .reply(200, build_confirmation("0100000001", 1))
        .reply(200, build_results_body(&[]));
    assert!(matches!(sap.perform(&build_shared_post_call()), Outcome::Unknown(_)));
    sap.reply(200, build_results_body(&[])).reply(200, build_results_body(&[]));
    assert!(matches!(sap.resolve(&build_shared_post_call()), Resolution::Retry(_)));
    sap.reply(200, build_results_body(&[build_line_item(OWNER, json!({}))]));
    assert!(matches!(sap.resolve(&build_shared_post_call()), Resolution::Applied(_)));
}

#[test]
fn resolve_is_applied_only_for_own_document() {
    let sap = create_harness(json!({}));
    let resolve = |found: &[Value]| {
        sap.reply(200, build_results_body(found)).resolve(&build_shared_post_call())
    };
    let others = || build_results_body(&[build_line_item(OTHER_OWNER, json!({}))]);
    sap.reply(200, others()).reply(200, others());
    assert_eq!(
        sap.resolve(&Call { mode: Mode::Deferred, ..build_shared_post_call() }),
        Resolution::NotApplied
    );
    let second = || json!({"AccountingDocument": "100000003"});
    assert!(matches!(
        resolve(&[
            build_line_item(OWNER, build_reversed_fields()),
            build_line_item(OWNER, second())
        ]),
        Resolution::Applied(_)
    ));
    for found in [
        vec![build_line_item(OWNER, build_reversed_fields())],
        vec![build_line_item(OWNER, json!({"AmountInTransactionCurrency": "10.51"}))],
        vec![build_line_item(OWNER, json!({})), build_line_item(OTHER_OWNER, second())],
    ] {
        assert!(matches!(resolve(&found), Resolution::CannotTell(_)), "{found:?}");
    }
    for (status, body) in [(404, ""), (200, "<html/>"), (200, "{}")] {
        assert!(matches!(
            sap.reply(status, body).resolve(&build_shared_post_call()),
            Resolution::Retry(_)
        ));
    }
}

#[test]
fn resolve_of_unrecorded_vote_after_restore_returns_cannot_tell() {
    let sap = create_harness(json!({}));
    let post = Call { attempt: 0, ..build_shared_post_call() };
    let test_run = Call { mode: Mode::TwoPhase, phase: Phase::Prepare, ..post.clone() };
    let others = || build_results_body(&[build_line_item(OTHER_OWNER, json!({}))]);
    sap.reply(200, others()).reply(200, others());
    assert!(matches!(sap.resolve(&post), Resolution::CannotTell(_)));
    assert!(matches!(
        sap.reply(200, build_results_body(&[])).resolve(&test_run),
        Resolution::CannotTell(_)
    ));

    sap.reply(200, build_results_body(&[build_line_item(OWNER, json!({}))]));
    assert!(matches!(sap.resolve(&test_run), Resolution::Applied(_)));
    sap.reply(200, build_results_body(&[build_line_item(OWNER, build_reversed_fields())]));
    assert!(matches!(sap.resolve(&post), Resolution::Applied(_)));
}

#[test]
fn resolve_with_cleared_references_returns_cannot_tell() {
    let sap = create_harness(json!({}));
    sap.reply(200, build_results_body(&[]))
        .reply(200, build_results_body(&[build_line_item("", json!({}))]));
    assert!(matches!(sap.resolve(&build_shared_post_call()), Resolution::CannotTell(_)));
    let filter = "CompanyCode eq '1010' and PostingDate ge datetime'2024-03-01T00:00:00' and \
        TransactionCurrency eq 'CNY' and AmountInTransactionCurrency eq 10.5M and \
        AccountingDocumentType eq 'SA'";
    let url = sap.requests().remove(1).url;
    assert!(url.ends_with(&assent_adapter::encode::component(filter)), "{url}");
}

#[test]
fn retry_after_reversal_posts_new_document() {
    let sap = create_harness(json!({}));
    sap.reply(200, build_results_body(&[build_line_item(OWNER, build_reversed_fields())]))
        .reply(200, build_confirmation("0100000003", 1));
    assert_eq!(
        unwrap_output(sap.perform(&Call { attempt: 2, ..build_post_call("") }))["document"],
        "0100000003"
    );
}

#[test]
fn resolve_of_compensation_without_reversal_is_not_applied() {
    let sap = create_harness(json!({}));
    let unattempted_call =
        Call { attempt: 0, ..build_compensation_call(build_shared_post_call(), false) };
    assert_eq!(sap.resolve(&unattempted_call), Resolution::NotApplied);
    for mode in [Mode::Saga, Mode::TwoPhase] {
        let call = Call { mode, output: None, ..unattempted_call.clone() };
        assert_eq!(sap.reply(200, build_results_body(&[])).resolve(&call), Resolution::NotApplied);
    }
    sap.reply(200, build_results_body(&[]));
    assert!(matches!(
        sap.resolve(&build_compensation_call(build_shared_post_call(), true)),
        Resolution::Retry(_)
    ));
}

#[test]
fn reversal_of_other_steps_document_is_refused() {
    let sap = create_harness(json!({}));
    sap.reply(200, build_results_body(&[build_line_item(OTHER_OWNER, json!({}))]));
    assert!(
        unwrap_refusal(sap.perform(&build_compensation_call(build_shared_post_call(), true)))
            .contains("another step posted")
    );
}

#[test]
fn refused_reversal_is_resent_with_alternative_reason() {
    let sap = create_harness(json!({"alternative_reversal_reason": "05"}));
    sap.reply(200, build_results_body(&[build_line_item(OWNER, json!({}))]))
        .reply(200, build_confirmation("", 3));
    sap.reply(200, build_confirmation("0100000002", 1));
    assert_eq!(
        unwrap_output(sap.perform(&build_compensation_call(build_post_call(""), true)))["reversal"],
        "0100000002"
    );
    let requests = sap.requests();
    let get_fields = |index: usize| {
        let body = requests[index].text();
        ["ReversalReason>", "PostingDate>", "<ID>"]
            .map(|name| body.split(name).nth(1).unwrap().split('<').next().unwrap().to_owned())
    };
    let first = get_fields(1);
    let second = get_fields(2);
    assert_eq!(first[..2], ["01", "2024-01-31"]);
    assert_eq!(second[..2], ["05", "2024-03-01"]);
    assert_ne!(first[2], second[2]);
}

#[test]
fn document_is_reversed_once() {
    let sap = create_harness(json!({}));
    let undo = build_compensation_call(build_post_call(r#""posting_date": "2024-01-31","#), true);
    let unreversed_rows = build_results_body(&[build_line_item(OWNER, json!({}))]);
    let reversed_rows = build_results_body(&[build_line_item(OWNER, build_reversed_fields())]);
    assert!(matches!(
        sap.reply(200, &*unreversed_rows).lose_reply().perform(&undo),
        Outcome::Unknown(_)
    ));
    let sent = sap.requests()[1].text();
    assert!(sent.contains(">010000000110102024<") && sent.contains("Date>2024-01-31<"), "{sent}");

    assert_eq!(sap.reply(200, unreversed_rows).resolve(&undo), Resolution::NotApplied);
    let done = json!({"reversal": "0100000002"});
    assert_eq!(sap.reply(200, &*reversed_rows).resolve(&undo), Resolution::applied(done.clone()));
    assert_eq!(
        unwrap_output(sap.reply(200, reversed_rows).perform(&Call { output: None, ..undo })),
        done
    );
}

#[test]
fn fuzzed_replies_never_allow_second_post() {
    let found = build_results_body(&[build_line_item(OWNER, json!({}))]);
    let posted = build_confirmation("0100000001", 2);
    let samples = [
        format!(
            "200 {}\n200 {posted}\n200 {found}",
            build_results_body(&[build_line_item(":OTHER", build_reversed_fields())])
        ),
        format!("200 {}\n200 {}", build_results_body(&[]), build_confirmation("", 3)),
        format!(
            "200 {found}\n200 {posted}\n200 {}",
            build_results_body(&[build_line_item(OWNER, build_reversed_fields())])
        ),
    ];
    let mut fuzzer = assent_fuzzer::Fuzzer::new(samples, 3000);
    while let Some(input) = fuzzer.next() {
        let replies = assent_fuzzer::parse_replies(&input);
        let create_scripted_harness = || {
            let sap = create_harness(json!({}));
            replies.iter().for_each(|(status, body)| _ = sap.reply(*status, *body));
            (0..4).for_each(|_| _ = sap.lose_reply());
            sap
        };
        for call in
            [build_shared_post_call(), build_compensation_call(build_shared_post_call(), true)]
        {
            let sap = create_scripted_harness();
            let outcome = sap.perform(&call);
            let post = sap.requests().iter().rposition(|sent| sent.method == "POST");
            let is_refusal = |(status, body): &(u16, &[u8])| {
                let body = String::from_utf8_lossy(body);
                let is_error = body.contains(">3<") || body.contains(">4<");
                *status != 200 || is_error && roxmltree::Document::parse(&body).is_ok()
            };
            if post.is_some_and(|index| !replies.get(index).is_some_and(is_refusal)) {
                assert!(
                    matches!(outcome, Outcome::Applied(_) | Outcome::Unknown(_)),
                    "{outcome:?}"
                );
            }
            if create_scripted_harness().resolve(&call) == Resolution::NotApplied {
                let lookup = String::from_utf8_lossy(replies[0].1);
                assert!(
                    replies[0].0 == 200 && (lookup.contains("results") || lookup.contains("value"))
                );
            }
            fuzzer.record_outcome(format!("{outcome:?}").replace('"', ""));
        }
    }
    fuzzer.assert_outcome_kinds(20);
}
