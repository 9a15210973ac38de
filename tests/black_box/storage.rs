//! Tests the data directory: its lock, key and permissions, and a blocked or corrupt store.

use std::{fs, os::unix::fs::PermissionsExt};

use sqlx::{Connection, SqliteConnection};

use crate::harness::*;

/// Opens a direct connection to the SQLite store in `directory`.
async fn connect_to_store(directory: &TestDirectory) -> SqliteConnection {
    SqliteConnection::connect(directory.path("assent-data/assent.db").to_str().unwrap())
        .await
        .unwrap()
}

/// Builds a request with one two-phase step, which stays prepared until the caller decides.
fn build_two_phase_request(id: &str) -> Value {
    json!({ "id": id, "steps": [build_step("a", "bank", "two-phase")] })
}

#[tokio::test]
async fn second_process_on_same_store_is_rejected() {
    let server = Server::start("").await;
    server
        .directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["another Assent process is using"]);
    let same_store =
        [&SERVE_ARGUMENTS[..], &["--data", "other", "--store", "sqlite:assent-data/assent.db"]]
            .concat();
    server
        .directory
        .run_command(&same_store)
        .await
        .assert_exit(1, &["another Assent process is using"]);
    server.get("/ready").await.expect_ok();
}

#[tokio::test]
async fn generated_secrets_are_owner_only_and_used_by_cli() {
    let mut directory = TestDirectory::new("");
    directory.env.remove("ASSENT_TOKEN");
    let server = directory.start_server().await;
    for path in server.directory.read_files("assent-data").keys() {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    server.directory.run_command(&["tx", "list"]).await.assert_exit(0, &["STATE"]);
    let token = fs::read_to_string(server.directory.path("assent-data/token")).unwrap();
    assert!(!server.directory.read_log().contains(token.trim()));
}

#[tokio::test]
async fn wrong_or_missing_key_fails_startup_and_changes_no_file() {
    let bank = MockBank::start(true).await;
    let mut directory = TestDirectory::new(&bank.format_participant("bank", ""));
    let build_key = |letter: &str| letter.repeat(42) + "A=";
    directory.env.insert("ASSENT_KEY", build_key("B"));
    let mut server = directory.start_server().await;
    server.run_transaction(build_two_phase_request("t")).await;
    server.send_signal(rustix::process::Signal::TERM);
    server.wait_for_exit().await;

    let read_persistent_files = |directory: &TestDirectory| {
        let mut files = directory.read_files("assent-data");
        files.retain(|path, bytes| !bytes.is_empty() && !path.ends_with("assent.db-shm"));
        files
    };
    let original_files = read_persistent_files(&server.directory);
    server.directory.env.insert("ASSENT_KEY", build_key("C"));
    server
        .directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["another key", "ASSENT_KEY"]);
    server.directory.env.insert("ASSENT_KEY", "short".into());
    server.directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &["32 bytes in base64"]);
    server.directory.env.remove("ASSENT_KEY");
    server.directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &["key is missing"]);
    assert!(read_persistent_files(&server.directory) == original_files);

    server.directory.env.insert("ASSENT_KEY", build_key("B"));
    server.restart().await;
    assert_eq!(server.send_decision("t", "commit").await.expect_ok()["state"], "committed");
}

#[tokio::test]
async fn blocked_store_exposes_no_uncommitted_state_and_loses_nothing() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_two_phase_request("old")).await;
    let mut lock_holder = connect_to_store(&server.directory).await;
    let blocking_transaction = lock_holder.begin_with("BEGIN IMMEDIATE").await.unwrap();

    let (created, committed) = tokio::join!(
        server.post("/v1/transactions", build_two_phase_request("new")),
        server.send_decision("old", "commit")
    );
    for reply in [
        created,
        committed,
        server.get("/ready").await,
        server.post("/v1/transactions", build_two_phase_request("x")).await,
    ] {
        reply.assert_error(503, "STORE_UNAVAILABLE");
        assert_eq!(reply.headers["retry-after"], "1");
    }
    assert_eq!(server.get("/v1/transactions/old").await.expect_ok()["state"], "prepared");
    assert_eq!(bank.list_paths(), ["/a/prepare"]);

    blocking_transaction.rollback().await.unwrap();
    assert_eq!(server.wait_until_finished("old").await["state"], "committed");
    server.wait_until_none_open().await;
    server.get("/v1/transactions/new").await.assert_error(404, "TRANSACTION_NOT_FOUND");
    assert_eq!(server.run_transaction(build_two_phase_request("new")).await["state"], "prepared");
}

