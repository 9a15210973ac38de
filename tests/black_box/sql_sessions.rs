//! Tests the connections of `builtin:sql`: session isolation between steps, and TLS requirements.

use crate::harness::{
    accounts::{self, build_add_step, build_sql_step, format_operation},
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    sql_proxy::{InjectedFault, SqlProxy},
    *,
};

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn changed_search_path_does_not_apply_step_twice() {
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    db.query(
        "CREATE SCHEMA tenant; CREATE TABLE tenant.entry (id text); CREATE TABLE booking (id text)",
    )
    .await;
    let switch = [
        json!("SELECT set_config('search_path', 'tenant', false)"),
        json!("INSERT INTO entry VALUES (:transaction)"),
        json!({ "sql": "SELECT 1 AS one", "returns": "rows" }),
    ];
    let book = [json!("INSERT INTO public.booking VALUES (:transaction)")];
    let operations =
        format_operation("switch", &switch, &[]) + &format_operation("book", &book, &[]);
    let proxy = SqlProxy::start(&db.url).await;
    let server =
        accounts::create_directory(&(accounts::format_config("bank") + &operations), &proxy.url)
            .start_server()
            .await;
    let ids = ["a", "b", "c", "d"];
    for id in ids {
        let steps = [build_sql_step("switch", "saga", json!({}))];
        let switched =
            server.run_transaction(json!({ "steps": steps, "timeout_seconds": 20 })).await;
        assert_eq!(switched["state"], "committed", "{switched}");
        proxy.inject_fault("COMMIT", InjectedFault::LoseReply);
        server
            .begin_transaction(
                json!({ "id": id, "steps": [build_sql_step("book", "saga", json!({}))] }),
            )
            .await;
        proxy.wait_for_matches(1).await;
        proxy.release();
        assert_eq!(server.wait_until_finished(id).await["state"], "committed");
    }
    assert_eq!(db.query("SELECT id FROM booking ORDER BY id").await, ids);
    assert_eq!(db.query("SELECT count(*) FROM tenant.entry").await, ["4"]);
    assert_eq!(
        db.query("SELECT schemaname FROM pg_tables WHERE tablename = 'assent_markers'").await,
        ["public"]
    );
    db.remove().await;
}

test_on_databases!(session_state_does_not_leak_between_steps);
async fn session_state_does_not_leak_between_steps(db: &TestDatabase) {
    let lock_name = accounts::generate_unique_id();
    let (changes, state) = if db.kind == DatabaseKind::Postgres {
        let changes = [
            "SELECT set_config('TimeZone', 'Asia/Shanghai', false)",
            "SELECT set_config('synchronous_commit', 'off', false) || set_config('lock_timeout', '0', false)",
            "SELECT pg_advisory_lock(7)",
            "SELECT set_config('role', 'pg_monitor', false)",
        ];
        let state = "current_setting('TimeZone'), current_setting('synchronous_commit'), \
            current_setting('lock_timeout'), current_user, (SELECT count(*) FROM pg_locks \
            WHERE locktype = 'advisory' AND pid = pg_backend_pid())";
        (changes.map(String::from).to_vec(), state.into())
    } else {
        db.query(
            "CREATE FUNCTION change_session() RETURNS INT NO SQL
             BEGIN SET time_zone = '+08:00', foreign_key_checks = 0; RETURN 1; END",
        )
        .await;
        let changes = vec![
            format!("SELECT change_session(), GET_LOCK('{lock_name}', 0), LAST_INSERT_ID(7)"),
            "SELECT @tenant := 'first'".into(),
        ];
        let state = format!(
            "@@time_zone, @@foreign_key_checks, LAST_INSERT_ID(), IS_USED_LOCK('{lock_name}') <=> CONNECTION_ID()"
        );
        (changes, state)
    };
    let build_read_statement = |state: &str| json!({ "sql": format!("SELECT concat_ws(' ', {state}) AS state"), "returns": "rows" });
    let variable = if db.kind == DatabaseKind::Postgres { "1" } else { "@tenant" };
    let mut operations = format_operation("read", &[build_read_statement(&state)], &[]);
    operations += &format_operation("variable", &[build_read_statement(variable)], &[]);
    for (index, change) in changes.iter().enumerate() {
        let statements = [json!({ "sql": change, "returns": "rows" })];
        operations += &format_operation(&format!("change{index}"), &statements, &[]);
    }
    let server = accounts::serve_operations(db, &operations).await;
    let run_operation = async |operation: &str, mode| {
        let steps = [build_sql_step(operation, mode, json!({}))];
        let mut transaction = server
            .run_transaction(json!({ "steps": steps, "commit": "auto", "timeout_seconds": 20 }))
            .await;
        assert_eq!(transaction["state"], "committed", "{transaction}");
        transaction["steps"][0]["output"].take()
    };
    let expected = [run_operation("read", "saga").await, run_operation("variable", "saga").await];
    for (index, mode) in
        (0..changes.len()).flat_map(|index| [(index, "saga"), (index, "two-phase")])
    {
        run_operation(&format!("change{index}"), mode).await;
        // The pool rotates through its connections, so read several times.
        for (operation, expected) in ["read", "variable"].into_iter().zip(&expected) {
            for _ in 0..4 {
                assert_eq!(
                    run_operation(operation, "saga").await,
                    *expected,
                    "after {}",
                    changes[index]
                );
            }
        }
    }
}

test_on_databases!(non_local_database_requires_verified_tls);
async fn non_local_database_requires_verified_tls(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    // The resolver reads this as 127.0.0.1, but to Assent it is a host name like any other.
    let url = db.url.replace("127.0.0.1", "127.1");
    let server =
        accounts::create_directory(&accounts::format_config("bank"), &url).start_server().await;
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_add_step("deferred", 1, 5)] }))
        .await;
    let has_outcome =
        |view: &Value| view["state"] == "committed" || view["steps"][0]["last_error"].is_object();
    assert_contains(
        &server.wait_for_transaction("t", has_outcome).await["steps"][0]["last_error"],
        "ssl-ca=PATH",
    );
    assert_eq!(accounts::get_balance(db, 1).await, 100);

    let mode = if db.kind == DatabaseKind::Postgres { "disable" } else { "disabled" };
    server.directory.write_file("bank.url", format!("{url}?sslmode={mode}"));
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
    assert_eq!(accounts::get_balance(db, 1).await, 105);
}
