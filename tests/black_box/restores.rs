//! Tests stores that are restored from a backup or copied, verified against the bank's ledger.

use std::time::Duration;

use crate::harness::{
    backups::{assert_is_held, back_up_store, create_node_directory, restore_store},
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    *,
};

fn build_saga(id: &str) -> Value {
    json!({ "id": id, "timeout_seconds": 600, "steps": [build_step("pay", "bank", "saga")] })
}

/// Builds a saga that waits for the caller's commit, which makes no participant call.
fn build_manual_saga(id: &str, timeout_seconds: u32) -> Value {
    merge_json(build_saga(id), json!({ "commit": "manual", "timeout_seconds": timeout_seconds }))
}

/// Makes `bank` reply 429 to everything except status requests.
fn make_bank_busy(bank: &MockBank) {
    bank.set_script(|request| {
        if request.is_status { MockAction::Normal } else { MockAction::from_status(429) }
    });
}

/// Waits until the first step of transaction `id` is parked with `DECISION_LOST`.
async fn wait_until_decision_is_lost(server: &Server, id: &str) {
    server
        .wait_for_transaction(id, |view| view["steps"][0]["parked_reason"] == "DECISION_LOST")
        .await;
}

test_on_databases!(restored_store_repeats_no_effect_and_reverts_no_commit, Sqlite);
async fn restored_store_repeats_no_effect_and_reverts_no_commit(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    let mut server = create_node_directory(db, &bank).start_server().await;
    server.run_transaction(build_manual_saga("prepared", 15)).await;
    make_bank_busy(&bank);
    server.begin_transaction(build_saga("retrying")).await;
    back_up_store(db, &server).await;
    bank.set_script(|_| MockAction::Normal);
    assert_eq!(server.send_decision("prepared", "commit").await.expect_ok()["state"], "committed");
    assert_eq!(server.wait_until_finished("retrying").await["state"], "committed");
    assert_eq!(server.run_transaction(build_saga("lost")).await["state"], "committed");

    restore_store(db, &mut server).await;
    let assert_each_is_paid_once = || {
        for id in ["prepared", "retrying", "lost"] {
            assert_eq!(bank.list_effects(id, "pay"), ["commit"], "{id}");
        }
    };
    // Wait past the deadline of the transaction `prepared`.
    tokio::time::sleep(Duration::from_secs(15)).await;
    assert_each_is_paid_once();
    assert_is_held(&server, &bank).await;
    server.send_decision("prepared", "rollback").await.assert_error(503, "STORE_HELD");
    let directory = &server.directory;
    directory
        .run_command_line("store end-recovery --reason early")
        .await
        .assert_exit(1, &["reconcile` first"]);
    directory
        .run_command_line("store confirm-move --reason wrong")
        .await
        .assert_exit(1, &["known to have lost"]);

    let findings = "pay: commit applied, compensate not applied";
    directory
        .run_command_line("store reconcile --dry-run")
        .await
        .assert_exit(0, &[findings, "Nothing was stored"]);
    assert_is_held(&server, &bank).await;
    directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(0, &["2 open transactions", findings]);
    assert_eq!(server.wait_until_finished("retrying").await["state"], "committed");
    assert_eq!(server.run_transaction(build_saga("lost")).await["state"], "committed");
    assert_eq!(server.run_transaction(build_saga("new")).await["state"], "committed");
    assert_eq!(bank.list_effects("new", "pay"), ["commit"]);

    wait_until_decision_is_lost(&server, "prepared").await;
    directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["DECISION_LOST", "assent tx commit"]);
    directory
        .run_command_line("tx retry --parked --reason hope")
        .await
        .assert_exit(3, &["assent tx commit"]);
    directory
        .run_command_line("tx show prepared")
        .await
        .assert_exit(0, &["lost decision", "asked its participants"]);
    directory.run_command_line("tx commit prepared").await.assert_exit(0, &["committed"]);
    directory.run_command_line("status").await.assert_exit(3, &["STORE_RECOVERING"]);
    directory
        .run_command_line("store end-recovery --reason done")
        .await
        .assert_exit(0, &["serving"]);
    directory.run_command_line("status").await.assert_exit(0, &[]);
    assert_each_is_paid_once();

    // After recovery has ended, the node's record of the loss must not hold the store again.
    server.restart().await;
    let request_count = bank.request_count();
    assert_eq!(server.run_transaction(build_saga("later")).await["state"], "committed");
    assert_eq!(bank.list_paths()[request_count..], ["/pay/commit"]);
}

