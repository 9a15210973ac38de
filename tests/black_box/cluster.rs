//! Several nodes on one database.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::harness::{
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    tcp_proxy::TcpProxy,
    *,
};

/// Builds a request with the saga steps `a` and `b`.
fn build_saga(id: &str) -> Value {
    json!({ "id": id, "steps": [build_step("a", "bank", "saga"), build_step("b", "bank", "saga")] })
}

/// Builds a request with one two-phase step, which holds `locks` until the caller decides.
fn build_two_phase(id: &str, locks: &[&str]) -> Value {
    json!({ "id": id, "locks": locks, "steps": [build_step("a", "bank", "two-phase")] })
}

test_on_databases!(any_node_serves_any_transaction);
async fn any_node_serves_any_transaction(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let [a, b, c] = start_nodes(db, &bank.format_participant("bank", "")).await;
    assert_eq!(a.run_transaction(build_two_phase("t", &[])).await["state"], "prepared");
    assert_eq!(b.run_transaction(build_two_phase("t", &[])).await["state"], "prepared");
    c.post("/v1/transactions", build_saga("t")).await.assert_error(409, "ID_CONFLICT");
    assert_eq!(b.send_decision("t", "commit").await.expect_ok()["state"], "committed");
    assert_eq!(a.get("/v1/transactions/t").await.expect_ok()["state"], "committed");
    a.send_decision("t", "rollback").await.assert_error(409, "DECISION_CONFLICT");
    assert_eq!(bank.list_effects("t", "a"), ["prepare", "commit"]);

    let ids: Vec<_> = (0..30).map(|index| format!("same-{index}")).collect();
    let duplicate_requests =
        ids.iter().flat_map(|id| [&a, &b, &c].map(|node| node.run_transaction(build_saga(id))));
    assert!(
        join_all(duplicate_requests)
            .await
            .iter()
            .all(|transaction| transaction["state"] == "committed")
    );
    let mut calls: Vec<_> = bank
        .list_requests()
        .into_iter()
        .map(|request| (request.transaction, request.path))
        .collect();
    calls.sort();
    assert!(calls.windows(2).all(|pair| pair[0] != pair[1]), "a call was made twice");

    b.reload_config(&bank.format_participant("bank", "park_after = 9")).await;
    wait_until("the new config shows", async || {
        a.directory.run_command(&["nodes"]).await.text.contains("do not all run the same config")
    })
    .await;
    assert_eq!(c.directory.run_command(&["nodes"]).await.text.matches("serving").count(), 3);
}

test_on_databases!(decision_is_forwarded_to_owner_with_call_in_flight);
async fn decision_is_forwarded_to_owner_with_call_in_flight(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    bank.set_action("/slow/prepare", MockAction::Block);
    let [owner, other] =
        start_nodes(db, &bank.format_participant("bank", "call_timeout = '1h'")).await;
    for id in ["yes", "no"] {
        let steps =
            [build_step("quick", "bank", "two-phase"), build_step("slow", "bank", "two-phase")];
        owner.begin_transaction(json!({ "id": id, "steps": steps })).await;
        other
            .wait_for_transaction(id, |transaction| transaction["steps"][0]["state"] == "prepared")
            .await;
    }
    let node_list = other.get("/v1/nodes").await.expect_ok()["nodes"].as_array().unwrap().clone();
    assert_eq!(node_list.iter().map(|node| node["owns"].as_i64().unwrap()).max(), Some(2));

    let rollback_reply =
        other.post("/v1/transactions/no/rollback?wait_seconds=0", "").await.expect_ok();
    assert_eq!(rollback_reply["state"], "rolling_back");
    assert_eq!(owner.get("/v1/transactions/no").await.expect_ok()["state"], "rolling_back");
    bank.wait_for_request("/quick/compensate").await;
    let release = async {
        owner
            .wait_for_transaction("yes", |transaction| {
                transaction.to_string().contains("commit_asked")
            })
            .await;
        bank.release();
    };
    let (committed, ()) = tokio::join!(other.send_decision("yes", "commit"), release);
    assert_eq!(committed.expect_ok()["state"], "committed");
    let transaction = other.wait_until_finished("no").await;
    assert!(!transaction.to_string().contains("INTERRUPTED"), "the owner's answer was lost");
    assert_eq!(bank.list_effects("no", "slow"), ["prepare", "compensate"]);
}

