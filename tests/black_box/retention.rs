//! Tests archiving, backups, and copying a store to another database.

use rustix::process::Signal;

use crate::harness::{
    databases::{TestDatabase, test_on_databases},
    services::ExternalService,
    *,
};

const MARKER: &str = "MARKER-5521";

/// Builds a one-step request that locks the key `id`, with a large input made of `MARKER`.
fn build_request(id: &str, mode: &str) -> Value {
    let input = json!({ "input": MARKER.repeat(1000) });
    json!({ "id": id, "locks": [id], "timeout_seconds": 3600, "steps": [merge_json(build_step("a", "bank", mode), input)] })
}

/// Creates the transactions `open`, `failed` and `done`. Asserts that only `done` is archived, and
/// that it can still be read and still deduplicates requests.
async fn assert_only_committed_transaction_is_archived(server: &Server, bank: &MockBank) {
    server.run_transaction(build_request("open", "two-phase")).await;
    server.run_transaction(build_request("failed", "two-phase")).await;
    server.send_decision("failed", "rollback").await.expect_ok();
    server.run_transaction(build_request("done", "saga")).await;
    let original_view = server.get_transaction("done").await;
    wait_until("the committed transaction is archived", async || {
        server.list_transaction_ids("").await == ["failed", "open"]
    })
    .await;

    assert_eq!(server.get_transaction("done").await, original_view);
    server.directory.run_command(&["tx", "show", "done"]).await.assert_exit(0, &["committed"]);
    assert_eq!(server.run_transaction(build_request("done", "saga")).await["state"], "committed");
    server
        .post("/v1/transactions", build_request("done", "pivot"))
        .await
        .assert_error(409, "ID_CONFLICT");
    server.send_decision("done", "rollback").await.assert_error(409, "DECISION_CONFLICT");
    assert_eq!(
        bank.list_requests().iter().filter(|request| request.transaction == "done").count(),
        1
    );
}

test_on_databases!(finished_transactions_are_archived_to_directory, Sqlite);
async fn finished_transactions_are_archived_to_directory(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let format_config = |extra_config| {
        bank.format_participant("bank", "")
            + "[retention]\narchive = 'old'\ncommitted = '1ms'\n"
            + extra_config
    };
    let mut server =
        TestDirectory::new(&format_config("")).with_store(&db.url).start_server().await;
    assert_only_committed_transaction_is_archived(&server, &bank).await;
    assert_eq!(
        db.query("SELECT DISTINCT id FROM assent_parts ORDER BY id").await,
        ["failed", "open"]
    );
    let files = server.directory.read_files("old");
    assert_eq!(files.len(), 1);
    assert!(
        files
            .values()
            .all(|bytes| bytes.len() > 10_000 && !String::from_utf8_lossy(bytes).contains(MARKER))
    );

    server.directory.write_file("assent.toml", format_config("failed = '1ms'\ntombstones = '1ms'"));
    server.restart().await;
    wait_until("only the open transaction remains", async || {
        db.query("SELECT id FROM assent_transactions").await == ["open"]
    })
    .await;
    assert_eq!(server.send_decision("open", "commit").await.expect_ok()["state"], "committed");
}

test_on_databases!(table_sizes_stay_bounded_with_short_retention, Sqlite);
async fn table_sizes_stay_bounded_with_short_retention(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let webhook = MockBank::start(true).await;
    let retention =
        "[retention]\narchive = 'old'\ncommitted = '1ms'\nfailed = '1ms'\ntombstones = '1ms'";
    let config =
        bank.format_participant("bank", "") + &webhook.format_webhook_sink("hook") + retention;
    let server = TestDirectory::new(&config).with_store(&db.url).start_server().await;
    server.run_transaction(build_request("open", "two-phase")).await;
    let tables = ["transactions", "parts", "locks", "outbox", "versions", "components", "nodes"];
    let count_expressions =
        tables.map(|table| format!("(SELECT COUNT(*) FROM assent_{table})")).join(", ");
    let get_row_counts = async || db.query(&format!("SELECT {count_expressions}")).await;
    for round in 0..3 {
        let runs = (0..30).map(|index| {
            server.run_transaction(build_request(&format!("t{round}-{index}"), "saga"))
        });
        futures_util::future::join_all(runs).await;
        wait_until("only the open transaction remains", async || {
            get_row_counts().await == ["1 2 1 0 1 1 1"]
        })
        .await;
    }
    assert_eq!(server.send_decision("open", "commit").await.expect_ok()["state"], "committed");
}

#[tokio::test]
async fn plain_http_s3_endpoint_requires_opt_in() {
    let mut directory = TestDirectory::new("retention.archive = 's3://archives/assent'");
    directory.env.insert("AWS_ENDPOINT_URL", "http://127.0.0.1:1".into());
    directory
        .run_command_line("serve --listen 127.0.0.1:0")
        .await
        .assert_exit(1, &["AWS_ALLOW_HTTP=true"]);
}

