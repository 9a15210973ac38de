//! Tests job tables that are restored, truncated or copied. The bank's ledger shows which jobs ran.

use std::collections::HashSet;

use crate::{
    harness::{
        backups::{SHORT_SETTLE_CONFIG, assert_is_held, back_up_store, restore_store},
        databases::{DatabaseKind, TestDatabase, test_on_databases},
        *,
    },
    jobs::*,
};

/// The operator's override that runs a suspected duplicate as a new job.
const RUN_AS_NEW: &str = "UPDATE transaction_job SET status = 'pending', error_message = 'new job'";

/// Copies `transaction_job` to the table `job_backup`.
async fn back_up_table(db: &TestDatabase) {
    db.query(
        "DROP TABLE IF EXISTS job_backup; CREATE TABLE job_backup AS SELECT * FROM transaction_job",
    )
    .await;
}

/// Replaces the rows of `transaction_job` with those of `job_backup`.
async fn restore_table(db: &TestDatabase) {
    db.query("BEGIN; DELETE FROM transaction_job; INSERT INTO transaction_job SELECT * FROM job_backup; COMMIT")
        .await;
}

/// Empties `transaction_job` and resets its id sequence.
async fn truncate_table(db: &TestDatabase) {
    db.query(match db.kind {
        DatabaseKind::Sqlite => "DELETE FROM transaction_job",
        DatabaseKind::Postgres => "TRUNCATE transaction_job RESTART IDENTITY",
        _ => "TRUNCATE transaction_job",
    })
    .await;
}

/// Creates the table as release 0.1.0 defined it.
async fn create_table_without_nonce(db: &TestDatabase) {
    create_job_table(db, &[]).await;
    // The column is already absent if that release is the binary under test.
    let _ = db.connect().await.query("ALTER TABLE transaction_job DROP COLUMN assent_nonce").await;
}

/// Waits until the relay has processed every row, whatever the outcome.
async fn wait_until_idle(db: &TestDatabase) {
    let count_open_sql =
        "SELECT COUNT(*) FROM transaction_job WHERE status IN ('pending', 'running')";
    wait_until("no row is pending or running", async || db.query(count_open_sql).await == ["0"])
        .await;
}

async fn list_transaction_ids(db: &TestDatabase) -> Vec<String> {
    db.query("SELECT transaction_id FROM transaction_job ORDER BY id").await
}

test_on_databases!(rows_restored_to_unclaimed_state_run_once, Sqlite);
async fn rows_restored_to_unclaimed_state_run_once(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    create_job_table(db, &[]).await;
    db.query(&format_insert(1..=3, |_| "'k'".into())).await;
    back_up_table(db).await;
    let mut server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until_all_succeed(db).await;
    let transaction_ids = list_transaction_ids(db).await;

    for should_restart in [false, true] {
        if should_restart {
            server.restart().await;
        }
        restore_table(db).await;
        wait_until_all_succeed(db).await;
        assert_eq!(list_received_job_numbers(&bank), [1, 2, 3]);
        assert_eq!(list_transaction_ids(db).await, transaction_ids);
    }
    assert_eq!(server.get("/health").await.json["status"], "ok");
}

test_on_databases!(row_restored_to_before_retry_reports_retry_result, Sqlite);
async fn row_restored_to_before_retry_reports_retry_result(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    bank.set_script(|_| MockAction::from_status(409));
    create_job_table(db, &[]).await;
    db.query(&format_insert([1], get_null_key)).await;
    back_up_table(db).await;
    let _server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_for_statuses(db, "failed").await;
    let failed_id = list_transaction_ids(db).await.remove(0);
    bank.set_script(|_| MockAction::Normal);
    db.query("UPDATE transaction_job SET status = 'pending'").await;
    wait_for_statuses(db, "success").await;

    restore_table(db).await;
    wait_for_statuses(db, "success").await;
    assert_eq!(list_received_job_numbers(&bank), [1, 1], "one refusal and one payment");

    // Simulate a backup taken while the first transaction ran, then one just before the retry.
    for status in ["running", "pending"] {
        db.query(&format!(
            "UPDATE transaction_job SET status = '{status}', transaction_id = '{failed_id}'"
        ))
        .await;
        wait_for_statuses(db, "success").await;
        assert_eq!(list_received_job_numbers(&bank), [1, 1], "{status}");
    }
}

