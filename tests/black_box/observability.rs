//! Tests logs, traces, alerts and the runbook, and the API through third-party tools.

use std::{collections::BTreeSet, fs, path::Path};

use assent_simulators::{Sap, Secret};
use futures_util::{StreamExt, stream};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use reqwest::Method;

use crate::harness::{
    services::{ExternalService, get_installed_path},
    *,
};

/// Runs `program`, a path under `ASSENT_TEST_SERVICES`, in `directory` and captures its output.
async fn run_tool(directory: &TestDirectory, program: &str, arguments: &[&str]) -> CommandOutput {
    let mut command =
        tokio::process::Command::from(directory.build_command(get_installed_path(program)));
    let output = command.args(arguments).output().await.unwrap();
    CommandOutput {
        code: output.status.code(),
        text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    }
}

#[tokio::test]
async fn trace_propagates_from_caller_to_participant_and_log() {
    let bank = MockBank::start(true).await;
    let collector = MockBank::start(true).await;
    bank.set_script(|received| {
        if received.repeat_count == 0 && received.phase == "commit" {
            MockAction::from_status(429)
        } else {
            MockAction::Normal
        }
    });
    collector.set_script(|_| MockAction::Respond(200, String::new()));
    let mut directory = TestDirectory::new(&format!(
        "{}[traces]\nendpoint = '{}/v1/traces'",
        bank.format_participant("bank", ""),
        collector.url
    ));
    directory
        .env
        .extend([("ASSENT_LOG", "debug".into()), ("OTEL_BSP_SCHEDULE_DELAY", "50".into())]);
    let server = directory.start_server().await;
    let trace_id = "4bf92f3577b34da6a3ce929d0e0e4736";
    let caller_span_id = "00f067aa0ba902b7";
    for sampled in [0, 1] {
        let body = json!({ "commit": "auto", "wait_seconds": 60, "steps": [build_step("a", "bank", "two-phase")] });
        let request = server.build_request(Method::POST, "/v1/transactions").body(body.to_string());
        ApiClient::try_send(
            request.header("traceparent", format!("00-{trace_id}-{caller_span_id}-0{sampled}")),
        )
        .await
        .unwrap()
        .expect_ok();
    }
    let spans = wait_for_value("the trace is exported", async || {
        let exports = collector
            .list_requests()
            .into_iter()
            .map(|request| ExportTraceServiceRequest::decode(request.bytes).unwrap());
        let spans = exports
            .flat_map(|export| export.resource_spans)
            .flat_map(|resource| resource.scope_spans)
            .flat_map(|scope| scope.spans);
        Some(spans.collect::<Vec<_>>())
            .filter(|spans| spans.iter().any(|span| span.name == "transaction"))
    });
    let spans = spans.await;
    assert!(spans.iter().map(|span| &span.name).eq([
        "start",
        "prepare bank",
        "commit bank",
        "commit bank",
        "transaction"
    ]));
    assert_eq!(hex::encode(&spans[4].parent_span_id), caller_span_id);
    assert!(spans[..4].iter().all(|span| span.parent_span_id == spans[4].span_id));
    for (span, received) in spans[1..4].iter().zip(&bank.list_requests()[3..]) {
        let header =
            format!("00-{}-{}-01", hex::encode(&span.trace_id), hex::encode(&span.span_id));
        assert!(received.headers["traceparent"] == header && header.contains(trace_id));
    }
    assert_contains(format!("{:?}", spans[3].attributes[3]), "IntValue(1)");

    let lines: Vec<Value> = server
        .directory
        .read_log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let line =
        lines.iter().find(|entry| entry["span_id"] == hex::encode(&spans[2].span_id)).unwrap();
    for key in [
        "timestamp",
        "level",
        "service",
        "host",
        "trace_id",
        "transaction",
        "operation",
        "cause",
        "duration_ms",
    ] {
        assert!(!line[key].is_null(), "{line} has no {key}");
    }
}

/// The source text that precedes the code of a log line or of a health problem.
const CODE_PREFIXES: [&str; 4] =
    ["code = \"", "HealthIndicator::new(\"", "Problem::new(\"", "add_problem(\""];