test_on_databases!(repairs_lost_in_restore_are_recovered_by_reconciliation);
async fn repairs_lost_in_restore_are_recovered_by_reconciliation(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    bank.set_action("/book/commit", MockAction::from_status(422));
    let server = create_node_directory(db, &bank).start_server().await;
    let ids = Vec::from_iter((0..210).map(|number| format!("t-{number}")));
    let run = |id| {
        server
            .run_transaction(json!({ "id": id, "steps": [build_step("book", "bank", "deferred")] }))
    };
    futures_util::future::join_all(ids.iter().map(run)).await;
    back_up_store(db, &server).await;
    bank.set_script(|_| MockAction::Normal);
    // `t-0` is applied manually, so the bank has no record of it.
    let mark_command = "tx mark-applied t-0 --step book --reason 'booked by hand'";
    server.directory.run_command_line(mark_command).await.assert_exit(0, &["1 repaired"]);
    let retry_command = "tx retry --parked --reason 'the period is open'";
    server.directory.run_command_line(retry_command).await.assert_exit(0, &["209 repaired"]);
    server.wait_until_none_open().await;

    // Restore the backup while the node is running.
    db.load(&server.directory.path("backup")).await;
    wait_until("the node has reconnected", async || {
        server.get("/health").await.json["transactions"]["parked"] == 210
    })
    .await;
    let retry_output = server.directory.run_command_line(retry_command).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let assert_each_is_booked_once = || {
        assert_eq!(bank.list_effects("t-0", "book"), [] as [&str; 0]);
        ids[1..]
            .iter()
            .for_each(|id| assert_eq!(bank.list_effects(id, "book"), ["commit"], "{id}"));
    };
    assert_each_is_booked_once();
    retry_output.assert_exit(1, &["STORE_HELD"]);
    server.directory.run_command_line(mark_command).await.assert_exit(0, &["1 repaired"]);
    server.directory.run_command_line("store reconcile").await.assert_exit(0, &["210 commit"]);
    server.wait_until_none_open().await;
    assert_each_is_booked_once();
}

test_on_databases!(store_copy_running_alongside_original_is_held, Sqlite);
async fn store_copy_running_alongside_original_is_held(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    let mut original = create_node_directory(db, &bank).start_server().await;
    make_bank_busy(&bank);
    original.begin_transaction(build_saga("t")).await;
    // A clean stop leaves no node in the store that the copy could wait for.
    original.send_signal(rustix::process::Signal::TERM);
    original.wait_for_exit().await;
    let copy_db = TestDatabase::create(db.kind).await;
    let copy_directory = create_node_directory(&copy_db, &bank);
    if db.kind == DatabaseKind::Sqlite {
        let mut copy = copy_directory.build_command("cp");
        assert!(
            copy.arg("-a")
                .arg(original.directory.path("assent-data"))
                .arg(".")
                .status()
                .unwrap()
                .success()
        );
    } else {
        db.dump(&copy_directory.path("backup")).await;
        copy_db.load(&copy_directory.path("backup")).await;
    }
    bank.set_script(|_| MockAction::Normal);
    original.restart().await;
    assert_eq!(original.wait_until_finished("t").await["state"], "committed");

    let copy = copy_directory.start_server().await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
    assert_is_held(&copy, &bank).await;
    original.get("/ready").await.expect_ok();
    drop(copy);
    copy_db.remove().await;
}

#[tokio::test]
async fn moved_data_directory_resumes_after_confirm_move() {
    let bank = MockBank::start(false).await;
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let mut old_server = create_node_directory(&db, &bank).start_server().await;
    old_server.run_transaction(build_manual_saga("t", 600)).await;
    old_server.kill();
    let directory = create_node_directory(&db, &bank);
    let copy_status = directory
        .build_command("cp")
        .arg("-a")
        .arg(old_server.directory.path("assent-data"))
        .arg(".")
        .status();
    assert!(copy_status.unwrap().success());
    let server = directory.start_server().await;
    assert_is_held(&server, &bank).await;
    server
        .directory
        .run_command_line("store confirm-move --reason 'new disk'")
        .await
        .assert_exit(0, &["serving"]);
    assert_eq!(server.send_decision("t", "commit").await.expect_ok()["state"], "committed");
    assert_eq!(bank.list_paths(), ["/pay/commit"]);
}

