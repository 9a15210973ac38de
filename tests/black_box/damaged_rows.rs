//! A damaged row of any table blocks only what depends on it, and is reported.

use crate::harness::{
    databases::{TestDatabase, test_on_databases},
    *,
};

/// Builds a request with one step and a long timeout.
fn build_request(id: &str, participant: &str, mode: &str) -> Value {
    json!({ "id": id, "timeout_seconds": 600, "steps": [build_step("a", participant, mode)] })
}

/// Opens the SQLite store of `server` directly.
fn open_store(server: &Server) -> rusqlite::Connection {
    let store = rusqlite::Connection::open(server.directory.path("assent-data/assent.db")).unwrap();
    store.busy_timeout(std::time::Duration::from_secs(60)).unwrap();
    store
}

/// Runs `sql` on the store of `server`, and asserts that it changes a row.
fn execute_sql(server: &Server, sql: &str) {
    assert_ne!(open_store(server).execute(sql, []).unwrap(), 0, "no row matches {sql}");
}

/// Returns the first column of the first row of `sql` on the store of `server`.
fn query_text(server: &Server, sql: &str) -> String {
    open_store(server).query_row(sql, [], |row| row.get(0)).unwrap()
}

/// Flips the bits of `mask` in the middle byte of `column`, in the first row of `table` that meets
/// `condition`. The mask 0x80 makes text invalid UTF-8.
fn flip_bits(server: &Server, table: &str, column: &str, condition: &str, mask: u8) {
    let store = open_store(server);
    let select =
        format!("SELECT CAST({column} AS BLOB), typeof({column}) FROM {table} WHERE {condition}");
    let (original, column_type): (Vec<u8>, String) =
        store.query_row(&select, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    let mut damaged = original.clone();
    damaged[original.len() / 2] ^= mask;
    let update = format!(
        "UPDATE {table} SET {column} = CAST(? AS {column_type}) WHERE {condition} AND CAST({column} AS BLOB) = ?"
    );
    assert_eq!(store.execute(&update, (damaged, original)).unwrap(), 1);
}

/// Waits for a `RECORD_DAMAGED` log line that contains `table` and `key`.
async fn wait_until_logged(server: &Server, table: &str, key: &str) {
    wait_until(&format!("the log names {key} of {table}"), async || {
        let log = server.directory.read_log();
        log.lines()
            .any(|line| ["RECORD_DAMAGED", table, key].iter().all(|text| line.contains(text)))
    })
    .await;
}

async fn wait_until_healthy(server: &Server) {
    wait_until("the server is healthy", async || {
        server.get("/health").await.json["status"] == "ok"
    })
    .await;
}

/// Commits transaction `id`, and asserts that it finishes as committed.
async fn commit_transaction(server: &Server, id: &str) {
    server.send_decision(id, "commit").await.expect_ok();
    assert_eq!(server.wait_until_finished(id).await["state"], "committed");
}

/// Returns a killed server with the prepared transactions `a` and `b`, on participants of those
/// names. With `retires_versions`, its config no longer has the settings that they are pinned to.
async fn prepare_transactions(bank: &MockBank, retires_versions: bool) -> Server {
    let format_config = |settings| {
        ["a", "b"]
            .map(|name| {
                bank.format_participant_with_settings(name, settings, "park_after = 100000")
            })
            .concat()
    };
    let mut server = Server::start(&format_config("idempotent = true")).await;
    for name in ["a", "b"] {
        assert_eq!(
            server.run_transaction(build_request(name, name, "two-phase")).await["state"],
            "prepared"
        );
    }
    server.kill();
    if retires_versions {
        server.directory.write_file("assent.toml", format_config("idempotent = false"));
    }
    server
}

#[tokio::test]
async fn damaged_old_version_blocks_only_its_transactions() {
    let bank = MockBank::start(true).await;
    for (column, mask) in [("settings", 1), ("pin", 0x80), ("digest", 1)] {
        let mut server = prepare_transactions(&bank, true).await;
        let pin = query_text(&server, "SELECT pin FROM assent_versions WHERE participant = 'a'");
        let back_up =
            "CREATE TABLE backup AS SELECT * FROM assent_versions WHERE participant = 'a'";
        open_store(&server).execute_batch(back_up).unwrap();
        flip_bits(&server, "assent_versions", column, "participant = 'a'", mask);
        server.restart().await;

        server.post("/v1/transactions/a/commit?wait_seconds=0", "").await.expect_ok();
        commit_transaction(&server, "b").await;
        server.wait_until_health_contains(&format!("assent_versions {pin}")).await;
        wait_until_logged(&server, "assent_versions", &pin).await;
        server.directory.run_command_line("adapter list").await.assert_exit(0, &[]);
        server
            .directory
            .run_command_line("status")
            .await
            .assert_exit(3, &["RECORD_DAMAGED assent_versions", "backup"]);
        assert_eq!(server.get_transaction("a").await["state"], "committing");

        execute_sql(&server, "INSERT OR REPLACE INTO assent_versions SELECT * FROM backup");
        assert_eq!(server.wait_until_finished("a").await["state"], "committed");
        wait_until_healthy(&server).await;
    }
}

#[tokio::test]
async fn damaged_old_component_is_reported_and_not_compiled() {
    let bank = MockBank::start(true).await;
    let mut server = prepare_transactions(&bank, false).await;
    let digest = query_text(&server, "SELECT digest FROM assent_components");
    flip_bits(&server, "assent_components", "body", "number = 1", 1);
    server.directory.write_file("assent.toml", format_faulty_participant("a", ""));
    server.restart().await;
    server.post("/v1/transactions/a/commit?wait_seconds=0", "").await.expect_ok();
    server.wait_until_health_contains(&format!("assent_components {digest}")).await;
    let echo = merge_json(build_step("a", "a", "saga"), json!({ "operation": "echo" }));
    assert_eq!(server.run_transaction(json!({ "steps": [echo] })).await["state"], "committed");
    assert_eq!(bank.list_paths(), ["/a/prepare"; 2]);
}

#[tokio::test]
async fn current_versions_and_components_are_repaired() {
    let bank = MockBank::start(true).await;
    let mut server = prepare_transactions(&bank, false).await;
    let damage_rows = |server: &Server| {
        flip_bits(server, "assent_versions", "settings", "participant = 'a'", 1);
        flip_bits(server, "assent_components", "body", "number = 1", 1);
        execute_sql(server, "DELETE FROM assent_versions WHERE participant = 'b'");
    };
    damage_rows(&server);
    server.restart().await;
    wait_until_logged(&server, "assent_versions", "repaired").await;
    wait_until_logged(&server, "assent_components", "repaired").await;

    damage_rows(&server);
    server.directory.run_command_line("adapter list").await.assert_exit(0, &[]);
    server.kill();
    // Neither the settings nor the component are in this config, so the store must have them.
    let allow = format!("allow = ['{}']", bank.url);
    server.directory.write_file(
        "assent.toml",
        format_faulty_participant("a", &allow) + &format_faulty_participant("b", &allow),
    );
    server.restart().await;
    commit_transaction(&server, "a").await;
    commit_transaction(&server, "b").await;
    wait_until_healthy(&server).await;
}

#[tokio::test]
async fn damaged_outbox_row_is_not_sent_and_does_not_block_its_sink() {
    let bank = MockBank::start(true).await;
    let down = MockBank::start(true).await;
    let hook = MockBank::start(true).await;
    down.set_script(|_| MockAction::from_status(503));
    let mut server =
        Server::start(&(bank.format_participant("bank", "") + &down.format_webhook_sink("hook")))
            .await;
    for id in ["altered", "invalid", "legacy-altered", "legacy-intact", "moved", "intact"] {
        server.run_transaction(build_request(id, "bank", "saga")).await;
    }
    server.kill();
    let format_row_filter = |id| format!("instr(CAST(body AS TEXT), '\"{id}/')");
    let replace_text = |id, from, to| {
        let body = format!("CAST(replace(CAST(body AS TEXT), '{from}', '{to}') AS BLOB)");
        execute_sql(
            &server,
            &format!("UPDATE assent_outbox SET body = {body} WHERE {}", format_row_filter(id)),
        );
    };
    // The first replacement leaves a well-formed event.
    replace_text("altered", "admin", "admio");
    replace_text("legacy-altered", "event_type", "event_typd");
    flip_bits(&server, "assent_outbox", "body", &format_row_filter("invalid"), 0x80);
    flip_bits(&server, "assent_outbox", "position", &format_row_filter("moved"), 0x80);
    let remove_checksums = "UPDATE assent_outbox SET position = substr(position, 1, 24) WHERE instr(CAST(body AS TEXT), 'legacy')";
    execute_sql(&server, remove_checksums);
    server.directory.write_file(
        "assent.toml",
        bank.format_participant("bank", "") + &hook.format_webhook_sink("hook"),
    );
    server.restart().await;

    let backlog = r#"assent_outbox_events{sink="hook"}"#;
    wait_until("the outbox is empty", async || server.get_metric(backlog).await == Some(0.0)).await;
    let events = hook.list_events();
    let count_events =
        |id: &str| events.iter().filter(|event| event["transaction_id"] == id).count();
    let ids = ["altered", "legacy-altered", "legacy-intact", "moved", "intact"];
    let expected = count_events("intact");
    assert_eq!(ids.map(count_events), [0, 0, expected, expected, expected]);
    assert!((1..expected).contains(&count_events("invalid")));
    wait_until_logged(&server, "assent_outbox", "hook/").await;
    server.wait_until_health_contains("assent_outbox hook/").await;
    server
        .directory
        .run_command_line("events discard hook --reason damaged")
        .await
        .assert_exit(0, &[]);
    wait_until_healthy(&server).await;
}

#[tokio::test]
async fn invalid_text_does_not_block_startup_listing_rotation_or_copy() {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(
        &(bank.format_participant("bank", "") + &bank.format_participant("idle", "")),
    )
    .await;
    for id in ["bad-id", "bad-caller", "bad-state", "bad-arrival", "far-arrival", "intact"] {
        server.run_transaction(build_request(id, "bank", "two-phase")).await;
    }
    server
        .directory
        .run_command_line("participant pause idle --reason test")
        .await
        .assert_exit(0, &[]);
    server.kill();
    // The first change makes startup release those transactions, by id.
    for change in [
        "owner = 7 WHERE id LIKE 'bad-%'",
        "arrival = -arrival, owner = 0 WHERE id = 'bad-arrival'",
        "arrival = arrival | (1 << 60) WHERE id = 'far-arrival'",
    ] {
        execute_sql(&server, &format!("UPDATE assent_transactions SET {change}"));
    }
    for column in ["id", "caller", "state"] {
        flip_bits(&server, "assent_transactions", column, &format!("id = 'bad-{column}'"), 0x80);
    }
    flip_bits(&server, "assent_pauses", "participant", "1", 0x80);
    flip_bits(&server, "assent_installation", "audit_head", "1", 0x80);
    flip_bits(&server, "assent_audit", "body", "number = 1", 1);
    server.restart().await;

    server.wait_until_health_contains(r#""quarantined":1"#).await;
    server.wait_until_health_contains("assent_pauses id").await;
    wait_until_logged(&server, "assent_transactions", "xad").await;
    assert!(server.list_transaction_ids("").await.contains(&"intact".into()));
    for id in ["intact", "bad-caller", "bad-state"] {
        commit_transaction(&server, id).await;
    }
    server.run_transaction(build_request("new", "bank", "saga")).await;
    let sql = "SELECT id FROM assent_transactions WHERE arrival > 1 << 60 ORDER BY arrival DESC";
    assert_eq!(query_text(&server, sql), "far-arrival");

    server.post("/v1/keys/rotate", json!({ "reason": "test" })).await.expect_ok();
    wait_until("the old key is retired", async || {
        server.get("/v1/keys").await.expect_ok()["needed"] == json!([])
    })
    .await;
    wait_until_logged(&server, "assent_audit", "not encrypted again").await;
    server.directory.run_command_line("store backup saved.db").await.assert_exit(0, &[]);
    server.kill();
    server
        .directory
        .run_command_line("store copy --to sqlite:copy.db")
        .await
        .assert_exit(0, &["7 transactions"]);
}

test_on_databases!(rows_with_invalid_text_are_copied_to_a_server);
async fn rows_with_invalid_text_are_copied_to_a_server(db: &TestDatabase) {
    let server = prepare_transactions(&MockBank::start(true).await, false).await;
    flip_bits(&server, "assent_transactions", "id", "id = 'a'", 0x80);
    let copied = server.directory.run_command(&["store", "copy", "--to", &db.url]).await;
    copied.assert_exit(0, &["2 transactions"]);
    assert_eq!(db.query("SELECT id FROM assent_transactions ORDER BY id").await, ["?", "b"]);
}

#[tokio::test]
async fn lock_with_damaged_id_is_reported_and_blocks_only_its_key() {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    let create_locking =
        |id, mode, key| merge_json(build_request(id, "bank", mode), json!({ "locks": [key] }));
    server.run_transaction(create_locking("holder", "two-phase", "first")).await;
    server.kill();
    flip_bits(&server, "assent_locks", "id", "1", 0x80);
    server.restart().await;

    server.begin_transaction(create_locking("waiter", "saga", "first")).await;
    assert_eq!(
        server.run_transaction(create_locking("other", "saga", "second")).await["state"],
        "committed"
    );
    server.wait_until_health_contains("assent_locks").await;
    server
        .directory
        .run_command_line("status")
        .await
        .assert_exit(3, &[r"RECORD_DAMAGED assent_locks hol\xe4er"]);
    assert_eq!(server.get_transaction("waiter").await["state"], "active");

    execute_sql(&server, "UPDATE assent_locks SET id = 'holder' WHERE id <> 'waiter'");
    commit_transaction(&server, "holder").await;
    assert_eq!(server.wait_until_finished("waiter").await["state"], "committed");
    wait_until_healthy(&server).await;
}

test_on_databases!(dead_node_with_damaged_row_is_evicted);
async fn dead_node_with_damaged_row_is_evicted(db: &TestDatabase) {
    let [server] = start_nodes(db, "").await;
    db.query(
        "INSERT INTO assent_nodes (id, lease_until, profile) VALUES (7, 4000000000000000, '{')",
    )
    .await;
    wait_until_logged(&server, "assent_nodes", "profile").await;
    wait_until_logged(&server, "assent_nodes", "lease_until").await;
    wait_until("the node's row is removed", async || {
        db.query("SELECT id FROM assent_nodes WHERE id = 7").await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn damaged_audit_record_does_not_stop_pruning() {
    let mut server = Server::start("").await;
    server.post("/v1/reload", "").await.expect_ok();
    server.post("/v1/reload", "").await.expect_ok();
    server.kill();
    flip_bits(&server, "assent_audit", "body", "number = 1", 1);
    server.directory.write_file("assent.toml", "retention.audit = '1s'");
    server.restart().await;
    wait_until_logged(&server, "assent_audit", "cannot be decrypted").await;
    let sql = "SELECT CAST(MIN(number) AS TEXT) FROM assent_audit";
    wait_until("the damaged record is pruned", async || query_text(&server, sql) != "1").await;
}

#[tokio::test]
async fn damaged_singleton_row_fails_startup_and_is_reported() {
    let mut server = prepare_transactions(&MockBank::start(true).await, false).await;
    let expect_refusal = async |table: &str| {
        server
            .directory
            .run_command(&SERVE_ARGUMENTS)
            .await
            .assert_exit(1, &[&format!("the row of {table} is damaged")]);
    };
    for (column, mask) in [("secret", 1), ("id", 0x80)] {
        flip_bits(&server, "assent_installation", column, "1", mask);
        expect_refusal("assent_installation").await;
        flip_bits(&server, "assent_installation", column, "1", mask);
    }
    for table in ["assent_installation", "assent_continuity"] {
        let remove = format!("CREATE TABLE backup AS SELECT * FROM {table}; DELETE FROM {table}");
        open_store(&server).execute_batch(&remove).unwrap();
        expect_refusal(table).await;
        let restore = format!("INSERT INTO {table} SELECT * FROM backup; DROP TABLE backup");
        open_store(&server).execute_batch(&restore).unwrap();
    }
    flip_bits(&server, "assent_continuity", "status", "1", 1);
    server.restart().await;
    server.wait_until_health_contains("the row of assent_continuity is damaged").await;
}