/// Concatenates the `.rs` files under `directory`, recursively. Symbolic links are skipped.
fn read_rust_sources(directory: &Path) -> String {
    let mut source = String::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let path = entry.path();
        let file_type = entry.file_type().unwrap();
        if file_type.is_dir() {
            source += &read_rust_sources(&path);
        } else if file_type.is_file() && path.extension().is_some_and(|extension| extension == "rs")
        {
            source += &fs::read_to_string(path).unwrap();
        }
    }
    source
}

/// Returns the identifier that follows each occurrence of `prefix` in `text`.
fn find_identifiers_after<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(prefix).skip(1).filter_map(|rest| {
        rest.split(|character: char| !character.is_alphanumeric() && character != '_').next()
    })
}

#[tokio::test]
async fn runbook_documents_every_code_and_alert() {
    let runbook = read_project_file("docs/runbook.md");
    let source = read_rust_sources(concat!(env!("CARGO_MANIFEST_DIR"), "/host").as_ref());
    // rustfmt moves the first argument of a long call to its own line.
    let source = String::from_iter(source.lines().map(str::trim));
    let mut codes = BTreeSet::new();
    for prefix in CODE_PREFIXES {
        assert!(
            source.contains(prefix),
            "{prefix:?} matches nothing in host/; update CODE_PREFIXES"
        );
        codes.extend(find_identifiers_after(&source, prefix));
    }
    codes.extend(assent_api::Code::ALL.iter().map(|code| code.name()));
    assert!(codes.contains("SINK_DOWN") && codes.contains("PARKED"));
    codes.retain(|code| !runbook.contains(&format!("\n| `{code}` |")));
    assert_eq!(codes, BTreeSet::new());
    for alert in find_identifiers_after(&read_project_file("deploy/alerts.yml"), "alert: ") {
        assert_contains(&runbook, &format!("\n### {alert}\n"));
    }
    let directory = TestDirectory::new("");
    directory.run_command_line("completions bash").await.assert_exit(0, &["mark-not-applied"]);
}

#[tokio::test]
#[ignore = "needs Prometheus: set ASSENT_TEST_SERVICES, as .ci/run does"]
async fn runbook_commands_resolve_closed_posting_period_alert() {
    let sap = Sap::start(Default::default()).await;
    let webhook = MockBank::start(true).await;
    let monitor = "[callers.prometheus]\ntoken.env = 'HOOK'\nrole = 'monitor'\n";
    let mut directory = TestDirectory::new(
        &(sap.participant_toml("sap", Secret::Env("SAP"))
            + &webhook.format_webhook_sink("hook")
            + monitor),
    );
    directory.env.insert("SAP", Sap::PASSWORD.into());
    let server = directory.start_server().await;
    let directory = &server.directory;
    let prometheus =
        ExternalService::start_prometheus(&server.address(), &server.directory.env["HOOK"]).await;
    let query_prometheus = async |query: &str| {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.get(format!("http://{}/api/v1/query", prometheus.address));
        ApiClient::try_send(request.query(&[("query", query)])).await.unwrap()
    };
    let is_alert_firing = async || {
        query_prometheus("ALERTS{alertname='AssentParked',alertstate='firing'}")
            .await
            .text
            .contains("AssentParked")
    };
    wait_until("Prometheus has scraped the server", async || {
        query_prometheus("assent_nodes").await.text.contains("assent_nodes")
    })
    .await;
    assert!(!is_alert_firing().await);

    sap.set_period_closed(true);
    let post_voucher = async |reference: usize| {
        let items =
            json!([{ "gl_account": "61008000", "debit": 5 }, { "creditor": "E0042", "credit": 5 }]);
        let post = merge_json(
            build_step("post", "sap", "deferred"),
            json!({ "input": { "reference": reference, "items": items } }),
        );
        assert_eq!(server.run_transaction(json!({ "steps": [post] })).await["parked"], true);
    };
    stream::iter(0..500).for_each_concurrent(32, post_voucher).await;
    wait_until("the alert fires", is_alert_firing).await;
    assert!(sap.documents().is_empty());

    let runbook = read_project_file("docs/runbook.md");
    let entry = runbook.split("### ").find(|entry| entry.starts_with("AssentParked")).unwrap();
    let commands: Vec<_> = entry.lines().filter_map(|line| line.strip_prefix("assent ")).collect();
    directory
        .run_command_line(commands[0])
        .await
        .assert_exit(3, &["500 at step post of sap", "Posting period is not open"]);
    sap.set_period_closed(false);
    directory.run_command_line(commands[1]).await.assert_exit(0, &["500 repaired"]);
    server.wait_until_none_open().await;
    let references: BTreeSet<_> =
        sap.documents().into_iter().map(|document| document.reference).collect();
    assert_eq!((references.len(), sap.documents().len()), (500, 500));
    wait_until("the alert ends", async || !is_alert_firing().await).await;

    // `assent_problem` has no series on a healthy server, so query the last five minutes.
    let rules = read_project_file("deploy/alerts.yml");
    let dashboard = read_project_file("deploy/dashboard.json");
    for name in find_identifiers_after(&(rules + &dashboard), "assent_").collect::<BTreeSet<_>>() {
        assert_contains(query_prometheus(&format!("assent_{name}[5m]")).await.text, "values");
    }
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            query_prometheus(&target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"))
                .await
                .expect_ok();
        }
    }
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts.test.yml");
    run_tool(directory, "bin/promtool", &["test", "rules", tests])
        .await
        .assert_exit(0, &["SUCCESS"]);
}