test_on_databases!(locks_are_granted_in_arrival_order_across_nodes);
async fn locks_are_granted_in_arrival_order_across_nodes(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let nodes: [_; 3] = start_nodes(db, &bank.format_participant("bank", "")).await;
    nodes[0].run_transaction(build_two_phase("first", &["k", "other"])).await;
    let ids: Vec<_> = (0..12).map(|index| format!("w{index}")).collect();
    for (id, node) in ids.iter().zip(nodes.iter().cycle()) {
        node.begin_transaction(merge_json(build_saga(id), json!({ "locks": ["k"] }))).await;
    }
    assert_eq!(
        nodes[1].run_transaction(build_two_phase("free", &["K", "k "])).await["state"],
        "prepared"
    );
    assert_contains(
        &nodes[2]
            .wait_for_transaction("w5", |transaction| transaction["waiting"].is_string())
            .await["waiting"],
        "first",
    );
    wait_until("the waiters have left memory", async || nodes[1].count_in_memory().await == 0)
        .await;
    nodes[2].send_decision("first", "commit").await.expect_ok();
    nodes[0].wait_until_finished("w11").await;
    let calls = bank
        .list_requests()
        .into_iter()
        .map(|request| request.transaction)
        .filter(|id| id.starts_with('w'));
    assert!(calls.eq(ids.iter().flat_map(|id| [id.clone(), id.clone()])));

    let contender_ids: Vec<_> = (0..60).map(|index| format!("r{index}")).collect();
    let race =
        contender_ids.iter().zip(nodes.iter().cycle()).enumerate().map(|(index, (id, node))| {
            node.run_transaction(merge_json(
                build_saga(id),
                json!({ "locks": if index % 2 == 0 { ["x", "y"] } else { ["y", "x"] } }),
            ))
        });
    assert!(join_all(race).await.iter().all(|transaction| transaction["state"] == "committed"));
    let mut calls: Vec<_> =
        bank.list_requests().into_iter().map(|request| request.transaction).collect();
    calls.retain(|id| id.starts_with('r'));
    assert!(calls.chunks(2).all(|pair| pair[0] == pair[1]), "two held the lock: {calls:?}");
}

test_on_databases!(orphaned_transaction_finishes_on_its_pinned_version);
async fn orphaned_transaction_finishes_on_its_pinned_version(db: &TestDatabase) {
    let old = MockBank::start(true).await;
    let new = MockBank::start(true).await;
    old.set_script(|request| {
        if request.step == "a" && request.repeat_count == 0 {
            MockAction::Block
        } else {
            MockAction::Normal
        }
    });
    let [mut original_owner] = start_nodes(db, &old.format_participant("bank", "")).await;
    let allow_both = format!("allow = ['{}', ", old.url);
    let [successor] =
        start_nodes(db, &new.format_participant("bank", "").replace("allow = [", &allow_both))
            .await;
    original_owner.begin_transaction(build_saga("t")).await;
    old.wait_for_request("/a/commit").await;
    original_owner.kill();
    assert_eq!(
        successor.get("/v1/transactions/t?wait_seconds=60").await.expect_ok()["state"],
        "committed"
    );
    assert_eq!((old.list_paths().len(), new.list_paths().len()), (3, 0));
    assert_contains(successor.directory.read_log(), "NODE_LOST");
    assert_eq!(successor.get("/v1/nodes").await.expect_ok()["nodes"].as_array().unwrap().len(), 1);
}

test_on_databases!(node_frozen_past_its_lease_starts_no_calls);
async fn node_frozen_past_its_lease_starts_no_calls(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| {
        if request.repeat_count == 0 && request.transaction == "t" && request.step == "a" {
            MockAction::Block
        } else {
            MockAction::Normal
        }
    });
    // The second transaction's call is stored, and waits on this node for a concurrency permit.
    let config = bank.format_participant("bank", "call_timeout = '1h'\nlimits.concurrency = 1");
    let [frozen, other] = start_nodes(db, &config).await;
    frozen.begin_transaction(build_saga("t")).await;
    bank.wait_for_request("/a/commit").await;
    frozen.begin_transaction(build_saga("queued")).await;
    frozen.send_signal(Signal::STOP);
    other.wait_until_none_open().await;

    let calls = bank.request_count();
    bank.release();
    frozen.send_signal(Signal::CONT);
    wait_until("the node is ready again", async || frozen.get("/ready").await.status == 200).await;
    wait_until("the node has released its transactions", async || {
        frozen.count_in_memory().await == 0
    })
    .await;
    assert_eq!(frozen.get("/v1/transactions/queued").await.expect_ok()["state"], "committed");
    assert_eq!(bank.request_count(), calls);
    assert_contains(frozen.directory.read_log(), "LEASE_LOST");
    assert_eq!(frozen.run_transaction(build_saga("later")).await["state"], "committed");
}