#[tokio::test]
async fn corrupt_record_is_quarantined_and_others_continue() {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_two_phase_request("good")).await;
    server.run_transaction(build_two_phase_request("bad")).await;
    server.kill();
    let mut connection = connect_to_store(&server.directory).await;
    let corrupt_tail_sql = "UPDATE assent_transactions SET due_at = 0, tail = (SELECT tail FROM assent_transactions WHERE id = 'good') WHERE id = 'bad'";
    sqlx::query(corrupt_tail_sql).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();

    server.restart().await;
    server.get("/v1/transactions/bad").await.assert_error(500, "RECORD_DAMAGED");
    wait_until("the transaction is quarantined", async || {
        server.get("/health").await.json["transactions"]["quarantined"] == 1
    })
    .await;
    assert_eq!(server.send_decision("good", "commit").await.expect_ok()["state"], "committed");
}

#[tokio::test]
async fn list_paginates_past_corrupt_id() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    for id in ["first", "second", "third"] {
        server.run_transaction(build_two_phase_request(id)).await;
    }
    let corrupt_id_sql = "UPDATE assent_transactions SET id = 'se!' || char(0) WHERE id = 'second'";
    sqlx::query(corrupt_id_sql)
        .execute(&mut connect_to_store(&server.directory).await)
        .await
        .unwrap();

    let page = server.get("/v1/transactions?limit=2").await.expect_ok();
    let cursor = page["next_cursor"].as_str().unwrap().replace('\0', "%00");
    let page = server.get(&format!("/v1/transactions?cursor={cursor}")).await.expect_ok();
    assert_eq!(page["transactions"][0]["id"], "first");
}

#[tokio::test]
async fn idle_transactions_are_unloaded_and_reloaded_when_due() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_two_phase_request("asked")).await;
    server
        .run_transaction(merge_json(
            build_two_phase_request("overdue"),
            json!({ "timeout_seconds": 3 }),
        ))
        .await;
    wait_until("both transactions are unloaded", async || server.count_in_memory().await == 0)
        .await;
    assert_eq!(server.send_decision("asked", "commit").await.expect_ok()["state"], "committed");
    bank.wait_for_request("/a/compensate").await;
    assert_eq!(server.wait_until_finished("overdue").await["state"], "timeout");
}

#[tokio::test]
async fn concurrent_outcomes_share_one_write_and_single_outcome_is_still_stored() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let steps = ["a", "b", "c"].map(|name| build_step(name, "bank", "two-phase"));
    let store = rusqlite::Connection::open(server.directory.path("assent-data/assent.db")).unwrap();
    let min_version_sql = "SELECT MIN(version) FROM assent_transactions";
    wait_until("a transaction needs only three writes: begin, decide and finish", async || {
        server.run_transaction(json!({ "commit": "auto", "steps": steps })).await;
        store.query_one(min_version_sql, [], |row| row.get::<_, i64>(0)).unwrap() == 3
    })
    .await;

    bank.set_action("/b/prepare", MockAction::Block);
    server.begin_transaction(json!({ "id": "alone", "steps": steps })).await;
    let transaction =
        server.wait_for_transaction("alone", |view| view["steps"][0]["state"] == "prepared").await;
    assert_eq!(transaction["steps"][1]["work"]["attempts"], 1);
    assert_eq!(transaction["steps"][1]["work"]["next"], "answer");
}

#[tokio::test]
async fn compiled_code_is_not_loaded_from_world_writable_directory() {
    let mut directory = TestDirectory::new("");
    directory.env.insert("ASSENT_CACHE", "cache".into());
    let compiled_path = directory.path("cache/compiled");
    std::fs::create_dir_all(&compiled_path).unwrap();
    std::fs::set_permissions(&compiled_path, std::fs::Permissions::from_mode(0o777)).unwrap();
    directory.write_file("cache/compiled/planted", "native code");
    let _server = directory.start_server().await;
    assert!(!compiled_path.join("planted").exists());
    assert_eq!(compiled_path.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}
