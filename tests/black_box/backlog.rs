//! Work for a participant that is down waits in the store, and drains without overloading it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::harness::{
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    *,
};

/// Creates `count` messages for `participant`, each with an input of `size` bytes.
async fn create_messages(server: &Server, participant: &str, count: usize, size: usize) {
    let create = |number| {
        let message = merge_json(
            build_step("send", participant, "deferred"),
            json!({ "input": "x".repeat(size) }),
        );
        server.begin_transaction(
            json!({ "id": format!("{participant}-{size}-{number}"), "steps": [message] }),
        )
    };
    stream::iter(0..count).map(create).buffer_unordered(16).count().await;
}

/// Waits until every transaction has left memory for the store's queues.
async fn wait_until_queued(server: &Server) {
    wait_until("nothing is in memory", async || server.count_in_memory().await == 0).await;
}

test_on_databases!(backlog_survives_restart_and_drains_after_recovery, Sqlite);
async fn backlog_survives_restart_and_drains_after_recovery(db: &TestDatabase) {
    let down = MockBank::start(true).await;
    let healthy = MockBank::start(true).await;
    down.set_script(|_| MockAction::from_status(503));
    let config = down.format_participant("down", "breaker.probe_within = '1s'")
        + &healthy.format_participant("healthy", "");
    let directory = TestDirectory::new(&config);
    let mut server =
        if db.kind == DatabaseKind::Sqlite { directory } else { directory.with_store(&db.url) }
            .start_server()
            .await;
    create_messages(&server, "down", 600, 10).await;
    create_messages(&server, "down", 10, 500_000).await;
    server.restart().await;
    server.wait_until_health_contains("BREAKER_OPEN").await;
    wait_until_queued(&server).await;

    let request_count = down.request_count();
    let started_at = Instant::now();
    let unconfirmed = json!({ "id": "t", "timeout_seconds": 3, "steps": [build_step("hold", "healthy", "two-phase")] });
    server.begin_transaction(unconfirmed).await;
    assert_eq!(server.wait_until_finished("t").await["state"], "timeout");
    let max_probes = 10 + 5 * started_at.elapsed().as_secs() as usize;
    assert!(down.request_count() - request_count <= max_probes, "more than probes were sent");
    let health = server.get("/health").await.json;
    assert_eq!(health["transactions"], json!({ "open": 610, "parked": 0, "quarantined": 0 }));
    assert_contains(&health["problems"][0]["detail"], "queued for it: 6");

    assert_contains(&server.get_transaction("down-10-599").await["waiting"], "down keeps failing");

    down.set_script(|_| MockAction::Normal);
    server.wait_until_none_open().await;
    for (count, size) in [(600, 10), (10, 500_000)] {
        for id in (0..count).map(|number| format!("down-{size}-{number}")) {
            assert_eq!(down.list_effects(&id, "send"), ["commit"], "{id}");
        }
    }
}

#[tokio::test]
async fn backlog_drains_within_participant_capacity() {
    const CAPACITY: usize = 16;
    const SERVICE_TIME: Duration = Duration::from_millis(50);
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server
        .directory
        .run_command_line("participant pause bank --reason outage")
        .await
        .assert_exit(0, &[]);
    create_messages(&server, "bank", 1000, 10).await;
    wait_until_queued(&server).await;

    let overload_count = Arc::new(AtomicUsize::new(0));
    let counter = overload_count.clone();
    let start_times = Mutex::new(Vec::<Instant>::new());
    bank.set_script(move |_| {
        let mut start_times = start_times.lock();
        start_times.retain(|time| time.elapsed() < SERVICE_TIME);
        if start_times.len() == CAPACITY {
            counter.fetch_add(1, Relaxed);
            return MockAction::from_status(503);
        }
        start_times.push(Instant::now());
        MockAction::Delay(SERVICE_TIME)
    });
    server
        .directory
        .run_command_line("participant resume bank --reason restored")
        .await
        .assert_exit(0, &[]);
    server.wait_until_none_open().await;
    let overload_count = overload_count.load(Relaxed);
    assert!(overload_count < 300, "{overload_count} requests exceeded the participant's capacity");
}

#[tokio::test]
async fn transaction_queued_for_two_participants_resumes_with_either() {
    for (resumed, paused) in [("first", "second"), ("second", "first")] {
        let bank = MockBank::start(true).await;
        let config = bank.format_participant("first", "") + &bank.format_participant("second", "");
        let server = Server::start(&config).await;
        for name in [resumed, paused] {
            server
                .directory
                .run_command_line(&format!("participant pause {name} --reason outage"))
                .await
                .assert_exit(0, &[]);
        }
        let steps = [resumed, paused]
            .map(|name| merge_json(build_step(name, name, "deferred"), json!({ "after": [] })));
        server.begin_transaction(json!({ "id": "t", "steps": steps })).await;
        wait_until_queued(&server).await;
        server
            .directory
            .run_command_line(&format!("participant resume {resumed} --reason restored"))
            .await
            .assert_exit(0, &[]);
        wait_until("the resumed participant's step has run", async || {
            bank.list_effects("t", resumed) == ["commit"]
        })
        .await;
        sleep(Duration::from_millis(300)).await;
        assert_eq!(bank.request_count(), 1);
    }
}

#[tokio::test]
async fn queued_transaction_times_out_without_calls() {
    let bank = MockBank::start(false).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server
        .directory
        .run_command_line("participant pause bank --reason outage")
        .await
        .assert_exit(0, &[]);
    create_messages(&server, "bank", 200, 10).await;
    let saga = json!({ "timeout_seconds": 2, "steps": [build_step("pay", "bank", "saga")] });
    let transaction = server.run_transaction(saga).await;
    assert_eq!(
        (&transaction["state"], &transaction["steps"][0]["state"]),
        (&json!("timeout"), &json!("cancelled"))
    );
    assert_eq!(bank.request_count(), 0);
}
