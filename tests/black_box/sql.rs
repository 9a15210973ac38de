//! Tests `builtin:sql` in local transactions, and the limits of the SQL capability.

use futures_util::future::join_all;

use crate::harness::{
    accounts::{self, build_add_step, call_add_phase, get_balance},
    databases::{DatabaseClient, DatabaseKind, TestDatabase, test_on_databases},
    sql_proxy::{InjectedFault, SqlProxy},
    *,
};

/// Serves the bank on `db`. Each of `operations` is an operation name and its statements in TOML.
async fn serve_bank_with_operations(db: &TestDatabase, operations: &[(&str, &str)]) -> Server {
    accounts::create_accounts(db).await;
    let mut config = accounts::format_config("bank");
    for (name, statements) in operations {
        config += &format!(
            "[participants.bank.settings.operations.{name}]\nstatements = [{statements}]\n"
        );
    }
    accounts::create_directory(&config, &db.url).start_server().await
}

/// Runs `step`, asserts that its transaction rolls back, and returns the step's error message.
async fn run_until_refused(server: &Server, step: Value) -> String {
    let transaction = server.run_transaction(json!({ "steps": [step], "commit": "auto" })).await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    transaction["steps"][0]["last_error"]["message"].as_str().unwrap().into()
}

/// Serves the bank on SQLite with a pool of one connection, and with `old_setting` replaced by
/// `new_setting` in its config. The returned client holds the database's write lock.
async fn serve_locked_bank(
    old_setting: &str,
    new_setting: &str,
) -> (TestDatabase, Server, DatabaseClient) {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    accounts::create_accounts(&db).await;
    let config = accounts::format_config("bank")
        .replace("lock_timeout = '1s'", "lock_timeout = '1h'\npool = 1")
        .replace(old_setting, new_setting);
    let server = accounts::create_directory(&config, &db.url).start_server().await;
    let mut lock_holder = db.connect().await;
    lock_holder.query("BEGIN IMMEDIATE").await.unwrap();
    (db, server, lock_holder)
}

#[tokio::test]
async fn steps_waiting_for_connection_pool_do_not_park() {
    let (db, server, mut lock_holder) =
        serve_locked_bank("park_after = 1000", "park_after = 1").await;
    let ids = ["a", "b"];
    for id in ids {
        server
            .begin_transaction(
                json!({ "id": id, "steps": [build_add_step("deferred", 1, 5)], "wait_seconds": 0 }),
            )
            .await;
    }
    let deferred_transaction = wait_for_value("one transaction gets no connection", async || {
        let transactions = join_all(ids.map(|id| server.get_transaction(id))).await;
        transactions.into_iter().find(|view| view["steps"][0]["last_error"].is_object())
    })
    .await;
    assert_eq!(
        deferred_transaction["steps"][0]["last_error"]["code"], "BUSY",
        "{deferred_transaction}"
    );
    assert_ne!(deferred_transaction["parked"], true);
    lock_holder.query("COMMIT").await.unwrap();
    server.wait_until_none_open().await;
    assert_eq!(get_balance(&db, 1).await, 110);
}

#[tokio::test]
async fn connection_wait_times_out_before_call_timeout() {
    let (db, server, mut lock_holder) =
        serve_locked_bank("call_timeout = '60s'", "call_timeout = '2s'").await;
    let ids = ["a", "b", "c", "d", "e", "f"];
    let build_request =
        |id| json!({ "id": id, "steps": [build_add_step("deferred", 1, 5)], "wait_seconds": 0 });
    join_all(ids.map(|id| server.begin_transaction(build_request(id)))).await;
    // The first error comes from the wait before the call, the second from inside the sandbox.
    for expected_message in
        ["timed out waiting for a database connection", "every connection to bank is in use"]
    {
        wait_for_value(expected_message, async || {
            let transactions = join_all(ids.map(|id| server.get_transaction(id))).await;
            let mut errors = transactions.iter().map(|view| &view["steps"][0]["last_error"]);
            errors
                .any(|error| {
                    error["code"] == "BUSY" && error.to_string().contains(expected_message)
                })
                .then_some(())
        })
        .await;
    }
    lock_holder.query("COMMIT").await.unwrap();
    server.wait_until_none_open().await;
    assert_eq!(get_balance(&db, 1).await, 130);
}

