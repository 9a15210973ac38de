//! Tests size limits, slow connections and overload, with bounds on memory growth and time.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::harness::{sockets::connect_and_send, *};

/// Long, because other tests share the machine. Quadratic work would still take hours.
const WORK_TIMEOUT: Duration = Duration::from_secs(120);

/// Awaits `work`, and asserts that it finishes within `WORK_TIMEOUT` and raises the peak memory of
/// `server` by at most `max_growth_mib`.
async fn run_within_limits<T>(
    server: &Server,
    max_growth_mib: u64,
    work: impl Future<Output = T>,
) -> T {
    let initial_peak_mib = server.read_peak_memory_mib();
    let result = timeout(WORK_TIMEOUT, work).await.expect("the work exceeded WORK_TIMEOUT");
    let growth_mib = server.read_peak_memory_mib() - initial_peak_mib;
    assert!(
        growth_mib <= max_growth_mib,
        "peak memory grew by {growth_mib} MiB; the limit is {max_growth_mib} MiB"
    );
    result
}

/// Builds a request for a one-step saga, with `extra_fields` merged into the step.
fn build_saga(extra_fields: Value) -> Value {
    json!({ "steps": [merge_json(build_step("a", "bank", "saga"), extra_fields)] })
}

#[tokio::test]
async fn requests_at_size_limits_use_bounded_memory_and_time() {
    let server = Server::start(&format_faulty_participant("bank", "call_timeout = '100s'")).await;
    let build_echo_step = |name: &str, extra_fields| {
        merge_json(
            build_step(name, "bank", "saga"),
            merge_json(json!({ "operation": "echo" }), extra_fields),
        )
    };
    let nest_deeply = |inner: Value| (0..27).fold(inner, |inner, _| json!({ "k": inner }));
    let path = "/k".repeat(27);
    let filler = "x".repeat(900_000);

    let bind =
        (0..64).map(|index| (format!("{path}/{index}"), format!("/steps/a/output/input{path}/n")));
    let large = nest_deeply(json!({ "n": 1, "filler": filler }));
    let deeply_bound_steps = [
        build_echo_step("a", json!({ "input": large })),
        build_echo_step("b", json!({ "input": large, "bind": bind.collect::<Value>() })),
    ];
    let names: Vec<_> = (0..256).map(|index| format!("s{index}")).collect();
    let fully_ordered_steps =
        (0..256).map(|index| build_echo_step(&names[index], json!({ "after": names[..index] })));
    let locks: Vec<_> = (0..64).map(|index| format!("{index:0256}")).collect();
    let repeated_key = json!({ "steps": [
        build_echo_step("a", json!({ "input": filler })),
        build_echo_step("b", json!({ "input": "HERE", "bind": { "/k": "/steps/a/output/input" } })),
    ] });
    let keys = format!("{{{}}}", vec![r#""k":0"#; 150_000].join(","));
    let nested = "[".repeat(500_000) + &"]".repeat(500_000);
    let short_items = format!("[{}]", vec!["0"; 500_000].join(","));
    let bound_in_array = json!({ "id": "array", "steps": [
        build_echo_step("a", json!({ "input": "HERE" })),
        build_echo_step("b", json!({ "input": "HERE", "bind": { "/499999": "/steps/a/output/input/7" } })),
    ] });
    let bound_in_array = bound_in_array.to_string().replace(r#""HERE""#, &short_items);
    // Warm up: the first call creates an instance, whose memory must not count against a request.
    server.run_transaction(json!({ "steps": [build_echo_step("a", json!({}))] })).await;
    for body in [
        bound_in_array.clone(),
        // A repeated request with different whitespace is compared in canonical form.
        bound_in_array.replace("[0,", "[ 0,"),
        json!({ "steps": deeply_bound_steps }).to_string(),
        json!({ "steps": fully_ordered_steps.collect::<Vec<_>>(), "locks": locks }).to_string(),
        repeated_key.to_string().replace(r#""HERE""#, &keys),
        json!({ "steps": [build_echo_step("a", json!({ "input": "HERE" }))] })
            .to_string()
            .replace(r#""HERE""#, &nested),
    ] {
        let reply =
            run_within_limits(&server, 48, server.post("/v1/transactions?wait_seconds=120", body))
                .await;
        assert_contains(String::from_iter(reply.text.chars().take(200)), r#""state":"committed""#);
    }
}

#[tokio::test]
async fn oversized_json_requests_are_rejected_early() {
    let server = Server::start(&format_faulty_participant("bank", "")).await;
    let repeat_item = |item: &str| vec![item; (2 << 20) / (item.len() + 1)].join(",");
    let pairs: Vec<_> = (0..150_000).map(|index| format!(r#""/{index}":"""#)).collect();
    let format_step_with_member =
        |member: String| format!(r#""steps":[{{"participant":"bank",{member}}}]"#);
    for (members, status, expected) in [
        (format!(r#""locks":[{}]"#, repeat_item(r#""""#)), 400, "locks: name at most 64 keys"),
        (
            format_step_with_member(format!(r#""after":[{}]"#, repeat_item(r#""""#))),
            400,
            "steps[0].after: list at most",
        ),
        (
            format_step_with_member(format!(r#""bind":{{{}}}"#, pairs.join(","))),
            400,
            "steps[0].bind: bind at most",
        ),
        (
            format!(r#""steps":[{}]"#, repeat_item(r#"{"participant":""}"#)),
            400,
            "at most 256 steps",
        ),
        (format!(r#""flow":"{}""#, repeat_item("x")), 400, "flow: use 1 to 64"),
        (format!(r#""description":"{}""#, "x".repeat(40 << 20)), 413, "body: a request has"),
        (
            format_step_with_member(format!(r#""when":"{}""#, repeat_item("/"))),
            413,
            "steps[0].when: the value has",
        ),
        (
            format_step_with_member(format!(r#""input":[{}]"#, repeat_item("0"))),
            413,
            "steps[0].input: the value has",
        ),
    ] {
        let body = format!(r#"{{"id":"t",{members}}}"#);
        let replies = run_within_limits(
            &server,
            40,
            join_all((0..4).map(|_| server.post("/v1/transactions", &body))),
        );
        for reply in replies.await {
            assert_eq!(reply.status, status, "{}", reply.text);
            assert!(reply.text.len() < 1000, "{}", &reply.text[..200]);
            assert_contains(reply.text, expected);
        }
    }
}

#[tokio::test]
async fn oversized_grpc_requests_are_rejected_early() {
    use assent_api::proto::{
        CreateTransactionRequest, StepNames, TransactionParticipant,
        transaction_service_client::TransactionServiceClient,
    };
    let server = Server::start(&format_faulty_participant("bank", "")).await;
    let (http, origin) = crate::grpc::create_channel(&server);
    let client = TransactionServiceClient::with_origin(http, origin);
    let build_with_steps =
        |participants| CreateTransactionRequest { participants, ..Default::default() };
    let build_with_second_step =
        |step| build_with_steps(vec![TransactionParticipant::default(), step]);
    let names = vec![String::new(); 1 << 20];
    let after = Some(StepNames { names: names.clone() });
    let bind = (0..150_000).map(|index| (format!("/{index}"), String::new())).collect();
    for (request, expected) in [
        (CreateTransactionRequest { locks: names, ..Default::default() }, "locks: name at most 64"),
        (
            build_with_second_step(TransactionParticipant { after, ..Default::default() }),
            "participants[1].after: list at most 256",
        ),
        (
            build_with_second_step(TransactionParticipant { bind, ..Default::default() }),
            "participants[1].bind: bind at most 64",
        ),
        (build_with_steps(vec![TransactionParticipant::default(); 200_000]), "at most 256 steps"),
    ] {
        let send = async |_| {
            client
                .clone()
                .create_transaction(crate::grpc::build_authorized_request(request.clone()))
                .await
        };
        for reply in run_within_limits(&server, 40, join_all((0..4).map(send))).await {
            let status = reply.unwrap_err();
            assert_eq!(status.code(), tonic::Code::InvalidArgument);
            assert_contains(status.message(), expected);
        }
    }
}

#[tokio::test]
async fn stalled_unauthenticated_connections_are_evicted() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let list_request =
        format!("GET /v1/transactions HTTP/1.1\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n\r\n");
    let mut authenticated_stream = connect_and_send(&server, &list_request).await;
    let partial_request = format!("GET /live HTTP/1.1\r\nx: {}", "x".repeat(100_000));
    let prefixes = ["", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &partial_request];
    let mut unauthenticated_streams = Vec::new();
    run_within_limits(&server, 150, async {
        for prefix in prefixes.iter().cycle().take(3000) {
            unauthenticated_streams.push(connect_and_send(&server, prefix).await);
        }
        assert_eq!(server.run_transaction(build_saga(json!({}))).await["state"], "committed");
    })
    .await;

    let is_closed = async |stream: &mut TcpStream| {
        timeout(Duration::from_secs(1), stream.read_to_end(&mut Vec::new())).await.is_ok()
    };
    let closed = join_all(unauthenticated_streams.iter_mut().map(is_closed)).await;
    assert!(closed.iter().filter(|was_closed| **was_closed).count() >= 3000 - 1024);
    assert!(
        !is_closed(&mut authenticated_stream).await,
        "an idle authenticated connection was evicted"
    );
}

#[tokio::test]
async fn callers_that_stop_reading_or_sending_use_bounded_memory() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "call_timeout = '100s'")).await;
    let build_large_step = |index| {
        merge_json(
            build_step(&format!("s{index}"), "bank", "saga"),
            json!({ "input": "x".repeat(1_000_000) }),
        )
    };
    server
        .run_transaction(
            json!({ "id": "large", "steps": (0..8).map(build_large_step).collect::<Vec<_>>() }),
        )
        .await;
    let format_head = |line| format!("{line} HTTP/1.1\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n");
    let request_with_unread_reply = format_head("GET /v1/transactions/large") + "\r\n";
    let request_with_partial_body = format_head("POST /v1/transactions")
        + "content-length: 8000000\r\n\r\n"
        + &" ".repeat(7_000_000);

    let mut streams = Vec::new();
    run_within_limits(&server, 450, async {
        for _ in 0..100 {
            streams.push(connect_and_send(&server, &request_with_unread_reply).await);
        }
        let is_refused = async |stream: &TcpStream| {
            let mut start = [0; 2048];
            let length = stream.peek(&mut start).await.unwrap_or(0);
            let start = String::from_utf8_lossy(&start[..length]);
            start.starts_with("HTTP/1.1 429") && start.contains("HOST_FULL")
        };
        assert!(join_all(streams.iter().map(is_refused)).await.contains(&true));
        assert_eq!(server.run_transaction(build_saga(json!({}))).await["state"], "committed");
    })
    .await;
    run_within_limits(&server, 450, async {
        for _ in 0..100 {
            streams.push(connect_and_send(&server, &request_with_partial_body).await);
        }
        server.get("/ready").await.expect_ok();
    })
    .await;
    wait_until("the stalled connections have timed out", async || {
        sleep(Duration::from_secs(1)).await;
        server.get("/v1/transactions/large").await.status == 200
    })
    .await;
}

#[tokio::test]
async fn tenfold_overload_is_shed_and_accepted_transactions_commit() {
    let bank = MockBank::start(true).await;
    let config =
        "server.max_open = 50\n".to_owned() + &bank.format_participant("bank", "limits.rate = 20");
    let server = Server::start(&config).await;
    let accepted_count = Cell::new(0);
    let shed_count = Cell::new(0);
    let started_at = Instant::now();
    let run_caller = async |_| {
        while started_at.elapsed() < Duration::from_secs(3)
            || shed_count.get() < 10 * accepted_count.get()
        {
            let reply = server.post("/v1/transactions", build_saga(json!({}))).await;
            if reply.status == 200 {
                accepted_count.update(|count| count + 1);
            } else {
                reply.assert_error(429, "HOST_FULL");
                shed_count.update(|count| count + 1);
            }
        }
    };
    run_within_limits(&server, 100, async {
        tokio::join!(join_all((0..100).map(run_caller)), async {
            server.get("/ready").await.expect_ok()
        });
        server.wait_until_none_open().await;
    })
    .await;
    assert_eq!(server.list_transaction_ids("state=committed").await.len(), accepted_count.get());
    assert_eq!(bank.request_count(), accepted_count.get());
}