test_on_databases!(rolling_restart_fails_no_request_that_is_retried_once);
async fn rolling_restart_fails_no_request_that_is_retried_once(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    bank.set_script(|_| MockAction::Delay(Duration::from_millis(10)));
    let mut nodes: [_; 3] = start_nodes(db, &bank.format_participant("bank", "")).await;
    let apis = nodes.each_ref().map(|node| node.api.clone());
    let stop = tokio_util::sync::CancellationToken::new();
    let client = async |number: usize| {
        let mut ids = Vec::new();
        while !stop.is_cancelled() {
            let id = format!("t-{number}-{}", ids.len());
            let first = number + ids.len();
            let create =
                merge_json(build_two_phase(&id, &[]), json!({ "wait_seconds": 60 })).to_string();
            let commit = format!("/v1/transactions/{id}/commit");
            for (index, path, body) in
                [(first, "/v1/transactions", &*create), (first + 1, &commit, "")]
            {
                let reply =
                    apis[index % 3].try_post(path, body).await.filter(|reply| reply.status != 503);
                match reply {
                    Some(reply) => reply.expect_ok(),
                    None => apis[(index + 2) % 3].post(path, body).await.expect_ok(),
                };
            }
            ids.push(id);
        }
        ids
    };
    let rolling_restart = async {
        for node in &mut nodes {
            tokio::time::sleep(Duration::from_millis(700)).await;
            node.send_signal(Signal::TERM);
            assert!(node.wait_for_exit().await.success());
            node.restart().await;
        }
        stop.cancel();
    };
    let (ids, ()) = tokio::join!(join_all((0..6).map(client)), rolling_restart);
    nodes[0].wait_until_none_open().await;
    assert!(ids.concat().len() > 20);
    for id in ids.concat() {
        assert_eq!(bank.list_effects(&id, "a"), ["prepare", "commit"], "{id}");
    }
    assert!(
        bank.list_requests().iter().all(|request| !request.is_status),
        "a call was left in doubt"
    );
}

test_on_databases!(timers_due_during_partition_fire_after_reconnection);
async fn timers_due_during_partition_fire_after_reconnection(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let hook = MockBank::start(true).await;
    bank.set_script(|request| match (request.step.as_str(), request.repeat_count) {
        ("later", 0) => MockAction::RespondWithHeader(429, "retry-after", "5".into()),
        _ => MockAction::Normal,
    });
    let proxy = TcpProxy::start(&db.url).await;
    let config = bank.format_participant("bank", "") + &hook.format_webhook_sink("hook");
    let server = TestDirectory::new(&config).with_store(&proxy.url).start_server().await;
    server
        .run_transaction(merge_json(
            build_two_phase("overdue", &[]),
            json!({ "timeout_seconds": 5 }),
        ))
        .await;
    server
        .begin_transaction(
            json!({ "id": "put-off", "steps": [build_step("later", "bank", "deferred")] }),
        )
        .await;
    wait_until("both wait in the store", async || server.count_in_memory().await == 0).await;
    proxy.partition();
    tokio::time::sleep(Duration::from_millis(5500)).await;
    server.get("/ready").await.assert_error(503, "STORE_UNAVAILABLE");
    proxy.redirect_to(&db.url);

    // Send no API request, since one might load the transactions in place of their timers.
    wait_until("both have fired, and events flow again", async || {
        bank.list_effects("overdue", "a") == ["prepare", "compensate"]
            && bank.list_effects("put-off", "later") == ["commit"]
            && hook.list_events().iter().any(|event| event["state"] == "timeout")
    })
    .await;
}

