//! Tests that every request gets a reply when the server has 256 MiB and 1,024 descriptors.

use std::cell::Cell;

use futures_util::{StreamExt, future::join_all, stream};

use crate::{
    fair_shares::{NOISY_TOKEN, assert_others_are_served, create_two_caller_directory},
    harness::{
        sockets::{connect_and_send, format_head, peek_status},
        *,
    },
};

const DATA_LIMIT: &str = "-d 262144";

/// Starts a server with 1,024 descriptors and the `ulimit` arguments in `memory_limit`.
async fn serve_with_limits(memory_limit: &'static str, config: &str) -> Server {
    let mut directory = create_two_caller_directory(config);
    directory.ulimits = vec![memory_limit, "-n 1024"];
    directory.start_server().await
}

/// Builds a saga of `step_count` steps, each with an input of `size` bytes that the bank echoes.
fn build_saga(step_count: usize, size: usize) -> String {
    let input = json!({ "input": "x".repeat(size) });
    let steps = (0..step_count)
        .map(|index| merge_json(build_step(&format!("s{index}"), "bank", "saga"), input.clone()));
    json!({ "timeout_seconds": 600, "steps": Vec::from_iter(steps) }).to_string()
}

#[tokio::test]
async fn requests_at_and_over_size_limits_get_replies_under_data_limit() {
    send_requests_at_and_over_size_limits(DATA_LIMIT).await;
}

#[tokio::test]
async fn requests_at_and_over_size_limits_get_replies_under_address_space_limit() {
    // The limit is 256 MiB plus 72 MiB for the mapped executable.
    send_requests_at_and_over_size_limits("-v 335872").await;
}

#[tokio::test]
async fn startup_under_too_low_memory_limit_fails_and_reports_minimum() {
    let directory = TestDirectory::new("");
    let mut shell = tokio::process::Command::from(directory.build_command("sh"));
    let line = "ulimit -d 131072 && exec \"$0\" serve --listen 127.0.0.1:0";
    let output =
        shell.args(["-c", line, &directory.binary]).kill_on_drop(true).output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_contains(String::from_utf8_lossy(&output.stderr), "raise it to 262144");
}

#[tokio::test]
async fn unread_reply_does_not_block_operator_reading_same_transaction() {
    let bank = MockBank::start(true).await;
    let server =
        serve_with_limits(DATA_LIMIT, &bank.format_participant("bank", "call_timeout = '60s'"))
            .await;
    let path = "/v1/transactions?wait_seconds=100";
    let created =
        server.with_token(NOISY_TOKEN).post(path, build_saga(8, 1_000_000)).await.expect_ok();
    let path = format!("/v1/transactions/{}", created["id"].as_str().unwrap());
    let unread_stream =
        connect_and_send(&server, &(format_head(&format!("GET {path}"), NOISY_TOKEN) + "\r\n"))
            .await;
    assert_eq!(peek_status(&unread_stream).await, 200);
    assert_eq!(
        server.get(&path).await.expect_ok()["steps"][7]["output"],
        created["steps"][7]["output"]
    );
}

/// Floods a server that runs under `memory_limit`, restarts it midway, and asserts that every
/// accepted transaction commits.
async fn send_requests_at_and_over_size_limits(memory_limit: &'static str) {
    let bank = MockBank::start(true).await;
    let mut server =
        serve_with_limits(memory_limit, &bank.format_participant("bank", "call_timeout = '60s'"))
            .await;
    let long_list = format!(r#"{{"locks":[{}""]}}"#, r#""","#.repeat(2_000_000));
    let bodies = [
        (build_saga(1, 1_000_000), 200),
        (build_saga(8, 1_040_000), 200),
        (build_saga(256, 100), 200),
        (build_saga(257, 100), 400),
        (build_saga(1, 1_100_000), 413),
        (build_saga(9, 1_000_000), 413),
        (long_list, 400),
    ];
    let bodies = bodies.map(|(body, status)| (bytes::Bytes::from(body), status));
    let accepted_count = Cell::new(0);
    for _ in 0..2 {
        let noisy_caller = server.with_token(NOISY_TOKEN);
        let send = async |number: usize| {
            let (body, expected) = &bodies[if number < 100 { 0 } else { number % bodies.len() }];
            let request = noisy_caller.build_request(reqwest::Method::POST, "/v1/transactions");
            let reply = ApiClient::try_send(request.body(body.clone())).await.expect("an answer");
            assert!([*expected, 429].contains(&reply.status), "{}", reply.text);
            accepted_count.update(|count| count + usize::from(reply.status == 200));
        };
        let flood = stream::iter(0..240).map(send).buffer_unordered(100).count();
        tokio::join!(flood, assert_others_are_served(&server));
        assert!(server.is_running());
        server.restart().await;
    }
    server.wait_until_none_open().await;
    assert_eq!(
        server.list_transaction_ids("state=committed").await.len(),
        accepted_count.get() + 2
    );
    // Without concurrent load, every request within the size limits is served.
    for (body, expected) in &bodies {
        let path = "/v1/transactions?wait_seconds=100";
        let reply = server.post(path, str::from_utf8(body).unwrap()).await;
        assert_eq!(reply.status, *expected, "{}", reply.text);
        assert!(reply.status != 200 || reply.json["state"] == "committed");
    }
}

#[tokio::test]
async fn watches_and_idle_connections_do_not_exhaust_descriptors() {
    let bank = MockBank::start(true).await;
    let server = serve_with_limits(DATA_LIMIT, &bank.format_participant("bank", "")).await;
    let mut connections = Vec::new();
    for line in ["GET /v1/events", "GET /v1/transactions"] {
        let request = format_head(line, NOISY_TOKEN) + "\r\n";
        let opened: Vec<_> =
            stream::iter(0..1024).then(|_| connect_and_send(&server, &request)).collect().await;
        let statuses = join_all(opened.iter().map(peek_status)).await;
        assert!(statuses.contains(&200) && statuses.contains(&429), "{statuses:?}");
        connections.extend(opened);
        assert_others_are_served(&server).await;
    }
    connections.extend(join_all((0..1024).map(|_| connect_and_send(&server, ""))).await);
    assert_others_are_served(&server).await;
}

#[tokio::test]
async fn oversized_transaction_is_quarantined_and_finishes_with_more_memory() {
    let bank = MockBank::start(true).await;
    let output = format!("\"{}\"", "x".repeat(1_000_000));
    bank.set_script(move |request| match &*request.transaction {
        "large" => MockAction::Respond(200, output.clone()),
        _ => MockAction::Normal,
    });
    let mut server =
        serve_with_limits(DATA_LIMIT, &bank.format_participant("bank", "call_timeout = '60s'"))
            .await;
    let build_parallel_step = |index| {
        merge_json(build_step(&format!("s{index}"), "bank", "saga"), json!({ "after": [] }))
    };
    let steps = Vec::from_iter((0..100).map(build_parallel_step));
    server
        .begin_transaction(json!({ "id": "large", "timeout_seconds": 600, "steps": steps }))
        .await;
    for _ in 0..2 {
        server.wait_until_health_contains("QUARANTINED").await;
        server.get("/v1/transactions/large").await.assert_error(500, "RECORD_TOO_LARGE");
        assert_others_are_served(&server).await;
        server.restart().await;
    }
    server.directory.ulimits.clear();
    server.restart().await;
    server.wait_until_none_open().await;
    assert_eq!(server.list_transaction_ids("state=committed").await.len(), 3);
}