test_on_databases!(row_without_nonce_parks_when_id_and_content_repeat, Sqlite);
async fn row_without_nonce_parks_when_id_and_content_repeat(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    create_table_without_nonce(db).await;
    db.query(&format_insert([7], |_| "'k'".into())).await;
    back_up_table(db).await;
    let server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until_all_succeed(db).await;
    let first_id = list_transaction_ids(db).await.remove(0);
    assert_eq!(server.get("/health").await.json["status"], "ok");

    restore_table(db).await;
    wait_until_idle(db).await;
    assert_eq!(list_received_job_numbers(&bank), [7]);
    let message = db.query("SELECT error_message FROM transaction_job").await.remove(0);
    assert_contains(&message, &first_id);
    assert_contains(&message, "error_message to 'new job'");
    server.wait_until_health_contains("row 1 is parked because it may repeat an earlier job").await;

    // The parked row blocks its key, and `pending` alone does not override the check.
    db.query(&format_insert([8], |_| "'k'".into())).await;
    db.query("UPDATE transaction_job SET status = 'pending'").await;
    wait_for_statuses(db, "parked pending").await;
    db.query("UPDATE transaction_job SET status = 'skipped' WHERE id = 1").await;
    wait_for_statuses(db, "skipped success").await;
    server.wait_until_health_contains(r#""status":"ok""#).await;

    for _ in 0..2 {
        truncate_table(db).await;
        db.query(&format_insert([7], |_| "'k'".into())).await;
        wait_for_statuses(db, "parked").await;
        db.query(RUN_AS_NEW).await;
        wait_for_statuses(db, "success").await;
    }
    // A row with different `data` or `create_time` runs without an operator's override.
    for values in [r#"'{"n": 9}', 1"#, r#"'{"n": 9}', 2"#] {
        truncate_table(db).await;
        db.query(&format!(
            "INSERT INTO transaction_job (type, data, create_time) VALUES ('send', {values})"
        ))
        .await;
        wait_for_statuses(db, "success").await;
    }
    assert_eq!(list_received_job_numbers(&bank), [7, 8, 7, 7, 9, 9]);
}

test_on_databases!(table_can_be_upgraded_while_relay_runs, Sqlite);
async fn table_can_be_upgraded_while_relay_runs(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    create_table_without_nonce(db).await;
    let _server = create_relay_directory(db, &bank, "100ms").start_server().await;
    db.query(&format_insert([1], get_null_key)).await;
    wait_until_all_succeed(db).await;
    create_job_table(db, &["--upgrade"]).await;
    db.query(&format_insert([2], get_null_key)).await;
    wait_until_all_succeed(db).await;

    // Row 1 predates the column, and row 2 was inserted right after it was added.
    db.query("UPDATE transaction_job SET status = 'pending', transaction_id = NULL").await;
    wait_for_statuses(db, "parked success").await;
    truncate_table(db).await;
    db.query(&format_insert([1, 2], |_| "'k'".into())).await;
    wait_until_all_succeed(db).await;
    assert_eq!(list_received_job_numbers(&bank), [1, 2, 1, 2]);
}

#[tokio::test]
async fn table_copied_to_another_source_does_not_rerun_rows() {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(false).await;
    create_job_table(db, &[]).await;
    create_job_table(db, &["--table", "copied_job"]).await;
    db.query(&format_insert([1], get_null_key)).await;
    back_up_table(db).await;
    let directory = create_relay_directory(db, &bank, "100ms");
    let copy_source_config =
        "[jobs.copy]\ndatabase = 'app'\ntable = 'copied_job'\nflows = ['send']\nscan = '100ms'";
    directory.write_file(
        "assent.toml",
        std::fs::read_to_string(directory.path("assent.toml")).unwrap() + copy_source_config,
    );
    let server = directory.start_server().await;
    wait_until_all_succeed(db).await;

    db.query("INSERT INTO copied_job SELECT * FROM job_backup").await;
    let is_processed_sql = "SELECT status NOT IN ('pending', 'running') FROM copied_job";
    wait_until("the copy is processed", async || db.query(is_processed_sql).await == ["1"]).await;
    assert_eq!(list_received_job_numbers(&bank), [1]);
    server.wait_until_health_contains("may repeat an earlier job").await;
}

#[tokio::test]
async fn row_replaced_during_claim_is_not_marked_successful() {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(false).await;
    create_job_table(db, &[]).await;
    db.query(&format_insert([1], get_null_key)).await;
    back_up_table(db).await;
    let _server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until_all_succeed(db).await;

    // The relay reads the restored row, and the trigger changes its nonce during the claim.
    db.query(
        "CREATE TRIGGER replace_row AFTER UPDATE OF status ON transaction_job WHEN NEW.status = 'running'
         BEGIN UPDATE transaction_job SET assent_nonce = 'other'; END",
    )
    .await;
    restore_table(db).await;
    wait_for_statuses(db, "parked").await;
    db.query("UPDATE transaction_job SET status = 'pending'").await;
    wait_for_statuses(db, "success").await;
    assert_eq!(list_received_job_numbers(&bank), [1, 1]);
}

#[tokio::test]
async fn rows_claimed_by_another_installation_are_reported_and_not_rerun() {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(false).await;
    bank.set_script(
        |request| if request.body == "2" { MockAction::Block } else { MockAction::Normal },
    );
    create_job_table(db, &[]).await;
    db.query(&format_insert([1, 2], |_| "'k'".into())).await;
    let first_installation = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until("both rows have started", async || bank.request_count() == 2).await;
    drop(first_installation);

    db.query(
        "UPDATE transaction_job SET status = 'pending', ordering_key = NULL WHERE id = 1;
         UPDATE transaction_job SET update_time = update_time - 3600000",
    )
    .await;
    let server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until("row 1 is reported or has run", async || {
        server
            .get("/health")
            .await
            .text
            .contains("row 1 stays pending because another installation")
            || bank.request_count() > 2
    })
    .await;
    assert_eq!(list_received_job_numbers(&bank), [1, 2]);
    server.wait_until_health_contains("row 2 was claimed by another installation").await;

    db.query(&format!("{RUN_AS_NEW} WHERE id = 1")).await;
    db.query("UPDATE transaction_job SET status = 'skipped' WHERE id = 2").await;
    wait_for_statuses(db, "success skipped").await;
    server.wait_until_health_contains(r#""status":"ok""#).await;
    let transaction_ids: HashSet<_> =
        bank.list_requests().into_iter().map(|request| request.transaction).collect();
    assert_eq!(transaction_ids.len(), 3);
}

test_on_databases!(row_keeps_transaction_id_and_runs_once_after_store_restore, Sqlite);
async fn row_keeps_transaction_id_and_runs_once_after_store_restore(store: &TestDatabase) {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(false).await;
    bank.set_script(|request| {
        if request.is_status { MockAction::from_status(429) } else { MockAction::LoseReply }
    });
    create_job_table(db, &[]).await;
    let mut directory = create_relay_directory(db, &bank, "100ms");
    let config = std::fs::read_to_string(directory.path("assent.toml")).unwrap();
    directory.write_file(
        "assent.toml",
        config.replace("park_after = 3\ncall_timeout = '1h'", SHORT_SETTLE_CONFIG),
    );
    if store.kind != DatabaseKind::Sqlite {
        directory = directory.with_store(&store.url);
    }
    let mut server = directory.start_server().await;
    back_up_store(store, &server).await;
    db.query(&format_insert([1], get_null_key)).await;
    wait_for_statuses(db, "parked").await;
    let transaction_id = list_transaction_ids(db).await.remove(0);
    assert_eq!(bank.list_effects(&transaction_id, "send"), ["commit"]);

    // A shared store is restored under the running node, which still tracks the row.
    match store.kind {
        DatabaseKind::Sqlite => restore_store(store, &mut server).await,
        _ => store.load(&server.directory.path("backup")).await,
    }
    bank.set_script(|_| MockAction::Normal);
    wait_until("the store is held or the job has run again", async || {
        server.get("/health").await.text.contains("STORE_HELD")
            || db.query("SELECT status FROM transaction_job").await == ["success"]
    })
    .await;
    assert_eq!(bank.list_effects(&transaction_id, "send"), ["commit"]);
    db.query(
        r#"INSERT INTO transaction_job (type, data) VALUES ('send', '{"n": 2}'), ('sned', '')"#,
    )
    .await;
    assert_is_held(&server, &bank).await;
    let statuses = db.query("SELECT status FROM transaction_job ORDER BY id").await;
    assert_eq!(statuses, ["parked", "pending", "pending"]);

    server.directory.run_command_line("store reconcile").await.assert_exit(0, &[]);
    wait_for_statuses(db, "success success invalid").await;
    let transaction_ids = list_transaction_ids(db).await;
    assert_eq!(transaction_ids[0], transaction_id);
    for id in &transaction_ids[..2] {
        assert_eq!(bank.list_effects(id, "send"), ["commit"], "{id}");
    }
}

#[tokio::test]
async fn paused_node_does_not_update_job_rows() {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(true).await;
    bank.set_script(|_| MockAction::Block);
    create_job_table(db, &[]).await;
    db.query(&format_insert([1], get_null_key)).await;
    let mut server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until("the first row has started", async || bank.request_count() == 1).await;
    server.kill();
    bank.release();

    db.query(
        r#"INSERT INTO transaction_job (type, data) VALUES ('send', '{"n": 2}'), ('sned', '')"#,
    )
    .await;
    let rows = db.query("SELECT * FROM transaction_job").await;
    server.directory.arguments.push("--paused");
    server.restart().await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(db.query("SELECT * FROM transaction_job").await, rows);
    assert_eq!(bank.request_count(), 1);

    server.directory.arguments.clear();
    server.restart().await;
    wait_for_statuses(db, "success success invalid").await;
}
