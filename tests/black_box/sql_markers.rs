//! Tests the markers of `builtin:sql`: which request and database they match, and their retention.

use crate::harness::{
    accounts::{self, build_add_step, call_add_phase, generate_unique_id, get_balance},
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    sql_proxy::{InjectedFault, SqlProxy},
    *,
};

/// The `FROM` and `WHERE` clauses that select only the marker rows of steps.
const STEP_MARKERS: &str = "FROM assent_markers WHERE transaction_id <> ''";

/// Creates the account tables in `db`, and serves them as the participant `bank`.
async fn serve_bank(db: &TestDatabase) -> Server {
    accounts::create_accounts(db).await;
    accounts::serve_operations(db, "").await
}

/// Starts two servers of one installation, and returns `(original, copy)`.
/// The second runs on a copy of the first's store, with its hold released.
async fn serve_bank_and_copy(db: &TestDatabase) -> (Server, Server) {
    let mut original = serve_bank(db).await;
    original.kill();
    let directory = accounts::create_directory(&accounts::format_config("bank"), &db.url);
    let mut copy = directory.build_command("cp");
    assert!(
        copy.arg("-a")
            .arg(original.directory.path("assent-data"))
            .arg(".")
            .status()
            .unwrap()
            .success()
    );
    original.restart().await;
    let copy = directory.start_server().await;
    if copy.directory.run_command_line("store reconcile").await.code == Some(0) {
        copy.directory
            .run_command_line("store end-recovery --reason copied")
            .await
            .assert_exit(0, &[]);
    }
    (original, copy)
}

/// Creates the manual-commit transaction `id` with `step`, and asserts that it becomes prepared.
async fn run_until_prepared(server: &Server, id: &str, step: Value) {
    let request = json!({ "id": id, "commit": "manual", "timeout_seconds": 600, "steps": [step] });
    let transaction = server.run_transaction(request).await;
    assert_eq!(transaction["state"], "prepared", "{transaction}");
}

/// Changes the URL of the database `bank` to `url`, and reloads the config.
async fn set_database_url(server: &Server, url: &str) {
    server.directory.write_file("bank.url", url);
    server.post("/v1/reload", "").await.expect_ok();
}

/// Returns the view of transaction `id` once it is committed, rolled back or parked.
async fn wait_until_finished_or_parked(server: &Server, id: &str) -> Value {
    let is_finished =
        |view: &Value| ["committed", "rolled_back"].iter().any(|state| view["state"] == *state);
    server.wait_for_transaction(id, |view| view["parked"] == true || is_finished(view)).await
}

test_on_databases!(marker_matches_only_request_that_wrote_it, Sqlite);
async fn marker_matches_only_request_that_wrote_it(db: &TestDatabase) {
    let (original, copy) = serve_bank_and_copy(db).await;
    let build_request =
        |id, amount| json!({ "id": id, "steps": [build_add_step("saga", 1, amount)] });
    for id in ["different", "same"] {
        assert_eq!(original.run_transaction(build_request(id, 5)).await["state"], "committed");
    }
    let different = copy.run_transaction(build_request("different", 7)).await;
    assert_eq!(different["state"], "rolled_back", "{different}");
    assert_contains(&different["steps"][0]["last_error"], "MARKER_CONFLICT");
    let same = copy.run_transaction(build_request("same", 5)).await;
    assert_eq!(same["steps"][0]["output"]["account"]["balance"], 110, "{same}");

    // The original applies and compensates this one, so a repeat may not report it as applied.
    let compensated_request =
        json!({ "id": "undone", "commit": "manual", "steps": [build_add_step("saga", 1, 9)] });
    original.run_transaction(compensated_request.clone()).await;
    original.send_decision("undone", "rollback").await.expect_ok();
    original.wait_until_finished("undone").await;
    assert_eq!(copy.run_transaction(compensated_request).await["state"], "rolled_back");
    assert_eq!(db.query("SELECT amount FROM ledger ORDER BY amount").await, ["-9", "5", "5", "9"]);
}

