//! Mutated requests, configs, job rows and stored rows. `FUZZ=100` tries a hundred times as many.

use assent_api::proto::{CreateTransactionRequest, StepMode, StepNames, TransactionParticipant};
use assent_config::{Config, Document};
use assent_fuzzer::Fuzzer;
use http_body_util::BodyExt;
use prost::Message;
use reqwest::Method;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use crate::{
    grpc::create_channel,
    harness::{
        databases::{DatabaseKind, TestDatabase},
        *,
    },
};

const FLOW_CONFIG: &str = "
[flows.pay]
locks = ['claim:{/claim}']
[[flows.pay.steps]]
participant = 'bank'
mode = 'saga'
operation = 'echo'
when = '/input/go'
bind = { '/sum' = '/input/lines/0' }
";
const FLOW_INPUT: &str = r#"{"claim": "c-7", "go": true, "lines": [10.50, {"note": "\u00e9"}]}"#;

/// Returns a config with the faulty adapter as participant `bank`, and the flow `pay`.
fn format_config() -> String {
    format_faulty_participant("bank", "settings.reusable = true") + FLOW_CONFIG
}

/// Asserts that `server` still commits a transaction, and has logged no panic or broken invariant.
async fn assert_server_healthy(server: &Server) {
    let steps = [build_step("echo", "bank", "saga")];
    assert_eq!(server.run_transaction(json!({ "steps": steps })).await["state"], "committed");
    let log = server.directory.read_log();
    assert!(!log.contains("panicked") && !log.contains("invariant"));
}

#[tokio::test]
async fn json_request_is_accepted_or_rejected_with_reason() {
    let server = Server::start(&format_config()).await;
    let samples = [
        r#"{"commit": "auto", "timeout_seconds": 30, "locks": ["a"], "context": "ann", "steps": [
          {"name": "a", "participant": "bank", "mode": "saga", "operation": "echo", "input": {"go": true, "n": [10.50]}},
          {"name": "b", "participant": "bank", "mode": "pivot", "operation": "echo", "after": ["a"], "resource_id": "r",
           "bind": {"/x/0": "/steps/a/output/input/n", "/y": "/steps/a/output"}, "when": "/steps/a/output/input/go"}]}"#,
        r#"{"id": "same", "description": "d", "created_at": 1, "steps": [{"participant": "bank", "mode": "deferred", "operation": "refuse", "input": [{"a": "b"}]}]}"#,
        &format!(r#"{{"flow": "pay", "wait_seconds": 0.001, "input": {FLOW_INPUT}}}"#),
    ];
    let mut fuzzer = Fuzzer::new(samples, 2000);
    while let Some(body) = fuzzer.next() {
        let reply =
            ApiClient::try_send(server.build_request(Method::POST, "/v1/transactions").body(body));
        let reply = reply.await.expect("no response to the mutated request");
        let message = reply.json["error"]["message"].as_str();
        assert!(
            matches!((reply.status, message), (200, None) | (400 | 409 | 413, Some(_))),
            "{}",
            reply.text
        );
        fuzzer.record_outcome(message.unwrap_or("taken"));
    }
    fuzzer.assert_outcome_kinds(40);
    assert_server_healthy(&server).await;
}

#[tokio::test]
async fn grpc_request_is_accepted_or_rejected_with_reason() {
    let server = Server::start(&format_config()).await;
    let (client, origin) = create_channel(&server);
    let step = |name: &str| TransactionParticipant {
        name: name.into(),
        service_name: "bank".into(),
        operation: "echo".into(),
        mode: StepMode::ModeSaga.into(),
        input_json: FLOW_INPUT.into(),
        ..Default::default()
    };
    let second = TransactionParticipant {
        after: Some(StepNames { names: vec!["a".into()] }),
        bind: [("/x".into(), "/steps/a/output".into())].into(),
        ..step("b")
    };
    let participants = vec![step("a"), second];
    let locks = vec!["key".into()];
    let sample =
        CreateTransactionRequest { participants, locks, timeout_seconds: 30, ..Default::default() };
    let service = assent_api::proto::transaction_service_server::SERVICE_NAME;
    let mut fuzzer = Fuzzer::new([sample.encode_to_vec()], 1000);
    while let Some(message) = fuzzer.next() {
        let frame = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
        let request = http::Request::post(format!("{origin}{service}/CreateTransaction"))
            .header("authorization", format!("Bearer {ADMIN_TOKEN}"))
            .header("content-type", "application/grpc")
            .body(tonic::body::Body::new(axum::body::Body::from(frame)));
        let (head, body) = client.request(request.unwrap()).await.unwrap().into_parts();
        let trailers = body.collect().await.unwrap().trailers().cloned();
        let status = tonic::Status::from_header_map(&trailers.unwrap_or(head.headers)).unwrap();
        assert!(
            matches!(status.code(), tonic::Code::Ok | tonic::Code::InvalidArgument),
            "{status}"
        );
        fuzzer.record_outcome(status.message().rsplit(": ").next().unwrap());
    }
    fuzzer.assert_outcome_kinds(12);
    assert_server_healthy(&server).await;
}

