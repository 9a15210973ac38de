//! One suite for every kind of database.

use std::{sync::Arc, time::Duration};

use crate::*;

const CREATE_SAMPLE_TABLE: &str = "DROP TABLE IF EXISTS sample; CREATE TABLE sample (
    id BIGINT PRIMARY KEY, amount DECIMAL(30, 2), note VARCHAR(20), day DATE, paid BOOLEAN
)";

/// Opens the database at `url` with a pool of one connection.
fn open_database(url: &str) -> Arc<Database> {
    let settings = toml::from_str(&format!("url = {url:?}\npool = 1")).unwrap();
    Database::open("test", &settings, None).unwrap()
}

/// Checks binding, row counts, failed transactions, deadlines and rollback on drop.
async fn check_connection_contract(database: &Database) {
    let mut connection = database.acquire().await.unwrap();
    connection.run_script(CREATE_SAMPLE_TABLE).await.unwrap();
    let insert = "INSERT INTO sample VALUES (?, ?, ?, ?, ?)";
    let amount = Value::Decimal("10.25".into());
    let row = [1.into(), amount, "é'?😀".into(), "2024-02-29".into(), Value::Null];
    assert_eq!(connection.run(insert, &row).await.unwrap().count, 1);
    let select = "SELECT * FROM sample WHERE id = ?";
    assert_eq!(connection.run(select, &[2.into()]).await.unwrap().count, 0);
    assert_eq!(
        connection.run(select, &[1.into()]).await.unwrap().to_json(),
        r#"[{"amount":10.25,"day":"2024-02-29","id":1,"note":"é'?😀","paid":null}]"#
    );
    let unchanged = connection.run("UPDATE sample SET note = note", &[]).await.unwrap();
    assert_eq!(unchanged.count, 1, "a row that matches counts, changed or not");

    connection.begin().await.unwrap();
    connection.run("DELETE FROM sample", &[]).await.unwrap();
    connection.run(insert, &row).await.unwrap();
    let duplicate_error = connection.run(insert, &row).await.err().unwrap();
    assert_eq!((duplicate_error.fault, duplicate_error.in_doubt), (Fault::Rejected, false));
    assert!(!connection.commit().await.unwrap_err().in_doubt, "a failed transaction cannot commit");
    connection.rollback().await;

    connection.begin().await.unwrap();
    connection.run("DELETE FROM sample", &[]).await.unwrap();
    connection.send_by = Some(assent_common::lease::SendDeadline {
        at: tokio::time::Instant::now() - Duration::from_millis(1),
        lease: None,
    });
    assert_eq!(connection.commit().await.unwrap_err().code, "TOO_LATE");
    connection.rollback().await;
    connection.send_by = None;
    assert_eq!(connection.run(select, &[1.into()]).await.unwrap().count, 1);

    connection.begin().await.unwrap();
    connection.run("DELETE FROM sample", &[]).await.unwrap();
    drop(connection);
    for _ in 0..5 {
        let rows = database.acquire().await.unwrap().run(select, &[1.into()]).await.unwrap();
        assert_eq!(rows.count, 1, "the open transaction must not come back from the pool");
    }
}

#[tokio::test]
async fn sqlite_meets_the_connection_contract() {
    let directory = tempfile::tempdir().unwrap();
    check_connection_contract(&open_database(&format!(
        "sqlite:{}/db?mode=rwc",
        directory.path().display()
    )))
    .await;
}

#[tokio::test]
#[ignore = "needs MySQL, MariaDB and PostgreSQL: set ASSENT_TEST_…_URL, as .ci/run does"]
async fn servers_meet_the_connection_contract() {
    for kind in ["MYSQL", "MARIADB", "POSTGRES"] {
        check_connection_contract(&open_database(
            &std::env::var(format!("ASSENT_TEST_{kind}_URL")).unwrap(),
        ))
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn listener_receives_a_notification() {
    let database = open_database(&std::env::var("ASSENT_TEST_POSTGRES_URL").unwrap());
    let channel = uuid::Uuid::now_v7().to_string();
    let mut listener = database.listen(&channel).await.unwrap().unwrap();
    let mut connection = database.acquire().await.unwrap();
    connection.run("SELECT pg_notify(?, 'hello')", &[channel.into()]).await.unwrap();
    assert_eq!(listener.receive_notification().await.unwrap().as_deref(), Some("hello"));
}

#[tokio::test]
async fn sqlite_statement_past_its_deadline_releases_the_write_lock() {
    let directory = tempfile::tempdir().unwrap();
    let database =
        open_database(&format!("sqlite:{}/test.db?mode=rwc", directory.path().display()));
    let mut connection = database.acquire().await.unwrap();
    connection.begin().await.unwrap();
    let at = tokio::time::Instant::now() + Duration::from_millis(200);
    connection.send_by = Some(assent_common::lease::SendDeadline { at, lease: None });
    let endless =
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) FROM n";
    assert!(connection.run(endless, &[]).await.is_err());
    drop(connection);
    database.acquire().await.unwrap().begin().await.unwrap();
}

/// Runs `sql` with `values`, and returns its rows as JSON.
async fn query_json(connection: &mut Connection, sql: &str, values: &[Value]) -> String {
    connection.run(sql, values).await.unwrap().to_json()
}

#[tokio::test]
async fn sqlite_uses_synchronous_extra() {
    let directory = tempfile::tempdir().unwrap();
    let database = open_database(&format!("sqlite:{}/db?mode=rwc", directory.path().display()));
    let connection = &mut database.acquire().await.unwrap();
    assert_eq!(
        query_json(connection, "SELECT * FROM pragma_synchronous", &[]).await,
        r#"[{"synchronous":3}]"#
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn postgres_cast_does_not_truncate_sized_types() {
    let database = open_database(&std::env::var("ASSENT_TEST_POSTGRES_URL").unwrap());
    let connection = &mut database.acquire().await.unwrap();
    connection.run_script("CREATE TEMP TABLE sized (codes char(3)[], flags bit(4))").await.unwrap();
    let insert = "INSERT INTO sized VALUES (?, ?) RETURNING codes::text, flags::text";
    let stored = query_json(connection, insert, &["{USD,EUR}".into(), "1010".into()]).await;
    assert_eq!(stored, r#"[{"codes":"{USD,EUR}","flags":"1010"}]"#);
}

#[tokio::test]
#[ignore = "needs MySQL and MariaDB: set ASSENT_TEST_…_URL, as .ci/run does"]
async fn mysql_reads_small_numbers_and_rejects_bad_values() {
    for kind in ["MYSQL", "MARIADB"] {
        let database = open_database(&std::env::var(format!("ASSENT_TEST_{kind}_URL")).unwrap());
        let connection = &mut database.acquire().await.unwrap();
        let table = "CREATE TEMPORARY TABLE small (a TINYINT(1) UNSIGNED, b TINYINT(1), day DATE);
                     INSERT INTO small VALUES (200, -5, NULL)";
        connection.run_script(table).await.unwrap();
        assert_eq!(
            query_json(connection, "SELECT a, b FROM small", &[]).await,
            r#"[{"a":200,"b":-5}]"#
        );
        for invalid_sql in
            ["UPDATE small SET day = STR_TO_DATE('x', '%Y')", "SIGNAL SQLSTATE 'U0001'"]
        {
            assert_eq!(
                connection.run_script(invalid_sql).await.err().unwrap().fault,
                Fault::Rejected,
                "{invalid_sql}"
            );
        }
    }
}