#[tokio::test]
#[ignore = "needs grpcurl: set ASSENT_TEST_SERVICES, as .ci/run does"]
async fn grpcurl_calls_services_through_reflection() {
    let server = Server::start(&MockBank::start(true).await.format_participant("bank", "")).await;
    let address = server.address();
    let token = format!("authorization: Bearer {ADMIN_TOKEN}");
    let run_grpcurl = async |options: &[&str], target| {
        run_tool(
            &server.directory,
            "bin/grpcurl",
            &[&["-plaintext"], options, &[&address, target]].concat(),
        )
        .await
    };
    run_grpcurl(&[], "list").await.assert_exit(1, &["Unauthenticated"]);
    run_grpcurl(&["-H", &token], "list")
        .await
        .assert_exit(0, &["transaction.v1.TransactionService", "OperatorService"]);
    let create_body = r#"{"transaction_id": "t", "wait_seconds": 60, "participants": [{"service_name": "bank", "mode": "MODE_SAGA"}]}"#;
    for (body, method, expected) in [
        (create_body, "transaction.v1.TransactionService/CreateTransaction", "STATE_COMMITTED"),
        (
            r#"{"transaction_id": "t"}"#,
            "transaction.v1.TransactionService/WatchTransactions",
            "t/5",
        ),
        ("{}", "assent.operator.v1.OperatorService/GetHealth", "\"ok\""),
        ("{}", "grpc.health.v1.Health/Check", "\"SERVING\""),
    ] {
        run_grpcurl(&["-H", &token, "-d", body], method).await.assert_exit(0, &[expected]);
    }
}

#[tokio::test]
#[ignore = "needs schemathesis: set ASSENT_TEST_SERVICES, as .ci/run does"]
async fn schemathesis_finds_no_server_error_or_schema_mismatch() {
    let bank = MockBank::start(false).await;
    let webhook = MockBank::start(true).await;
    bank.set_action("/b/commit", MockAction::from_status(422));
    let server = Server::start(
        &(bank.format_participant("bank", "") + &webhook.format_webhook_sink("hook")),
    )
    .await;
    server.run_transaction(json!({ "id": "t", "steps": [build_step("a", "bank", "saga"), build_step("b", "bank", "deferred")] })).await;
    // Schemathesis cannot guess an existing id. A request that matches the schema may still be
    // rejected for an unknown participant, so the acceptance check is disabled.
    let settings =
        "[parameters]\nid = 't'\nsink = 'hook'\n[checks]\npositive_data_acceptance.enabled = false";
    server.directory.write_file("schemathesis.toml", settings);
    let document = format!("http://{}/openapi.json", server.address());
    let token = format!("Authorization: Bearer {ADMIN_TOKEN}");
    // A watch never ends, and a hold makes the other operations answer 503.
    let options = "--seed 1 --max-examples 25 --phases coverage,fuzzing --exclude-operation-id WatchTransactions \
                   --exclude-operation-id HoldStore";
    let arguments: Vec<_> =
        ["run", &document, "-H", &token].into_iter().chain(options.split(' ')).collect();
    run_tool(&server.directory, "python/bin/schemathesis", &arguments)
        .await
        .assert_exit(0, &["Tested: 2"]);
}