#[test]
fn config_is_accepted_or_rejected_with_reason() {
    let pages = ["configuration", "events", "jobs", "operations", "security", "sql", "storage"];
    let mut samples = vec![read_project_file("examples/expense/assent.toml"), format_config()];
    for page in pages.map(|page| read_project_file(&format!("docs/{page}.md"))) {
        let blocks = page.split("```toml").skip(1);
        samples.extend(blocks.map(|block| block.split("```").next().unwrap().to_owned()));
    }
    let mut fuzzer = Fuzzer::new(samples, 5000);
    while let Some(text) = fuzzer.next() {
        let document = Document::new("assent.toml".as_ref(), &String::from_utf8_lossy(&text));
        let refusal = Config::parse(document).err().map(|error| error.to_string());
        assert!(
            refusal.as_ref().is_none_or(|error| error.starts_with("assent.toml")),
            "{refusal:?}"
        );
        fuzzer.record_outcome(refusal.unwrap_or_default());
    }
    fuzzer.assert_outcome_kinds(80);
}

#[tokio::test]
async fn every_job_row_reaches_a_final_status() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let jobs = "[databases.app]\nurl.env = 'APP'\n[jobs.app]\ndatabase = 'app'\nflows = ['pay']\nscan = '100ms'\n";
    let mut directory = TestDirectory::new(&(format_config() + jobs));
    directory.env.insert("APP", db.url.clone());
    db.query(
        &("PRAGMA journal_mode = WAL;".to_owned()
            + &directory.run_command_line("jobs schema --dialect sqlite").await.text),
    )
    .await;

    let mut rows = vec![
        "'pay', printf('%.*c', 2000000, 'x'), NULL, NULL, NULL".into(),
        "printf('%.*c', 2000000, 'x'), '', NULL, NULL, NULL".into(),
    ];
    for (number, line) in Fuzzer::new([format!("pay\n{FLOW_INPUT}\nann\n\njob-1")], 300).enumerate()
    {
        let mut fields = line.split(|byte| *byte == b'\n');
        // SQLite keeps whatever it is given: text that is not UTF-8, or bytes.
        let kind = if number % 4 == 0 { "BLOB" } else { "TEXT" };
        let cell =
            |_| format!("CAST(x'{}' AS {kind})", hex::encode(fields.next().unwrap_or_default()));
        rows.push([0; 5].map(cell).join(", "));
    }
    let insert_prefix =
        "INSERT INTO transaction_job (type, data, context, ordering_key, transaction_id)";
    db.query(&format!("{insert_prefix} VALUES ({})", rows.join("), ("))).await;
    // An invalid row blocks later rows with its ordering key, so make each key unique.
    db.query("UPDATE transaction_job SET ordering_key = ordering_key || id WHERE LENGTH(CAST(ordering_key AS BLOB)) > 0;
            UPDATE transaction_job SET ordering_key = NULL WHERE LENGTH(CAST(ordering_key AS BLOB)) = 0").await;

    let server = directory.start_server().await;
    let statuses = "SELECT DISTINCT status, error_message IS NULL FROM transaction_job WHERE status <> 'failed' ORDER BY 1";
    wait_until("every job has succeeded or has an error message", async || {
        db.query(statuses).await == ["invalid 0", "success 1"]
    })
    .await;
    assert_server_healthy(&server).await;
}

#[tokio::test]
async fn damaged_rows_do_not_block_intact_ones() {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(&(format_config() + &bank.format_participant("real", ""))).await;
    let columns =
        ["id", "caller", "state", "pins", "tail", "parts", "version", "created_at", "arrival"];
    let ids: Vec<_> =
        (0..8 * columns.len()).map(|index| format!("t{index}")).chain(["good".into()]).collect();
    for id in &ids {
        server.run_transaction(json!({ "id": id, "timeout_seconds": 600, "steps": [build_step("a", "real", "two-phase")] })).await;
    }
    server.kill();

    let path = server.directory.path("assent-data/assent.db");
    let mut store = SqliteConnection::connect(path.to_str().unwrap()).await.unwrap();
    for (id, column) in ids[..ids.len() - 1].iter().zip(columns.iter().cycle()) {
        let read = format!("SELECT CAST({column} AS BLOB) FROM assent_transactions WHERE id = ?");
        let original: Vec<u8> =
            sqlx::query_scalar(AssertSqlSafe(read)).bind(id).fetch_one(&mut store).await.unwrap();
        let mut mutations = Fuzzer::new([&original], 1000).filter(|input| *input != original);
        let damaged = mutations.nth(id[1..].parse().unwrap()).unwrap();
        let write = format!("UPDATE OR IGNORE assent_transactions SET {column} = ? WHERE id = ?");
        let write = sqlx::query(AssertSqlSafe(write));
        let text = String::from_utf8_lossy(&damaged);
        let write = match *column {
            "pins" | "tail" => write.bind(&damaged),
            "id" | "caller" | "state" => write.bind(&text),
            _ => write.bind(text.parse().unwrap_or(-(damaged.len() as i64))),
        };
        write.bind(id).execute(&mut store).await.unwrap();
    }
    let all_due = "UPDATE assent_transactions SET due_at = (id = 'good')";
    sqlx::query(all_due).execute(&mut store).await.unwrap();

    server.restart().await;
    let due = "SELECT COUNT(*) FROM assent_transactions WHERE due_at < 2 AND owner = 0";
    wait_until("every transaction is resumed or quarantined", async || {
        sqlx::query_scalar::<_, i64>(due).fetch_one(&mut store).await.unwrap() == 0
    })
    .await;
    assert_contains(server.directory.read_log(), "QUARANTINED");
    assert!(server.list_transaction_ids("").await.contains(&"good".into()));
    assert_eq!(server.send_decision("good", "commit").await.expect_ok()["state"], "committed");
    assert_server_healthy(&server).await;
}