#[tokio::test]
#[ignore = "needs SeaweedFS: set ASSENT_TEST_SERVICES, as .ci/run does"]
async fn transaction_is_not_deleted_until_uploaded_to_s3() {
    let bank = MockBank::start(true).await;
    let mut s3 = ExternalService::start_s3().await;
    let retention = "[retention]\narchive = 's3://archives/assent'\ncommitted = '1ms'";
    let mut directory = TestDirectory::new(&(bank.format_participant("bank", "") + retention));
    directory.env.extend([
        ("AWS_ENDPOINT", format!("http://{}", s3.address)),
        ("AWS_ALLOW_HTTP", "true".into()),
        ("AWS_ACCESS_KEY_ID", "assent".into()),
        ("AWS_SECRET_ACCESS_KEY", "assent-test".into()),
    ]);
    let server = directory.start_server().await;
    assert_only_committed_transaction_is_archived(&server, &bank).await;

    s3.kill();
    server.run_transaction(build_request("kept", "saga")).await;
    wait_until("archiving fails", async || server.get("/health").await.json["archive"] != "ok")
        .await;
    assert_eq!(server.get_transaction("kept").await["state"], "committed");
    server.get("/v1/transactions/done?history=true").await.assert_error(503, "ARCHIVE_UNAVAILABLE");
    s3.restart().await;
    wait_until("the committed transaction is archived", async || {
        server.list_transaction_ids("").await == ["failed", "open"]
    })
    .await;
    assert_eq!(server.get_transaction("kept").await["state"], "committed");
}

#[tokio::test]
async fn online_backup_can_be_restored_and_inspected_while_paused() {
    let bank = MockBank::start(true).await;
    bank.set_action("/slow/commit", MockAction::Block);
    let mut server =
        Server::start(&bank.format_participant("bank", backups::SHORT_SETTLE_CONFIG)).await;
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_step("slow", "bank", "saga")] }))
        .await;
    bank.wait_for_request("/slow/commit").await;
    server.directory.run_command(&["store", "backup", "saved.db"]).await.assert_exit(0, &["Wrote"]);
    server
        .directory
        .run_command(&["store", "backup", "saved.db"])
        .await
        .assert_exit(1, &["exists"]);
    server
        .directory
        .run_command(&["store", "restore", "saved.db"])
        .await
        .assert_exit(1, &["another Assent process"]);
    server.kill();
    bank.release();
    server
        .directory
        .run_command(&["store", "restore", "saved.db"])
        .await
        .assert_exit(1, &["move it aside"]);

    let key = std::fs::read_to_string(server.directory.path("assent-data/key")).unwrap();
    std::fs::remove_dir_all(server.directory.path("assent-data")).unwrap();
    server.directory.env.insert("ASSENT_KEY", key);
    server
        .directory
        .write_file("cut.db", &std::fs::read(server.directory.path("saved.db")).unwrap()[..9000]);
    server
        .directory
        .run_command(&["store", "restore", "cut.db"])
        .await
        .assert_exit(1, &["not a whole backup"]);
    server
        .directory
        .run_command(&["store", "restore", "saved.db"])
        .await
        .assert_exit(0, &["reconcile"]);
    server.directory.arguments.push("--paused");
    server.restart().await;
    server.post("/v1/transactions", build_request("new", "saga")).await.assert_error(503, "PAUSED");
    server.send_decision("t", "rollback").await.assert_error(503, "PAUSED");
    assert_eq!(
        server.get("/v1/transactions/t?wait_seconds=1").await.expect_ok()["state"],
        "active"
    );
    assert_eq!(bank.request_count(), 1);
    server
        .directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["1 open transaction.", "NODE_PAUSED"]);

    server.directory.arguments.clear();
    server.restart().await;
    server
        .directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(0, &["1 open transaction"]);
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
}

test_on_databases!(store_copy_migrates_sqlite_store_with_open_transactions);
async fn store_copy_migrates_sqlite_store_with_open_transactions(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_request("done", "saga")).await;
    server.run_transaction(build_request("holder", "two-phase")).await;
    server
        .begin_transaction(merge_json(
            build_request("waiter", "saga"),
            json!({ "locks": ["holder"] }),
        ))
        .await;
    let original_view = server.get_transaction("done").await;
    let copy_arguments = ["store", "copy", "--to", &db.url];
    server.directory.run_command(&copy_arguments).await.assert_exit(1, &["another Assent process"]);
    server.send_signal(Signal::TERM);
    server.wait_for_exit().await;
    server.directory.run_command(&copy_arguments).await.assert_exit(0, &["Copied 3 transactions"]);
    server.directory.run_command(&copy_arguments).await.assert_exit(1, &["already holds a store"]);
    server.directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &["it was moved to"]);

    server.directory.env.insert("ASSENT_STORE", db.url.clone());
    server
        .directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["the same ASSENT_KEY on every node"]);
    let key = std::fs::read_to_string(server.directory.path("assent-data/key")).unwrap();
    server.directory.env.insert("ASSENT_KEY", key);
    server.directory.write_file(
        "assent.toml",
        bank.format_participant_with_settings("bank", "idempotent = false", ""),
    );
    server.restart().await;
    assert_eq!(server.get_transaction("done").await, original_view);
    server
        .begin_transaction(merge_json(
            build_request("late", "saga"),
            json!({ "locks": ["holder"] }),
        ))
        .await;
    assert_eq!(server.list_transaction_ids("").await, ["late", "waiter", "holder", "done"]);
    server.send_decision("holder", "commit").await.expect_ok();
    server.wait_until_finished("late").await;
    let called_ids: Vec<_> =
        bank.list_requests().into_iter().map(|request| request.transaction).collect();
    assert_eq!(called_ids, ["done", "holder", "holder", "waiter", "late"]);
}
