//! Tests adapters and participants written in other languages, which `.ci/run` builds.

use axum::response::IntoResponse;
use http::StatusCode;

use crate::harness::{stub::StubService, *};

const LANGUAGES: [&str; 5] = ["rust", "python", "js", "c", "go"];

/// Formats the TOML of participant `name`, which runs the prebuilt component `{name}.wasm`.
fn format_component_participant(name: &str, extra_config: &str) -> String {
    let path = get_foreign_path(&format!("{name}.wasm"));
    format!(
        "[participants.{name}]\nadapter = '{}'\nbackoff = '5ms'\n{extra_config}\n",
        path.display()
    )
}

/// Formats the TOML lines that point a participant at `url` and allow requests to it.
fn format_grants(url: &str) -> String {
    format!("allow = ['{url}']\nsettings = {{ url = '{url}' }}")
}

#[tokio::test]
#[ignore = "needs five toolchains: .ci/run installs them and sets ASSENT_TEST_FOREIGN"]
async fn transaction_commits_through_adapters_in_every_language() {
    let bank = MockBank::start(false).await;
    let grants = format_grants(&bank.url);
    let server =
        Server::start(&LANGUAGES.map(|name| format_component_participant(name, &grants)).concat())
            .await;
    bank.set_script(|received| match (received.phase.as_str(), received.is_status) {
        ("prepare", false) => MockAction::LoseReply,
        ("prepare", true) => {
            MockAction::Respond(200, r#"{"applied": true, "output": [10.50]}"#.into())
        }
        _ => MockAction::Normal,
    });
    let steps = LANGUAGES.map(|name| {
        format!(
            r#"{{"name": "{name}", "participant": "{name}", "operation": "pay", "input": [10.50]}}"#
        )
    });
    let request = format!(
        r#"{{"id": "t", "commit": "auto", "wait_seconds": 60, "steps": [{}]}}"#,
        steps.join(",")
    );
    let reply = server.post("/v1/transactions", request).await;
    assert_eq!(reply.text.matches("[10.50]").count(), 2 * LANGUAGES.len(), "{}", reply.text);
    assert_eq!(reply.expect_ok()["state"], "committed");
    for name in LANGUAGES {
        assert_eq!(bank.list_effects("t", name), ["prepare", "commit"]);
    }
}

/// Runs `adapter test` on the component of `language`, with a service that applies every request.
async fn run_adapter_test(language: &str) {
    let bank = MockBank::start(false).await;
    let directory =
        TestDirectory::new(&format_component_participant(language, &format_grants(&bank.url)));
    if ["rust", "python", "js"].contains(&language) {
        // A template runs under its own generated config.
        directory
            .run_command(&["adapter", "new", "--lang", language, language])
            .await
            .assert_exit(0, &[]);
        let config = std::fs::read_to_string(directory.path(language).join("assent.toml")).unwrap();
        let parsed: toml::Table = config.parse().unwrap();
        let adapter = directory.path(parsed["participants"][language]["adapter"].as_str().unwrap());
        std::fs::create_dir_all(adapter.parent().unwrap()).unwrap();
        std::fs::copy(get_foreign_path(&format!("{language}.wasm")), adapter).unwrap();
        directory.write_file("assent.toml", config.replace("http://127.0.0.1:9001", &bank.url));
    }
    let totals = format!("{}/totals", bank.url);
    let output = directory.run_command(&["adapter", "test", language, "--observe", &totals]).await;
    output.assert_exit(
        0,
        &["ok    commit, request 1, its reply is dropped", "Nothing that it declares"],
    );
    assert!(!output.text.contains("parks"), "{}", output.text);
}

#[tokio::test]
#[ignore = "needs five toolchains: .ci/run installs them and sets ASSENT_TEST_FOREIGN"]
async fn every_template_passes_adapter_test_against_non_idempotent_service() {
    for language in LANGUAGES {
        run_adapter_test(language).await;
    }
}

#[tokio::test]
#[ignore = "needs five toolchains: .ci/run installs them and sets ASSENT_TEST_FOREIGN"]
async fn every_template_treats_2xx_as_applied_unless_body_reports_failure() {
    const SUCCESSES: [(u16, &str); 4] = [
        (201, r#"{"id": 7, "error": null, "errors": [], "code": 0, "msg": ""}"#),
        (201, "Created"),
        (200, "\u{feff}{\"code\": \"A-1\"}"),
        (204, ""),
    ];
    const FAILURES: [(u16, &str); 5] = [
        (200, r#"{"error": ["UserError"]}"#),
        (200, r#"{"success": false}"#),
        (200, r#"{"code": 50001, "msg": "out of stock"}"#),
        (200, "<html>Sign in</html>"),
        (202, ""),
    ];
    let replies = [&SUCCESSES[..], &FAILURES].concat();
    let reply_count = replies.len();
    let shop = StubService::start(move |head, ledger| {
        if head.method != "POST" {
            return StatusCode::NOT_FOUND.into_response();
        }
        ledger.push(head.uri.path().into());
        let index: usize = head.uri.path().split('/').nth(1).unwrap().parse().unwrap();
        let (status, body) = replies[index];
        (StatusCode::from_u16(status).unwrap(), body).into_response()
    })
    .await;
    let grants = format_grants(&shop.url);
    let server =
        Server::start(&LANGUAGES.map(|name| format_component_participant(name, &grants)).concat())
            .await;
    for language in LANGUAGES {
        for index in 0..reply_count {
            let steps = [build_step(&index.to_string(), language, "saga")];
            let transaction = server.run_transaction(json!({ "steps": steps })).await;
            if index < SUCCESSES.len() {
                assert_eq!(transaction["state"], "committed", "{transaction}");
            } else {
                assert_eq!(
                    transaction["steps"][0]["parked_reason"], "CANNOT_TELL",
                    "{transaction}"
                );
            }
        }
    }
    assert_eq!(shop.list_records().len(), LANGUAGES.len() * reply_count);
}

#[tokio::test]
#[ignore = "needs jco: .ci/run installs it and sets ASSENT_TEST_FOREIGN"]
async fn javascript_adapter_can_fetch_within_allow_list_and_export_refinements() {
    let bank = MockBank::start(true).await;
    let other = MockBank::start(true).await;
    let server =
        Server::start(&format_component_participant("fetch", &format_grants(&bank.url))).await;
    bank.set_script(|request| match (request.path.as_str(), request.repeat_count) {
        ("/pay/prepare", 0) => MockAction::LoseReply,
        ("/fail/commit", _) => MockAction::from_status(500),
        _ => MockAction::Normal,
    });
    let pay = merge_json(build_step("pay", "fetch", "two-phase"), json!({ "input": [7] }));
    let transaction =
        server.run_transaction(json!({ "id": "t", "commit": "auto", "steps": [pay] })).await;
    assert_eq!(transaction["steps"][0]["commit_output"], json!([7]), "{transaction}");
    assert_eq!(bank.list_effects("t", "pay"), ["prepare", "commit"]);
    assert_contains(bank.list_requests()[0].headers["user-agent"].to_str().unwrap(), "assent/");

    let transaction = server
        .run_transaction(json!({ "id": "f", "steps": [build_step("fail", "fetch", "saga")] }))
        .await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    assert_eq!(bank.list_effects("f", "fail"), ["barrier"]);

    server.run_transaction(json!({ "id": "u", "steps": [pay] })).await;
    server.reload_config(&format_component_participant("fetch", &format_grants(&other.url))).await;
    let request_count = bank.request_count();
    server.post("/v1/transactions/u/commit?wait_seconds=0", "").await.expect_ok();
    server
        .wait_for_transaction("u", |view| view["history"].to_string().contains("is not granted"))
        .await;
    assert_eq!(bank.request_count(), request_count);
}

#[tokio::test]
#[ignore = "needs componentize-py: .ci/run installs it and sets ASSENT_TEST_FOREIGN"]
async fn wasi_guest_cannot_access_files_environment_or_sockets() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let server = Server::start(&format_component_participant(
        "sandbox-probe",
        &format!("allow = ['http://{address}']"),
    ))
    .await;
    let run_probe = async |id: &str| {
        let input = json!({ "input": { "port": address.port() } });
        server
            .run_transaction(
                json!({ "id": id, "steps": [merge_json(build_step(id, "sandbox-probe", "saga"), input)] }),
            )
            .await["steps"][0]
            .take()
    };
    assert_contains(&run_probe("files").await["last_error"], "No such file");
    assert_contains(&run_probe("socket").await["last_error"], "Permission denied");
    assert!(listener.accept().is_err());
    assert_eq!(run_probe("environment").await["output"], json!({}));
    run_probe("print").await;
    assert_contains(&server.get_transaction("print").await["history"], "port");
    assert!(!server.directory.read_log().contains("port"));
}

#[tokio::test]
#[ignore = "needs Go, DTM's client and PostgreSQL: .ci/run installs them and sets ASSENT_TEST_FOREIGN"]
async fn dtm_barrier_service_participates_unmodified() {
    let data = tempfile::tempdir().unwrap();
    let (_bank, url) = start_foreign_server("dtm-bank", &[data.path().to_str().unwrap()]).await;
    let server = Server::start(&format!(
        "[participants.bank]\nadapter = 'builtin:http'\nallow = ['{url}']\n[participants.bank.settings]\n\
         url = '{url}'\ndialect = 'dtm'\nidempotent = true\n\
         operations.out = {{ commit.path = '/out', compensate.path = '/out-undo' }}\n\
         operations.in = {{ commit.path = '/in', compensate.path = '/in-undo' }}\n\
         operations.hold = {{ prepare.path = '/try', commit.path = '/confirm', compensate.path = '/cancel' }}"
    ))
    .await;
    let build_transfer_step = |name, mode, account| {
        merge_json(
            build_step(name, "bank", mode),
            json!({ "input": { "account": account, "amount": 10, "drop_first_reply": true } }),
        )
    };
    for (payee, state) in [("b", "committed"), ("nobody", "rolled_back")] {
        let steps =
            [build_transfer_step("out", "saga", "a"), build_transfer_step("in", "saga", payee)];
        assert_eq!(server.run_transaction(json!({ "steps": steps })).await["state"], state);
    }
    for (verb, state) in [("commit", "committed"), ("rollback", "rolled_back")] {
        server
            .run_transaction(
                json!({ "id": verb, "steps": [build_transfer_step("hold", "two-phase", "a")] }),
            )
            .await;
        assert_eq!(server.send_decision(verb, verb).await.expect_ok()["state"], state);
    }
    let balances =
        reqwest::Client::builder().no_proxy().build().unwrap().get(format!("{url}/balances"));
    let expected =
        json!({ "a": { "balance": 80, "frozen": 0 }, "b": { "balance": 110, "frozen": 0 } });
    assert_eq!(ApiClient::try_send(balances).await.unwrap().json, expected);
}

#[tokio::test]
#[ignore = "needs Python's grpcio: .ci/run installs it and sets ASSENT_TEST_FOREIGN"]
async fn grpc_participant_applies_refuses_and_resolves() {
    let (_bank, url) = start_foreign_server("grpc-bank", &[]).await;
    let config = format!(
        "[participants.bank]\nadapter = 'builtin:grpc'\nallow = ['{url}']\nsettings = {{ url = '{url}', idempotent = false }}"
    );
    let server = Server::start(&config).await;
    let transaction = server.run_transaction(json!({ "commit": "auto", "steps": [build_step("hold", "bank", "two-phase"), build_step("lose", "bank", "saga")] })).await;
    assert_eq!(transaction["steps"][0]["commit_output"]["phase"], "commit");
    assert_eq!(transaction["steps"][1]["output"]["times_applied"], 1);
    let transaction = server
        .run_transaction(json!({ "steps": [build_step("pay", "bank", "saga"), build_step("refuse", "bank", "saga")] }))
        .await;
    assert_eq!(transaction["steps"][0]["state"], "compensated");
}

#[tokio::test]
#[ignore = "needs Java and Flowable: .ci/run installs them and sets ASSENT_TEST_FOREIGN"]
async fn flowable_engine_completes_one_task_per_approval() {
    let (_engine, url) = start_foreign_server("flowable", &[]).await;
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let process = json!({ "processDefinitionKey": "approval", "variables": [{ "name": "approvers", "type": "json", "value": ["ann", "ann", "bob"] }] });
    let start = async || {
        let request = http
            .post(format!("{url}/runtime/process-instances"))
            .header("content-type", "application/json");
        ApiClient::try_send(request.body(process.to_string())).await.unwrap().json["id"].take()
    };
    let server = Server::start(&format!(
        "[participants.bpm]\nadapter = 'builtin:flowable'\nallow = ['{url}']\nsettings = {{ url = '{url}' }}"
    ))
    .await;
    let input = json!({ "request_id": start().await });
    let approve = async |user: &str| {
        let steps = [merge_json(build_step("approve", "bpm", "pivot"), json!({ "input": input }))];
        server.run_transaction(json!({ "id": format!("by-{user}-{}", rand::random::<u32>()), "context": user, "steps": steps })).await
    };
    assert_eq!(approve("bob").await["state"], "rolled_back");
    let mut first_id = None;
    for (user, next_reviewers, is_finished) in
        [("ann", json!(["ann"]), false), ("ann", json!(["bob"]), false), ("bob", json!([]), true)]
    {
        let transaction = approve(user).await;
        let output = &transaction["steps"][0]["output"];
        assert_eq!(
            (&output["next_reviewers"], &output["finished"]),
            (&next_reviewers, &json!(is_finished)),
            "{transaction}"
        );
        first_id.get_or_insert(transaction["id"].as_str().unwrap().to_owned());
    }

    // Resolving the first approval after the process has ended must still report `finished: false`.
    let input = input.to_string();
    let resolve_arguments = [
        "adapter",
        "call",
        "bpm",
        "--resolve",
        "--mode",
        "pivot",
        "--operation",
        "approve",
        "--context",
        "ann",
        "--input",
        &input,
    ];
    let resolve_first_arguments =
        [&resolve_arguments[..], &["--id", first_id.as_deref().unwrap(), "--step", "approve"]]
            .concat();
    server
        .directory
        .run_command(&resolve_first_arguments)
        .await
        .assert_exit(0, &["applied  {", r#""finished":false"#]);
    server.directory.run_command(&resolve_arguments).await.assert_exit(3, &["not-applied"]);
}