test_on_databases!(steps_apply_refuse_and_compensate, Sqlite);
async fn steps_apply_refuse_and_compensate(db: &TestDatabase) {
    let failing_statements =
        r#""UPDATE account SET balance = 0", "INSERT INTO account VALUES (1, 1)""#;
    let server = serve_bank_with_operations(db, &[("half", failing_statements)]).await;
    let steps = [
        build_add_step("saga", 1, -30),
        build_add_step("pivot", 2, 20),
        build_add_step("deferred", 3, 10),
    ];
    let transaction = server.run_transaction(json!({ "id": "paid", "steps": steps })).await;
    assert_eq!(transaction["state"], "committed", "{transaction}");
    assert_eq!(transaction["steps"][0]["output"], json!({ "account": { "id": 1, "balance": 70 } }));
    // Ids that differ only in case are different transactions, whatever the collation.
    let transaction = server
        .run_transaction(json!({ "id": "PAID", "steps": [build_add_step("saga", 1, -30)] }))
        .await;
    assert_eq!(transaction["steps"][0]["output"]["account"]["balance"], 40);

    let transaction = server
        .run_transaction(
            json!({ "steps": [build_add_step("saga", 2, 500), build_add_step("saga", 1, -500)] }),
        )
        .await;
    assert_eq!(transaction["state"], "rolled_back");
    assert_contains(&transaction["steps"][1]["last_error"], "no funds");
    assert_contains(
        run_until_refused(&server, build_add_step("saga", 1, 7_654_321)).await.to_lowercase(),
        "constraint",
    );
    assert_contains(
        run_until_refused(&server, build_step("half", "bank", "pivot")).await,
        "statement 2",
    );
    assert_contains(
        run_until_refused(&server, build_step("add", "bank", "saga")).await,
        "no value for :input.amount",
    );
    let balances = db.query("SELECT balance FROM account WHERE id < 4 ORDER BY id").await;
    assert_eq!(balances, ["100", "40", "120", "110"]);
    assert!(!server.directory.read_log().contains("76543"), "a value reached the log");
}