test_on_databases!(different_request_with_same_id_cannot_compensate_step);
async fn different_request_with_same_id_cannot_compensate_step(db: &TestDatabase) {
    let (original, mut copy) = serve_bank_and_copy(db).await;
    run_until_prepared(&original, "t", build_add_step("saga", 1, 5)).await;
    // The copy's action stays in doubt, so its rollback compensates without an output.
    let proxy = SqlProxy::start(&db.url).await;
    set_database_url(&copy, &proxy.url).await;
    proxy.inject_fault("BEGIN", InjectedFault::Delay);
    copy.begin_transaction(
        json!({ "id": "t", "commit": "manual", "steps": [build_add_step("saga", 1, 7)] }),
    )
    .await;
    proxy.wait_for_matches(1).await;
    copy.post("/v1/transactions/t/rollback?wait_seconds=0", "").await.expect_ok();
    copy.kill();
    proxy.release();
    copy.restart().await;
    assert_eq!(copy.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(get_balance(db, 1).await, 105);

    original.send_decision("t", "rollback").await.expect_ok();
    assert_eq!(original.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(get_balance(db, 1).await, 100);
}

test_on_databases!(different_request_with_same_id_cannot_complete_branch);
async fn different_request_with_same_id_cannot_complete_branch(db: &TestDatabase) {
    let (original, copy) = serve_bank_and_copy(db).await;
    let id = generate_unique_id();
    run_until_prepared(&original, &id, build_add_step("two-phase", 1, 5)).await;
    let branches = db.list_prepared_branches(&id).await;
    let steps = [build_add_step("two-phase", 1, 7)];
    let transaction =
        copy.run_transaction(json!({ "id": id, "commit": "auto", "steps": steps })).await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    wait_until("the copy's sweep has seen the branch", async || {
        copy.directory.read_log().contains("belongs to another request")
    })
    .await;
    assert_eq!(db.list_prepared_branches(&id).await, branches);
    original.send_decision(&id, "commit").await.expect_ok();
    assert_eq!(original.wait_until_finished(&id).await["state"], "committed");
    assert_eq!(db.query("SELECT amount FROM ledger").await, ["5"]);
}

test_on_databases!(compensation_against_different_database_parks, Sqlite);
async fn compensation_against_different_database_parks(db: &TestDatabase) {
    let server = serve_bank(db).await;
    let other = TestDatabase::create(db.kind).await;
    accounts::create_accounts(&other).await;
    let modes =
        if db.kind == DatabaseKind::Sqlite { &["saga"][..] } else { &["saga", "two-phase"] };
    let ids: Vec<_> = modes.iter().map(|_| generate_unique_id()).collect();
    for (account, (id, mode)) in ids.iter().zip(modes).enumerate() {
        run_until_prepared(&server, id, build_add_step(mode, account, -30)).await;
    }
    set_database_url(&server, &other.url).await;
    for id in &ids {
        server
            .post(&format!("/v1/transactions/{id}/rollback?wait_seconds=0"), "")
            .await
            .expect_ok();
        let transaction = wait_until_finished_or_parked(&server, id).await;
        assert_eq!((get_balance(db, 0).await, get_balance(&other, 0).await), (70, 100));
        assert_eq!(transaction["parked"], true, "{transaction}");
        assert_contains(&transaction["steps"][0]["last_error"], "databases.bank.url");
    }

    set_database_url(&server, &db.url).await;
    server
        .directory
        .run_command_line("tx retry --parked --reason restored")
        .await
        .assert_exit(0, &[]);
    server.wait_until_none_open().await;
    assert_eq!(db.query("SELECT id FROM account WHERE balance <> 100").await, [""; 0]);
    drop(server);
    other.remove().await;
}

test_on_databases!(in_doubt_action_is_not_repeated_in_different_database);
async fn in_doubt_action_is_not_repeated_in_different_database(db: &TestDatabase) {
    let proxy = SqlProxy::start(&db.url).await;
    let other = TestDatabase::create(db.kind).await;
    tokio::join!(accounts::create_accounts(db), accounts::create_accounts(&other));
    let mut server = accounts::create_directory(&accounts::format_config("bank"), &proxy.url)
        .start_server()
        .await;
    proxy.inject_fault("COMMIT", InjectedFault::LoseReply);
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_add_step("deferred", 1, 5)] }))
        .await;
    wait_until("the database has committed", async || get_balance(db, 1).await == 105).await;
    server.kill();
    proxy.release();
    server.directory.write_file("bank.url", &other.url);
    server.restart().await;
    let transaction = wait_until_finished_or_parked(&server, "t").await;
    assert_eq!(get_balance(&other, 1).await, 100);
    assert_eq!(transaction["parked"], true, "{transaction}");
    drop(server);
    other.remove().await;
}