test_on_databases!(backoff_ignores_database_time_zone);
async fn backoff_ignores_database_time_zone(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| {
        if request.repeat_count < 2 { MockAction::from_status(500) } else { MockAction::Normal }
    });
    let zone = match db.kind {
        DatabaseKind::Postgres => "options=-c%20TimeZone%3DAsia/Shanghai",
        _ => "timezone=%2B08:00",
    };
    let config = bank.format_participant("bank", "").replace("'5ms'", "'1s'");
    let server =
        TestDirectory::new(&config).with_store(&format!("{}?{zone}", db.url)).start_server().await;
    let started_at = std::time::Instant::now();
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_step("a", "bank", "deferred")] }))
        .await;
    wait_until("the commit is applied", async || bank.list_effects("t", "a") == ["commit"]).await;
    // The backoffs are 1 s and 2 s, and jitter shortens each by at most 20%.
    assert!(started_at.elapsed() > Duration::from_millis(2300), "{:?}", started_at.elapsed());
    assert_eq!(bank.request_count(), 3);
}

test_on_databases!(accepted_transactions_finish_when_two_of_three_nodes_restart);
async fn accepted_transactions_finish_when_two_of_three_nodes_restart(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    bank.set_action("/a/commit", MockAction::Block);
    let [mut a, mut b, c] =
        start_nodes(db, &bank.format_participant("bank", "call_timeout = '1h'")).await;
    let ids: Vec<_> = (0..12).map(|index| format!("t{index}")).collect();
    for (id, node) in ids.iter().zip([&a, &b, &c].into_iter().cycle()) {
        node.begin_transaction(build_saga(id)).await;
    }
    wait_until("each has a call in flight", async || bank.request_count() >= ids.len()).await;
    a.kill();
    b.kill();
    bank.release();
    tokio::join!(a.restart(), b.restart());
    c.wait_until_none_open().await;
    for node in [&a, &b, &c] {
        wait_until("the node is ready", async || node.get("/ready").await.status == 200).await;
        assert_eq!(node.list_transaction_ids("state=committed").await.len(), ids.len());
    }
    for id in &ids {
        assert_eq!(
            [bank.list_effects(id, "a"), bank.list_effects(id, "b")].concat(),
            ["commit"; 2],
            "{id}"
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn timed_out_statements_do_not_accumulate_on_the_server() {
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    let server = TestDirectory::new("").with_store(&db.url).start_server().await;
    let mut holder = db.connect().await;
    holder.query("BEGIN; SELECT FROM assent_nodes FOR UPDATE").await.unwrap();
    let mut watcher = db.connect().await;
    let waiters_sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    // The number of waiters varies, since a statement's timeout restarts when it is first in line.
    let queue = async || watcher.query(waiters_sql).await.ok().filter(|pids| pids.len() > 1);
    let queue = wait_for_value("a statement waits behind another", queue).await;
    let all_ended =
        async || watcher.query(waiters_sql).await.unwrap().iter().all(|pid| !queue.contains(pid));
    wait_until("those statements have ended", all_ended).await;
    drop((server, holder));
    db.remove().await;
}

test_on_databases!(node_starts_after_waiting_for_database_lock);
async fn node_starts_after_waiting_for_database_lock(db: &TestDatabase) {
    drop(start_nodes::<1>(db, "").await);
    let exclusive_lock = match db.kind {
        DatabaseKind::Postgres => "BEGIN; LOCK assent_installation",
        _ => "LOCK TABLES assent_installation WRITE",
    };
    for lock in [exclusive_lock, "BEGIN; SELECT id FROM assent_installation FOR UPDATE"] {
        let mut holder = db.connect().await;
        holder.query(lock).await.unwrap();
        let release_after_timeouts = async {
            tokio::time::sleep(Duration::from_secs(6)).await;
            holder.close().await;
        };
        let ([node], ()) = tokio::join!(start_nodes(db, ""), release_after_timeouts);
        wait_until("the node is ready", async || node.get("/ready").await.status == 200).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn node_waiting_for_migration_lock_stops_on_sigterm() {
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    drop(start_nodes::<1>(&db, "").await);
    let mut holder = db.connect().await;
    holder.query("BEGIN; LOCK assent_migrations").await.unwrap();
    let directory = TestDirectory::new("").with_store(&db.url);
    let mut command =
        tokio::process::Command::from(directory.build_command(env!("CARGO_BIN_EXE_assent")));
    let mut node = command.args(SERVE_ARGUMENTS).kill_on_drop(true).spawn().unwrap();
    let waiters_sql =
        "SELECT 1 FROM pg_locks WHERE relation = 'assent_migrations'::regclass AND NOT granted";
    wait_until("the node waits for the lock", async || !db.query(waiters_sql).await.is_empty())
        .await;
    let pid = rustix::process::Pid::from_raw(node.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert!(wait_for_value("the node exits", async || node.try_wait().unwrap()).await.success());
    db.remove().await;
}