test_on_databases!(decimal_values_keep_full_precision, Sqlite);
async fn decimal_values_keep_full_precision(db: &TestDatabase) {
    let (decimal_type, json_type) = match db.kind {
        DatabaseKind::Sqlite => ("TEXT", "TEXT"),
        DatabaseKind::Postgres => ("NUMERIC(30, 2)", "JSONB"),
        _ => ("DECIMAL(30, 2)", "JSON"),
    };
    db.query(&format!("CREATE TABLE claim (total {decimal_type}, items {json_type}, day DATE, who TEXT, note TEXT, memo TEXT)")).await;
    let statements = r#""INSERT INTO claim VALUES (:input.total, :input.items, :input.days.1, :context, :input.note, :input.memo?)",
        { sql = "SELECT total, day, who, note, memo FROM claim WHERE total = :input.total", returns = "claims" }"#;
    let server = serve_bank_with_operations(db, &[("keep", statements)]).await;
    let request = r#"{"wait_seconds": 60, "context": "李", "steps": [{
        "name": "a", "participant": "bank", "mode": "pivot", "operation": "keep",
        "input": {"total": 1234567890123456789012.10, "items": [0.10], "days": [0, "2024-02-29"],
                  "context": "spoof", "note": "'); DROP TABLE claim; -- :step 😀"}}]}"#;
    let reply = server.post("/v1/transactions", request).await;
    assert_eq!(
        reply.json["steps"][0]["output"]["claims"][0]["note"], "'); DROP TABLE claim; -- :step 😀",
        "{}",
        reply.text
    );
    assert_contains(&reply.text, r#"{"day":"2024-02-29","memo":null,"#);
    assert_contains(&reply.text, "1234567890123456789012.10");
    assert_eq!(db.query("SELECT total, who FROM claim").await, ["1234567890123456789012.10 李"]);
    assert_contains(&db.query("SELECT items FROM claim").await[0], "[0.1");
    if db.kind != DatabaseKind::Sqlite {
        assert_contains(&reply.text, r#""total":1234567890123456789012.10,"#);
    }
}

test_on_databases!(conflicting_column_names_are_refused_and_time_format_is_preserved);
async fn conflicting_column_names_are_refused_and_time_format_is_preserved(db: &TestDatabase) {
    db.query("CREATE TABLE shift (opens TIME(3)); INSERT INTO shift VALUES ('09:05:03.125')").await;
    let format_select =
        |columns| format!("{{ sql = 'SELECT {columns} FROM shift', returns = 'rows' }}");
    let lossy = format_select("1 AS n, 2 AS n");
    let lossless = format_select("opens, opens");
    let server = serve_bank_with_operations(db, &[("lossy", &lossy), ("whole", &lossless)]).await;
    assert_contains(
        run_until_refused(&server, build_step("lossy", "bank", "pivot")).await,
        "rename one with AS",
    );
    let transaction =
        server.run_transaction(json!({ "steps": [build_step("whole", "bank", "pivot")] })).await;
    assert_eq!(transaction["steps"][0]["output"]["rows"], json!([{ "opens": "09:05:03.125" }]));
}

test_on_databases!(each_phase_applies_once_in_any_order, Sqlite);
async fn each_phase_applies_once_in_any_order(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let directory = accounts::create_directory(&accounts::format_config("bank"), &db.url);
    let resolve_arguments =
        ["adapter", "call", "bank", "--operation", "add", "--id", "a", "--resolve"];
    call_add_phase(&directory, "b", "saga", "compensate", 1).await.assert_exit(0, &[]);
    call_add_phase(&directory, "b", "saga", "commit", 1)
        .await
        .assert_exit(3, &["refused", "already been compensated"]);
    directory.run_command(&resolve_arguments).await.assert_exit(3, &["not-applied"]);
    for _ in 0..2 {
        call_add_phase(&directory, "a", "saga", "commit", 1)
            .await
            .assert_exit(0, &[r#""balance":105"#]);
    }
    directory.run_command(&resolve_arguments).await.assert_exit(0, &[r#""balance":105"#]);
    // Neither call receives the action's output, so the statements must get it from the marker.
    for _ in 0..2 {
        call_add_phase(&directory, "a", "saga", "compensate", 1).await.assert_exit(0, &[]);
    }
    assert_eq!(db.query("SELECT * FROM ledger ORDER BY amount").await, ["a -5", "a 5"]);
    assert_eq!(get_balance(db, 1).await, 100);
}

test_on_databases!(concurrent_compensations_block_late_actions_without_deadlock);
async fn concurrent_compensations_block_late_actions_without_deadlock(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let proxy = SqlProxy::start(&db.url).await;
    let directory = accounts::create_directory(&accounts::format_config("bank"), &proxy.url);
    let call_all = async |phase| {
        let call_one = async |index| {
            call_add_phase(&directory, &format!("t{index}"), "saga", phase, index).await
        };
        join_all((0..10).map(call_one)).await
    };
    call_add_phase(&directory, "first", "saga", "compensate", 0).await.assert_exit(0, &[]);
    // All ten reach their `COMMIT`, which shows that none waits for another's lock.
    proxy.inject_fault("COMMIT", InjectedFault::Delay);
    let (compensate_outputs, ()) = tokio::join!(call_all("compensate"), async {
        proxy.wait_for_matches(10).await;
        proxy.release();
    });
    compensate_outputs.iter().for_each(|output| output.assert_exit(0, &["applied"]));
    call_all("commit")
        .await
        .iter()
        .for_each(|output| output.assert_exit(3, &["already been compensated"]));
    assert_eq!(db.query("SELECT count(*) FROM ledger").await, ["0"]);
}

test_on_databases!(lost_commit_reply_is_unknown_and_applies_once);
async fn lost_commit_reply_is_unknown_and_applies_once(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let proxy = SqlProxy::start(&db.url).await;
    let server = accounts::create_directory(&accounts::format_config("bank"), &proxy.url)
        .start_server()
        .await;
    proxy.inject_fault("COMMIT", InjectedFault::LoseReply);
    server.begin_transaction(json!({ "id": "t", "steps": [build_add_step("saga", 1, 5)] })).await;
    proxy.wait_for_matches(1).await;
    proxy.release();
    let transaction = server.wait_until_finished("t").await;
    assert_contains(&transaction["history"], "unknown");
    assert_eq!(transaction["steps"][0]["output"]["account"]["balance"], 105);
    assert_eq!(db.query("SELECT * FROM ledger").await, ["t 5"]);
}

test_on_databases!(lock_timeout_is_retried, Sqlite);
async fn lock_timeout_is_retried(db: &TestDatabase) {
    let server = serve_bank_with_operations(db, &[]).await;
    server.run_transaction(json!({ "steps": [build_add_step("saga", 1, 1)] })).await;
    let mut lock_holder = db.connect().await;
    lock_holder.query("BEGIN; UPDATE account SET balance = 200 WHERE id = 1").await.unwrap();
    server.begin_transaction(json!({ "id": "t", "steps": [build_add_step("saga", 1, 5)] })).await;
    let has_lock_timeout =
        |view: &Value| view["steps"][0]["last_error"].to_string().to_lowercase().contains("lock");
    let history = server.wait_for_transaction("t", has_lock_timeout).await["history"].to_string();
    assert!(history.contains("retry") && !history.contains("unknown"), "{history}");
    lock_holder.query("COMMIT").await.unwrap();
    assert_eq!(
        server.wait_until_finished("t").await["steps"][0]["output"]["account"]["balance"],
        205
    );
}

test_on_databases!(timed_out_call_leaves_no_open_database_transaction);
async fn timed_out_call_leaves_no_open_database_transaction(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let config = accounts::format_config("bank")
        .replace("lock_timeout = '1s'", "lock_timeout = '60s'\npool = 1")
        .replace("call_timeout = '60s'", "call_timeout = '2s'");
    let server = accounts::create_directory(&config, &db.url).start_server().await;
    for mode in ["saga", "two-phase"] {
        let id = accounts::generate_unique_id();
        let mut lock_holder = db.connect().await;
        let lock = if db.kind == DatabaseKind::Postgres {
            "BEGIN; LOCK ledger"
        } else {
            "LOCK TABLES ledger WRITE"
        };
        lock_holder.query(lock).await.unwrap();
        server
            .begin_transaction(
                json!({ "id": id, "commit": "auto", "steps": [build_add_step(mode, 1, 5)] }),
            )
            .await;
        server
            .wait_for_transaction(&id, |view| {
                view["steps"][0]["last_error"]["code"] == "CALL_TIMEOUT"
            })
            .await;
        lock_holder.close().await;
        assert_eq!(server.wait_until_finished(&id).await["state"], "committed");
    }
    assert_eq!(get_balance(db, 1).await, 110, "an abandoned update was committed with later work");
}

test_on_databases!(statements_cannot_escape_transaction_or_exceed_limits, Sqlite);
async fn statements_cannot_escape_transaction_or_exceed_limits(db: &TestDatabase) {
    let cases = [
        ("commit", "COMMIT", "must start with"),
        ("xa", "/* SELECT */ XA END 'other'", "must start with"),
        ("ddl", "CREATE TABLE more (id INT)", "must start with"),
        ("second", "SELECT 1; COMMIT", "one statement"),
        ("markers", "DELETE FROM Assent_Markers", "only the host"),
        ("rows", "SELECT a.id FROM account a, account b, account c, account d", "10000 rows"),
        ("bytes", "SELECT :input AS i FROM account a, account b, account c", "4194304 bytes"),
        ("output", "SELECT :input AS i FROM account a, account b", "over 1 MiB"),
    ];
    let format_statements =
        |sql| format!(r#""UPDATE account SET balance = 0", {{ sql = "{sql}", returns = "it" }}"#);
    let scripts = cases.map(|(name, sql, _)| (name, format_statements(sql)));
    let server = serve_bank_with_operations(
        db,
        &scripts.each_ref().map(|(name, statements)| (*name, statements.as_str())),
    )
    .await;
    for (name, _, expected) in cases {
        let step =
            merge_json(build_step(name, "bank", "pivot"), json!({ "input": "x".repeat(5000) }));
        assert_contains(run_until_refused(&server, step).await, expected);
    }
    assert_eq!(get_balance(db, 1).await, 100);
}

test_on_databases!(missing_create_privilege_reports_marker_table_ddl);
async fn missing_create_privilege_reports_marker_table_ddl(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let user = accounts::generate_unique_id();
    let mut url = url::Url::parse(&db.url).unwrap();
    let is_postgres = db.kind == DatabaseKind::Postgres;
    let password_clause = if is_postgres { "PASSWORD" } else { "IDENTIFIED BY" };
    db.query(&format!("CREATE USER {user} {password_clause} 'not-for-the-log'")).await;
    let grant =
        async |table| db.query(&format!("GRANT SELECT, INSERT, UPDATE ON {table} TO {user}")).await;
    grant("account").await;
    grant("ledger").await;
    url.set_username(&user).and(url.set_password(Some("not-for-the-log"))).unwrap();
    let server = accounts::create_directory(&accounts::format_config("bank"), url.as_str())
        .start_server()
        .await;

    server.begin_transaction(json!({ "id": "t", "steps": [build_add_step("saga", 1, 5)] })).await;
    let get_error_message =
        |view: &Value| view["steps"][0]["last_error"]["message"].as_str().unwrap_or("").to_owned();
    let message = get_error_message(
        &server
            .wait_for_transaction("t", |view| get_error_message(view).contains("CREATE TABLE"))
            .await,
    );
    db.query(&message[message.find("CREATE TABLE").unwrap()..message.rfind('[').unwrap()]).await;
    grant("assent_markers").await;
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");

    db.query(&format!("REVOKE UPDATE ON assent_markers FROM {user}")).await;
    server.begin_transaction(json!({ "id": "u", "steps": [build_add_step("saga", 1, 5)] })).await;
    server.wait_for_transaction("u", |view| get_error_message(view).contains("denied")).await;
    grant("assent_markers").await;
    assert_eq!(server.wait_until_finished("u").await["state"], "committed");
    assert!(!server.directory.read_log().contains("not-for-the-log"));
    drop(server);
    let drop_owned_sql = if is_postgres { format!("DROP OWNED BY {user};") } else { String::new() };
    db.query(&format!("{drop_owned_sql} DROP USER {user}")).await;
}

#[tokio::test]
async fn sqlite_refuses_two_phase_step_with_reason() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let server = serve_bank_with_operations(&db, &[]).await;
    assert_contains(
        run_until_refused(&server, build_add_step("two-phase", 1, 5)).await,
        "SQLite, which cannot prepare",
    );
    assert_eq!(get_balance(&db, 1).await, 100);
}

#[tokio::test]
async fn unavailable_database_does_not_block_others_and_its_url_is_reloaded() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    accounts::create_accounts(&db).await;
    let directory = accounts::create_directory(
        &(accounts::format_config("bank") + &accounts::format_config("other")),
        &db.url,
    );
    directory.write_file("other.url", "sqlite:missing/app.db");
    let server = directory.start_server().await;
    let other = merge_json(build_add_step("saga", 2, 5), json!({ "participant": "other" }));
    server.begin_transaction(json!({ "id": "t", "steps": [other] })).await;
    server.wait_for_transaction("t", |view| view["steps"][0]["last_error"].is_object()).await;
    assert_eq!(
        server.run_transaction(json!({ "steps": [build_add_step("saga", 1, 5)] })).await["state"],
        "committed"
    );

    assert_eq!(
        server.post("/v1/reload", "").await.expect_ok().to_string().matches("changed").count(),
        0
    );
    server.directory.write_file("other.url", &db.url);
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
    assert_eq!(get_balance(&db, 2).await, 105);
}

#[tokio::test]
async fn invalid_database_config_is_rejected_without_leaking_password() {
    let valid_config = accounts::format_config("bank");
    for (from, to, expected) in [
        ("databases = ['bank']", "", "add `databases = [\"bank\"]`"),
        ("databases = ['bank']", "databases = ['bonk']", "did you mean \"bank\"?"),
        ("{ file = 'bank.url' }", "'mysql://me:hunter/2@127.0.0.1/db'", "holds a password"),
        ("{ file = 'bank.url' }", "'oracle://127.0.0.1/db'", "start the URL with mysql://"),
        ("lock_timeout", "lock_timeout", "malformed"),
    ] {
        let url = if from == to { "mysql://me:hunter@127.0.0.1:port/db" } else { "sqlite:app.db" };
        let output = accounts::create_directory(&valid_config.replace(from, to), url)
            .run_command(&["check"])
            .await;
        output.assert_exit(1, &[expected]);
        assert!(!output.text.contains("hunter"), "{}", output.text);
    }
}

#[tokio::test]
async fn adapter_test_runs_sql_adapter_and_reports_no_sql_faults_injected() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    accounts::create_accounts(&db).await;
    let directory = accounts::create_directory(&accounts::format_config("bank"), &db.url);
    let observe_command = format!(
        "{} adapter call bank --operation look --mode pivot | grep -o '{{.*}}'",
        env!("CARGO_BIN_EXE_assent")
    );
    let observe_operation = "[participants.bank.settings.operations.look]\n\
        statements = [{ sql = 'SELECT sum(balance) AS total FROM account', rows = 1, returns = 'it' }]";
    directory.write_file("assent.toml", accounts::format_config("bank") + observe_operation);
    let input = r#"{"account": 1, "amount": 5}"#;
    let test_arguments = [
        "adapter",
        "test",
        "bank",
        "--operation",
        "add",
        "--input",
        input,
        "--observe",
        &observe_command,
    ];
    directory.run_command(&test_arguments).await.assert_exit(
        0,
        &["commit: /it/total +5", "rollback: no change", "none was injected into SQL"],
    );
    assert_eq!(get_balance(&db, 1).await, 110, "only the two commits may have an effect");
}

test_on_databases!(row_locks_are_released_when_node_freezes_mid_step);
async fn row_locks_are_released_when_node_freezes_mid_step(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let proxy = SqlProxy::start(&db.url).await;
    let config = accounts::format_config("bank").replace("'60s'", "'4s'");
    let server = accounts::create_directory(&config, &proxy.url).start_server().await;
    proxy.inject_fault("COMMIT", InjectedFault::Delay);
    server.begin_transaction(json!({ "steps": [build_add_step("deferred", 1, 5)] })).await;
    proxy.wait_for_matches(1).await;
    server.send_signal(rustix::process::Signal::STOP);
    let lock = "SELECT balance FROM account WHERE id = 1 FOR UPDATE NOWAIT";
    wait_until("the row is free", async || db.connect().await.query(lock).await.is_ok()).await;
    assert_eq!(get_balance(db, 1).await, 100);
}