test_on_databases!(marker_outputs_are_encrypted_and_survive_key_rotation);
async fn marker_outputs_are_encrypted_and_survive_key_rotation(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let proxy = SqlProxy::start(&db.url).await;
    let mut server = accounts::create_directory(&accounts::format_config("bank"), &proxy.url)
        .start_server()
        .await;
    proxy.inject_fault("COMMIT", InjectedFault::LoseReply);
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_add_step("deferred", 1, 654_221)] }))
        .await;
    wait_until("the database has committed", async || get_balance(db, 1).await == 654_321).await;
    let stored = db.query(&format!("SELECT output {STEP_MARKERS}")).await;
    assert!(stored.len() == 1 && !stored[0].contains("balance"), "{stored:?}");
    server.directory.run_command_line("key rotate --reason yearly").await.assert_exit(0, &[]);
    server.kill();
    proxy.release();
    server.restart().await;
    assert_eq!(
        server.wait_until_finished("t").await["steps"][0]["output"]["account"]["balance"],
        654_321
    );
    assert_eq!(db.query("SELECT amount FROM ledger").await, ["654221"]);
}

test_on_databases!(only_expired_markers_of_finished_transactions_are_pruned, Sqlite);
async fn only_expired_markers_of_finished_transactions_are_pruned(db: &TestDatabase) {
    let mut server = serve_bank(db).await;
    let run_saga = async |server: &Server, id| {
        server.run_transaction(json!({ "id": id, "steps": [build_add_step("saga", 1, 1)] })).await
    };
    run_saga(&server, "final").await;
    // More than a page of rows with one `created_at`, of transactions that the store does not know.
    let rows: Vec<_> = (0..300).map(|number| format!("SELECT 'unknown-{number}' AS id")).collect();
    db.query(&format!(
        "INSERT INTO assent_markers SELECT installation, id, step, work, output, '2020-01-01 00:00:00'
         FROM assent_markers, ({}) ids WHERE transaction_id = 'final'",
        rows.join(" UNION ALL ")
    ))
    .await;
    db.query("UPDATE assent_markers SET created_at = '2020-01-01 00:00:00' WHERE transaction_id = 'final'").await;
    run_until_prepared(&server, "open", build_add_step("saga", 2, 1)).await;
    run_saga(&server, "newer").await;

    server.directory.write_file(
        "assent.toml",
        accounts::format_config("bank").replace("sweep_every", "keep_markers = '1s'\nsweep_every"),
    );
    server.restart().await;
    let select = format!(
        "SELECT transaction_id {STEP_MARKERS} AND transaction_id NOT LIKE 'unknown%' ORDER BY 1"
    );
    wait_until("the oldest marker is pruned", async || {
        db.query(&select).await == ["newer", "open"]
    })
    .await;
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    assert_eq!(db.query(&select).await, ["newer", "open"]);

    server.send_decision("open", "rollback").await.expect_ok();
    wait_until("the remaining markers are pruned", async || db.query(&select).await.is_empty())
        .await;
    assert_eq!(db.query(&format!("SELECT count(*) {STEP_MARKERS}")).await, ["300"]);
    assert_eq!((get_balance(db, 1).await, get_balance(db, 2).await), (102, 100));
}

test_on_databases!(legacy_plaintext_marker_deduplicates_repeated_call, Sqlite);
async fn legacy_plaintext_marker_deduplicates_repeated_call(db: &TestDatabase) {
    let server = serve_bank(db).await;
    server.run_transaction(json!({ "id": "first", "steps": [build_add_step("saga", 1, 5)] })).await;
    db.query(
        r#"INSERT INTO assent_markers (installation, transaction_id, step, work, output)
           SELECT installation, 'plain', step, work, '{"account":{"id":1,"balance":42}}'
           FROM assent_markers WHERE transaction_id = 'first'"#,
    )
    .await;
    run_until_prepared(&server, "plain", build_add_step("saga", 1, 5)).await;
    assert_eq!(
        server.get_transaction("plain").await["steps"][0]["output"]["account"]["balance"],
        42
    );
    server.send_decision("plain", "rollback").await.expect_ok();
    server.wait_until_finished("plain").await;
    assert_eq!(
        db.query("SELECT tx, amount FROM ledger ORDER BY tx").await,
        ["first 5", "plain -5"]
    );
}