#[tokio::test]
async fn store_file_deleted_or_replaced_with_older_file_is_held() {
    let bank = MockBank::start(false).await;
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    for is_deleted in [false, true] {
        let mut server = create_node_directory(&db, &bank).start_server().await;
        let store_path = server.directory.path("assent-data/assent.db");
        let stop_server = async |server: &mut Server| {
            server.send_signal(rustix::process::Signal::TERM);
            server.wait_for_exit().await;
        };
        stop_server(&mut server).await;
        let older_file = std::fs::read(&store_path).unwrap();
        server.restart().await;
        let id = format!("deleted-{is_deleted}");
        server.run_transaction(build_saga(&id)).await;
        stop_server(&mut server).await;
        match is_deleted {
            true => std::fs::remove_file(&store_path).unwrap(),
            false => std::fs::write(&store_path, older_file).unwrap(),
        }
        server.restart().await;
        let repeat_reply = server
            .post("/v1/transactions", merge_json(build_saga(&id), json!({ "wait_seconds": 5 })))
            .await;
        assert_eq!(bank.list_effects(&id, "pay"), ["commit"]);
        repeat_reply.assert_error(503, "STORE_HELD");
    }
}

#[tokio::test]
async fn data_directory_overwritten_with_older_copy_is_held() {
    let bank = MockBank::start(false).await;
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let mut server = create_node_directory(&db, &bank).start_server().await;
    let stop_and_copy = async |server: &mut Server, from: &str, to: &str| {
        server.send_signal(rustix::process::Signal::TERM);
        server.wait_for_exit().await;
        assert!(
            server.directory.build_command("cp").args(["-a", from, to]).status().unwrap().success()
        );
        server.restart().await;
    };
    stop_and_copy(&mut server, "assent-data", "copy").await;
    server.run_transaction(build_saga("t")).await;
    stop_and_copy(&mut server, "copy/.", "assent-data").await;
    let repeat_reply = server
        .post("/v1/transactions", merge_json(build_saga("t"), json!({ "wait_seconds": 5 })))
        .await;
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
    repeat_reply.assert_error(503, "STORE_HELD");
}

#[tokio::test]
async fn operator_can_hold_store_after_undetected_data_loss() {
    let bank = MockBank::start(false).await;
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let mut server = create_node_directory(&db, &bank).start_server().await;
    server.run_transaction(build_manual_saga("t", 600)).await;
    server
        .directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(1, &["assent store hold"]);
    server.directory.arguments.push("--paused");
    server.restart().await;
    server
        .directory
        .run_command_line("store hold --reason 'a disk snapshot'")
        .await
        .assert_exit(0, &["held"]);
    server.directory.arguments.clear();
    server.restart().await;
    assert_is_held(&server, &bank).await;
    server
        .directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(0, &["1 open transaction"]);
    wait_until_decision_is_lost(&server, "t").await;
    server.directory.run_command_line("tx rollback t").await;
    assert_eq!(server.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(bank.list_effects("t", "pay"), ["commit", "compensate"]);
}

#[tokio::test]
async fn restore_with_stale_write_ahead_log_is_rejected() {
    let bank = MockBank::start(false).await;
    let mut directory = TestDirectory::new(&bank.format_participant("bank", ""));
    directory.env.insert("ASSENT_STORE", "sqlite:x.sqlite".into());
    let mut server = directory.start_server().await;
    server.directory.run_command_line("store backup backup").await.assert_exit(0, &[]);
    server.run_transaction(build_saga("t")).await;
    server.kill();
    std::fs::remove_file(server.directory.path("x.sqlite")).unwrap();
    server
        .directory
        .run_command_line("store restore backup")
        .await
        .assert_exit(1, &["x.sqlite-wal exists"]);
}

#[tokio::test]
async fn paused_node_rejects_every_store_mutation() {
    let bank = MockBank::start(false).await;
    let webhook = MockBank::start(false).await;
    webhook.set_script(|_| MockAction::from_status(503));
    let config = bank.format_participant("bank", "");
    let mut server = Server::start(&(config.clone() + &webhook.format_webhook_sink("hook"))).await;
    server.run_transaction(build_saga("t")).await;
    server.kill();
    server.directory.write_file("assent.toml", &config);
    server.directory.arguments.push("--paused");
    server.restart().await;
    let keys = server.get("/v1/keys").await.expect_ok();
    for command in
        ["events discard hook", "events replay hook", "key rotate", "participant pause bank"]
    {
        server
            .directory
            .run_command_line(&format!("{command} --reason test"))
            .await
            .assert_exit(1, &["PAUSED"]);
    }
    assert_eq!(server.get("/v1/keys").await.expect_ok(), keys);

    // The rejected `events discard` has left the events in the outbox.
    webhook.set_script(|_| MockAction::Normal);
    let rejected_count = webhook.request_count();
    server.directory.write_file("assent.toml", config + &webhook.format_webhook_sink("hook"));
    server.directory.arguments.clear();
    server.restart().await;
    let has_event = |request: &RecordedRequest| request.body.contains("transaction_committed");
    wait_until("the sink has received the events", async || {
        webhook.list_requests()[rejected_count..].iter().any(has_event)
    })
    .await;
}
