//! Requests that must be refused, with the field named and nothing stored.

use reqwest::Method;

use crate::harness::{
    databases::{TestDatabase, test_on_databases},
    *,
};

#[tokio::test]
async fn invalid_request_names_its_field_and_stores_nothing() {
    let bank = MockBank::start(true).await;
    let saga_only_config =
        bank.format_participant_with_settings("narrow", "idempotent = true, modes = ['saga']", "");
    let server = Server::start(&(bank.format_participant("bank", "") + &saga_only_config)).await;
    let valid_step = || build_step("a", "bank", "saga");
    let with_step_fields = |overrides| json!({ "steps": [merge_json(valid_step(), overrides)] });
    let with_request_fields = |overrides| merge_json(with_step_fields(json!({})), overrides);
    let cases = [
        (json!([]), "body", "one JSON object"),
        (with_request_fields(json!({ "flow": "f" })), "steps", "the flow sets this"),
        (json!({ "flow": "f" }), "flow", "none is named"),
        (with_request_fields(json!({ "input": 1 })), "input", "for a flow"),
        (with_request_fields(json!({ "locks": [""] })), "locks", "1 to 256 bytes"),
        (with_step_fields(json!({ "when": "/input/a" })), "steps[0].when", "only a flow"),
        (json!({ "steps": [] }), "steps", "at least one"),
        (with_request_fields(json!({ "timeout": 5 })), "timeout", "unknown field"),
        (with_request_fields(json!({ "id": "../etc" })), "id", "ASCII letters"),
        (with_request_fields(json!({ "id": "x".repeat(129) })), "id", "1 to 128"),
        (with_request_fields(json!({ "commit": "yes" })), "commit", "`auto` or `manual`"),
        (with_request_fields(json!({ "timeout_seconds": 0 })), "timeout_seconds", "use 1 to"),
        (with_request_fields(json!({ "wait_seconds": -1 })), "wait_seconds", "use 0 to 300"),
        (with_step_fields(json!({ "inputs": 1 })), "steps[0].inputs", "unknown field"),
        (
            with_step_fields(json!({ "participant": "bnak" })),
            "steps[0].participant",
            "did you mean \"bank\"?",
        ),
        (with_step_fields(json!({ "mode": "xa" })), "steps[0].mode", "`two-phase`"),
        (
            with_step_fields(json!({ "participant": "narrow", "mode": "pivot" })),
            "steps[0].mode",
            "use saga",
        ),
        (
            with_step_fields(json!({ "operation": "../admin" })),
            "steps[0].operation",
            "ASCII letters",
        ),
        (with_step_fields(json!({ "after": ["a"] })), "steps[0].after", "a -> a"),
        (with_step_fields(json!({ "after": ["b"] })), "steps[0].after", "no step is named"),
        (with_step_fields(json!({ "when": "ok" })), "steps[0].when", "JSON Pointer"),
        (
            with_step_fields(json!({ "endpoint_url": "http://127.0.0.1:1" })),
            "steps[0].endpoint_url",
            "not granted",
        ),
        (json!({ "steps": [valid_step(), valid_step()] }), "steps[1].name", "rename one"),
        (
            json!({ "steps": [build_step("a", "bank", "pivot"), build_step("b", "bank", "pivot")] }),
            "steps[1].mode",
            "one pivot",
        ),
        (
            json!({ "steps": [merge_json(valid_step(), json!({ "after": ["b"] })), build_step("b", "bank", "deferred")] }),
            "steps[0].after",
            "cannot wait for it",
        ),
        (json!({ "steps": vec![valid_step(); 257] }), "steps", "at most 256"),
    ];
    for (request, field, expected) in cases {
        let reply = server.post("/v1/transactions", &request).await;
        reply.assert_error(400, "INVALID_REQUEST");
        assert_eq!(reply.json["error"]["details"]["field"], field, "{}", reply.text);
        assert_contains(reply.json["error"]["message"].as_str().unwrap(), expected);
    }
    let deeply_nested = format!(r#"{{"description": {}"#, "[".repeat(100_000));
    for malformed in
        [&b""[..], b"{\"steps\": [", b"\xff\xfe{\0}\0", b"{} {}", deeply_nested.as_bytes()]
    {
        let request =
            server.build_request(Method::POST, "/v1/transactions").body(malformed.to_vec());
        ApiClient::try_send(request).await.unwrap().assert_error(400, "INVALID_REQUEST");
    }
    for query in
        ["?state=done", "?cursor=x", "?limit=0", "?page=2", "/%ff", "/a%20b", "/a?wait_seconds=NaN"]
    {
        server.get(&format!("/v1/transactions{query}")).await.assert_error(400, "INVALID_REQUEST");
    }
    server.get("/v2/transactions").await.assert_error(404, "ROUTE_NOT_FOUND");
    server.get("/v1/reload").await.assert_error(405, "METHOD_NOT_ALLOWED");

    let build_large_request =
        |mebibytes: usize| with_step_fields(json!({ "input": "x".repeat(mebibytes << 20) }));
    for (size, field) in [(1, "steps[0].input"), (9, "body")] {
        let reply = server.post("/v1/transactions", build_large_request(size)).await;
        reply.assert_error(413, "TOO_LARGE");
        assert_eq!(reply.json["error"]["details"]["field"], field);
    }
    assert_eq!(server.get("/v1/transactions").await.expect_ok()["transactions"], json!([]));
    assert_eq!(bank.list_paths(), [""; 0]);
}

#[tokio::test]
async fn overloaded_host_returns_retry_after() {
    let bank = MockBank::start(true).await;
    let limits = "[server]\nmax_open = 2\nmax_open_bytes = '100KiB'\n";
    let server = Server::start(&(limits.to_owned() + &bank.format_participant("bank", ""))).await;
    let build_two_phase = |id: &str, size| json!({ "id": id, "steps": [merge_json(build_step("a", "bank", "two-phase"), json!({ "input": "x".repeat(size) }))] });
    server
        .post("/v1/transactions", build_two_phase("large", 200_000))
        .await
        .assert_error(429, "HOST_FULL");
    server.run_transaction(build_two_phase("a", 1)).await;
    server.run_transaction(build_two_phase("b", 1)).await;
    let refused = server.post("/v1/transactions", build_two_phase("c", 1)).await;
    refused.assert_error(429, "HOST_FULL");
    assert_eq!(refused.headers["retry-after"], "1");
    assert_eq!(server.run_transaction(build_two_phase("a", 1)).await["state"], "prepared");
    server.send_decision("a", "commit").await.expect_ok();
    wait_until("the host has capacity", async || {
        server.post("/v1/transactions", build_two_phase("c", 1)).await.status == 200
    })
    .await;
}

test_on_databases!(large_values_are_stored_or_truncated_and_transactions_finish, Sqlite);
async fn large_values_are_stored_or_truncated_and_transactions_finish(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let config =
        bank.format_participant("bank", "") + &format_faulty_participant("bad", "park_after = 1");
    let mut server = TestDirectory::new(&config).with_store(&db.url).start_server().await;

    let id = "i".repeat(128);
    let input = json!("x".repeat((1 << 20) - 2));
    let steps =
        [merge_json(build_step(&"s".repeat(64), "bank", "saga"), json!({ "input": input }))];
    assert_eq!(
        server.run_transaction(json!({ "id": id, "steps": steps })).await["state"],
        "committed"
    );

    // The adapter refuses an input that is not an object, and quotes all of it in the error.
    let steps =
        [merge_json(build_step("secret", "bad", "saga"), json!({ "input": "错".repeat(100_000) }))];
    assert_eq!(
        server.run_transaction(json!({ "id": "wordy", "steps": steps })).await["state"],
        "rolled_back"
    );

    let huge = server
        .run_transaction(json!({ "id": "huge", "steps": [build_step("huge", "bad", "saga")] }))
        .await;
    assert_eq!(huge["steps"][0]["last_error"]["code"], "BAD_OUTPUT");
    server.send_decision("huge", "rollback").await.expect_ok();
    assert_eq!(server.wait_until_finished("huge").await["state"], "rolled_back");

    server.restart().await;
    assert!(server.get_transaction(&id).await["steps"][0]["output"] == input);
    let with_long_error = server.get_transaction("wordy").await;
    let message = with_long_error["steps"][0]["last_error"]["message"].as_str().unwrap();
    assert!(message.len() < 4200, "{} bytes", message.len());
    assert_contains(message, "错 [cut from 300");
    assert_eq!(server.list_transaction_ids("").await, ["huge", "wordy", id.as_str()]);
    server.wait_until_none_open().await;
}

/// Returns `object` with `null` for each other property of the OpenAPI schema `name`. Asserts
/// that the schema allows each `null`.
fn fill_with_nulls(openapi: &Value, name: &str, mut object: Value) -> Value {
    let schema = &openapi["components"]["schemas"][name];
    for (field, property) in schema["properties"].as_object().unwrap() {
        if object.get(field).is_none() {
            let is_typed = ["type", "anyOf", "$ref"].iter().any(|key| property.get(key).is_some());
            assert!(!is_typed || property.to_string().contains("\"null\""), "{field}: {property}");
            object[field] = Value::Null;
        }
    }
    object
}

#[tokio::test]
async fn null_in_optional_field_equals_omitted() {
    let bank = MockBank::start(true).await;
    let flow = "[[flows.pay.steps]]\nparticipant = 'bank'\nmode = 'saga'";
    let server = Server::start(&bank.format_participant("bank", flow)).await;
    let openapi = server.get("/openapi.json").await.expect_ok();
    let fill = |name, object| fill_with_nulls(&openapi, name, object);

    let plain_step = json!({ "participant": "bank" });
    let steps = [fill("Step", plain_step.clone())];
    server.begin_transaction(fill("Create", json!({ "id": "t", "steps": steps }))).await;
    assert_eq!(
        server.run_transaction(json!({ "id": "t", "steps": [plain_step] })).await["state"],
        "prepared"
    );
    server.post("/v1/transactions/t/commit", "{}").await.expect_ok();
    assert_eq!(bank.list_effects("t", "step-1"), ["prepare", "commit"]);
    assert_eq!(bank.list_requests()[0].body, "{}");

    server.begin_transaction(fill("Create", json!({ "id": "f", "flow": "pay" }))).await;
    server.wait_until_finished("f").await;
    assert_eq!(bank.list_effects("f", "step-1"), ["commit"]);

    let repair = json!({ "action": "retry", "parked": true, "reason": "a test" });
    server.post("/v1/repairs", fill("RepairRequest", repair)).await.expect_ok();
    let without_reason = fill("PauseRequest", json!({ "participant": "bank" }));
    assert_contains(server.post("/v1/participants/pause", without_reason).await.text, "say why");
}