/// Returns the phases of transaction `id` that `adapter call --resolve` reports as applied.
async fn list_applied_phases(directory: &TestDirectory, id: &str, mode: &str) -> Vec<&'static str> {
    let mut applied = Vec::new();
    for phase in ["prepare", "commit", "compensate"] {
        let line = format!(
            "adapter call bank --operation add --id {id} --mode {mode} --phase {phase} --resolve"
        );
        let output = directory.run_command_line(&line).await;
        if output.code == Some(0) {
            assert!(
                phase == "compensate" || output.text.contains(r#""balance":105"#),
                "{}",
                output.text
            );
            applied.push(phase);
        } else {
            output.assert_exit(3, &["not-applied"]);
        }
    }
    applied
}

test_on_databases!(resolve_reports_each_phase_and_changes_nothing, Sqlite);
async fn resolve_reports_each_phase_and_changes_nothing(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let directory = accounts::create_directory(&accounts::format_config("bank"), &db.url);
    assert_eq!(list_applied_phases(&directory, "unstarted", "saga").await, [""; 0]);
    assert!(db.connect().await.query("SELECT * FROM assent_markers").await.is_err());

    let scenarios: [(_, &[(_, &[&str])]); _] = [
        ("saga", &[("commit", &["commit"]), ("compensate", &["commit", "compensate"])]),
        ("saga", &[("compensate", &["compensate"])]),
        ("two-phase", &[("prepare", &["prepare"]), ("commit", &["prepare", "commit"])]),
        ("two-phase", &[("prepare", &["prepare"]), ("compensate", &["compensate"])]),
    ];
    for (account, (mode, calls)) in scenarios.into_iter().enumerate() {
        let id = generate_unique_id();
        for (phase, expected) in
            calls.iter().filter(|_| mode == "saga" || db.kind != DatabaseKind::Sqlite)
        {
            call_add_phase(&directory, &id, mode, phase, account).await.assert_exit(0, &[]);
            assert_eq!(
                list_applied_phases(&directory, &id, mode).await,
                *expected,
                "{mode} {phase}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs the servers, and the previous release in ASSENT_TEST_PREVIOUS_BINARY"]
async fn rolling_upgrade_completes_branches_prepared_by_other_release() {
    let variable = "ASSENT_TEST_PREVIOUS_BINARY";
    let previous_binary = std::env::var(variable).expect(variable);
    for kind in [DatabaseKind::Postgres, DatabaseKind::MySql] {
        let store = TestDatabase::create(DatabaseKind::Postgres).await;
        let db = TestDatabase::create(kind).await;
        accounts::create_accounts(&db).await;
        let create_directory = || {
            accounts::create_directory(&accounts::format_config("bank"), &db.url)
                .with_store(&store.url)
        };
        let mut previous = create_directory();
        previous.binary = previous_binary.clone();
        let mut previous = previous.start_server().await;
        let current = create_directory().start_server().await;

        let directions = [(&previous, &current), (&current, &previous)];
        for (account, (first, second)) in directions.into_iter().enumerate() {
            for (verb, expected) in [("commit", "committed"), ("rollback", "rolled_back")] {
                let id = generate_unique_id();
                run_until_prepared(first, &id, build_add_step("two-phase", account, 5)).await;
                // The transaction leaves the first node's memory, so that the second drives it.
                wait_until("the node is idle", async || first.count_in_memory().await == 0).await;
                second.send_decision(&id, verb).await.expect_ok();
                assert_eq!(second.wait_until_finished(&id).await["state"], expected);
            }
            assert_eq!(get_balance(&db, account).await, 105);
        }
        let select = format!(
            "SELECT count(*) {STEP_MARKERS} AND work = 'action' AND output LIKE 'assent1:%'"
        );
        assert_eq!(
            db.query(&select).await,
            ["0"],
            "the previous release cannot read encrypted marker outputs"
        );

        previous.kill();
        wait_until("outputs are encrypted", async || {
            current.run_transaction(json!({ "steps": [build_add_step("deferred", 2, 0)] })).await;
            db.query(&select).await != ["0"]
        })
        .await;
        drop(current);
        tokio::join!(db.remove(), store.remove());
    }
}
