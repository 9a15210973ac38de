//! A caller that exhausts its share leaves capacity for other callers and for operators.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use assent_common::supervisor::{list_recent_panics, supervise};
use futures_util::{StreamExt, future::join_all, stream};

use crate::harness::{
    sockets::{connect_and_send, format_head, peek_status},
    *,
};

/// The token of the caller that generates the load.
pub const NOISY_TOKEN: &str = "the-token-of-the-noisy-caller";
/// The token of the caller that must still be served.
pub const QUIET_TOKEN: &str = "the-token-of-the-quiet-caller";

/// Creates a directory with `config` and the callers `noisy` and `quiet`, which may use `bank`.
pub fn create_two_caller_directory(config: &str) -> TestDirectory {
    let caller =
        |name| format!("[callers.{name}]\ntoken.env = '{name}'\nparticipants = ['bank']\n");
    let mut directory =
        TestDirectory::new(&format!("{config}{}{}", caller("noisy"), caller("quiet")));
    directory.env.extend([("noisy", NOISY_TOKEN.into()), ("quiet", QUIET_TOKEN.into())]);
    directory
}

/// Asserts that the quiet caller, the probes and an operator are served.
pub async fn assert_others_are_served(server: &Server) {
    let saga = json!({ "steps": [build_step("pay", "bank", "saga")] });
    assert_eq!(server.with_token(QUIET_TOKEN).run_transaction(saga).await["state"], "committed");
    for path in ["/live", "/health", "/metrics"] {
        let request = format_head(&format!("GET {path}"), ADMIN_TOKEN) + "\r\n";
        assert_eq!(peek_status(&connect_and_send(server, &request).await).await, 200, "{path}");
    }
    for subcommand in ["pause", "resume"] {
        server
            .directory
            .run_command_line(&format!("participant {subcommand} bank --reason test"))
            .await
            .assert_exit(0, &[]);
    }
}

#[tokio::test]
async fn slow_uploads_use_only_their_own_callers_share() {
    let bank = MockBank::start(true).await;
    let server =
        create_two_caller_directory(&bank.format_participant("bank", "")).start_server().await;
    let upload =
        format_head("POST /v1/transactions", NOISY_TOKEN) + "content-length: 8388608\r\n\r\n{";
    let uploads = join_all((0..40).map(|_| connect_and_send(&server, &upload))).await;
    let refusals = uploads.iter().map(|upload| Box::pin(peek_status(upload)));
    assert_eq!(futures_util::future::select_all(refusals).await.0, 429);
    assert_others_are_served(&server).await;
}

#[tokio::test]
async fn hanging_calls_use_only_their_own_callers_share_of_a_participant() {
    let bank = MockBank::start(true).await;
    bank.set_action("/hang/commit", MockAction::Block);
    let participant =
        bank.format_participant("bank", "call_timeout = '1h'\nlimits.concurrency = 16");
    let server = create_two_caller_directory(&format!("server.max_open = 40\n{participant}"))
        .start_server()
        .await;
    let noisy = server.with_token(NOISY_TOKEN);
    let message = json!({ "steps": [build_step("hang", "bank", "deferred")] });
    for _ in 0..30 {
        noisy.begin_transaction(message.clone()).await;
    }
    noisy.post("/v1/transactions", &message).await.assert_error(429, "HOST_FULL");
    wait_until("the noisy caller's calls are blocked", async || bank.request_count() == 12).await;
    assert_others_are_served(&server).await;
    assert_eq!(bank.request_count(), 13);
    bank.release();
    server.wait_until_none_open().await;
}

#[tokio::test]
async fn many_reads_of_a_large_transaction_stay_within_the_reply_budget() {
    let bank = MockBank::start(true).await;
    let output = format!("\"{}\"", "x".repeat(1_000_000));
    bank.set_script(move |_| MockAction::Respond(200, output.clone()));
    let mut server = Server::start(&bank.format_participant("bank", "call_timeout = '100s'")).await;
    let steps =
        Vec::from_iter((0..60).map(|number| build_step(&format!("s{number}"), "bank", "saga")));
    server
        .begin_transaction(json!({ "id": "large", "timeout_seconds": 300, "steps": steps }))
        .await;
    server.wait_until_none_open().await;
    server.restart().await;

    let peak_before = server.read_peak_memory_mib();
    let read = async |_| {
        let request = server.build_request(reqwest::Method::GET, "/v1/transactions/large");
        let mut response = request.send().await.unwrap();
        let mut size = 0;
        while let Some(chunk) = response.chunk().await.unwrap() {
            size += chunk.len();
        }
        assert!(response.status() == 429 || size > 60_000_000, "{response:?}");
        response.status()
    };
    let statuses: Vec<_> = stream::iter(0..16).map(read).buffer_unordered(16).collect().await;
    assert!(statuses.contains(&reqwest::StatusCode::OK));
    let growth_mib = server.read_peak_memory_mib() - peak_before;
    assert!(growth_mib < 320, "peak memory grew by {growth_mib} MiB");
    let transaction = server.get_transaction("large").await;
    assert_eq!(transaction["steps"][59]["output"].as_str().map(str::len), Some(1_000_000));
    assert_eq!(transaction["history"].as_array().unwrap().last().unwrap()["event"], "finished");
}

#[tokio::test(start_paused = true)]
async fn panicking_background_task_is_restarted_and_reported() {
    let start_count = AtomicUsize::new(0);
    supervise("example", || async { assert!(start_count.fetch_add(1, Relaxed) == 2, "injected") })
        .await;
    assert_eq!(start_count.into_inner(), 3);
    let problems = list_recent_panics();
    assert_eq!((&*problems[0].code, &*problems[0].subject), ("TASK_PANICKED", "example"));
}

#[tokio::test]
async fn concurrent_watches_each_receive_their_permitted_events() {
    let bank = MockBank::start(true).await;
    let server =
        create_two_caller_directory(&bank.format_participant("bank", "")).start_server().await;
    let mut watches = Vec::new();
    for token in [NOISY_TOKEN, QUIET_TOKEN, ADMIN_TOKEN] {
        let request = server.with_token(token).build_request(reqwest::Method::GET, "/v1/events");
        watches.push(request.send().await.unwrap());
    }
    for (id, token) in [("first", NOISY_TOKEN), ("second", QUIET_TOKEN), ("last", NOISY_TOKEN)] {
        server
            .with_token(token)
            .run_transaction(json!({ "id": id, "steps": [build_step("pay", "bank", "saga")] }))
            .await;
    }
    let expected = [["first", "last"].as_slice(), &["second"], &["first", "second", "last"]];
    for (mut watch, expected_ids) in watches.into_iter().zip(expected) {
        let mut text = String::new();
        while !text.contains(&format!("id: {}/", expected_ids.last().unwrap())) {
            text += str::from_utf8(&watch.chunk().await.unwrap().unwrap()).unwrap();
        }
        let seen_ids = ["first", "second", "last"]
            .into_iter()
            .filter(|id| text.contains(&format!("id: {id}/")));
        assert_eq!(Vec::from_iter(seen_ids), expected_ids);
    }
}
