//! Tests that this build opens and finishes the stores that the first build of each format wrote.

use std::{fs, path::Path};

use crate::{
    harness::{
        databases::{DatabaseKind, TestDatabase},
        *,
    },
    jobs::{create_job_table, wait_for_statuses},
};

/// A job source that allows no flow, so a row succeeds only if the store has its transaction.
const JOBS_CONFIG: &str =
    "[databases.app]\nurl.env = 'APP'\n[jobs.work]\ndatabase = 'app'\nflows = []";

/// Returns the paths `tests/fixtures/format-N{suffix}`, in order of N.
fn list_fixtures(suffix: &str) -> Vec<String> {
    let format_path =
        |version| format!("{}/tests/fixtures/format-{version}{suffix}", env!("CARGO_MANIFEST_DIR"));
    let paths: Vec<_> =
        (1..).map(format_path).take_while(|path| Path::new(path).is_dir()).collect();
    assert!(!paths.is_empty());
    paths
}

/// Creates a server directory with `config` and a copy of the SQLite store in `fixture`.
fn create_sqlite_directory(fixture: &str, config: &str) -> TestDirectory {
    let mut directory = TestDirectory::new(config);
    directory.env.insert("ASSENT_KEY", "B".repeat(42) + "A=");
    fs::create_dir(directory.path("assent-data")).unwrap();
    fs::copy(format!("{fixture}/assent.db"), directory.path("assent-data/assent.db")).unwrap();
    directory
}

#[tokio::test]
async fn sqlite_store_of_each_format_finishes_transactions_on_stored_adapter() {
    for fixture in list_fixtures("") {
        finish_transactions(create_sqlite_directory(&fixture, ""), &fixture, "").await;
    }
}

/// If a build derived different ids, a row that is restored after the upgrade would run twice.
#[tokio::test]
async fn job_row_transaction_id_is_stable_across_builds() {
    let application = TestDatabase::create(DatabaseKind::Sqlite).await;
    create_job_table(&application, &[]).await;
    application
        .query(
            "INSERT INTO transaction_job (type, data, context, ordering_key, create_time, assent_nonce)
             VALUES ('pay', '{}', 'ann', 'a', 5, 'nonce'), ('pay', '{}', 'ann', 'b', 5, NULL)",
        )
        .await;
    let mut directory = create_sqlite_directory(&list_fixtures("")[0], JOBS_CONFIG);
    directory.env.insert("APP", application.url.clone());
    let _server = directory.start_server().await;
    wait_for_statuses(&application, "invalid invalid").await;
    assert_eq!(
        application.query("SELECT transaction_id FROM transaction_job ORDER BY id").await,
        [
            "job-647b80dcbbe800fd-1215969e6b95c07d35331b2b5d940397-1",
            "job-647b80dcbbe800fd-5cc721336f79979a99aef0d51bf5fd9d-2"
        ]
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn postgres_store_of_each_format_finishes_transactions_and_job_rows() {
    finish_shared_stores(DatabaseKind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs MySQL: set ASSENT_TEST_MYSQL_URL, as .ci/run does"]
async fn mysql_store_of_each_format_finishes_transactions_and_job_rows() {
    finish_shared_stores(DatabaseKind::MySql).await;
}

/// Loads each `kind` fixture, and asserts that its open transactions and claimed job rows finish.
async fn finish_shared_stores(kind: DatabaseKind) {
    for fixture in list_fixtures(&format!("-{}", kind.name())) {
        let store = TestDatabase::create(kind).await;
        let application = TestDatabase::create(DatabaseKind::Sqlite).await;
        let mut directory = TestDirectory::new("").with_store(&store.url);
        let dump = directory
            .build_command("gzip")
            .args(["-dc", &format!("{fixture}/store.sql.gz")])
            .output();
        store.query(&String::from_utf8(dump.unwrap().stdout).unwrap()).await;
        application.query(&fs::read_to_string(format!("{fixture}/jobs.sql")).unwrap()).await;
        directory.env.insert("APP", application.url.clone());

        let server = finish_transactions(directory, &fixture, JOBS_CONFIG).await;
        wait_for_statuses(&application, "success success success success").await;
        assert_eq!(
            server.list_transaction_ids("").await.len(),
            4,
            "a claimed row started a second transaction"
        );
        drop(server);
        store.remove().await;
    }
}

/// Serves the store of `directory` with the archive of `fixture` and with `extra_config`. Repairs
/// and resumes its open transactions, and asserts that they commit.
async fn finish_transactions(
    directory: TestDirectory,
    fixture: &str,
    extra_config: &str,
) -> Server {
    let receiver = MockBank::start(true).await;
    // These use another adapter, so only the stored component can produce the outputs below.
    let participants =
        receiver.format_participant("quick", "") + &receiver.format_participant("held", "");
    let webhook_config = receiver.format_webhook_sink("hook");
    directory.write_file(
        "assent.toml",
        format!("retention.archive = 'archive'\n{participants}{webhook_config}{extra_config}"),
    );
    let copy_status =
        directory.build_command("cp").args(["-r", &format!("{fixture}/archive"), "."]).status();
    assert!(copy_status.unwrap().success());
    let server = directory.start_server().await;
    assert_contains(server.get("/v1/transactions/archived").await.text, r#""input":10.50"#);

    let open_ids = server.list_transaction_ids("").await;
    assert_eq!((open_ids.len(), server.list_transaction_ids("parked=true").await.len()), (4, 2));
    server
        .directory
        .run_command_line("participant resume held --reason upgraded")
        .await
        .assert_exit(0, &[]);
    let mark_command = "tx mark-applied --parked --step a --reason upgraded";
    wait_until("both parked steps are marked as applied", async || {
        server.directory.run_command_line(mark_command).await.code == Some(0)
    })
    .await;
    let mut reply_bodies = String::new();
    for id in &open_ids {
        assert_eq!(server.wait_until_finished(id).await["state"], "committed");
        reply_bodies += &server.get(&format!("/v1/transactions/{id}")).await.text;
    }
    assert_eq!(reply_bodies.matches(r#""tag":"old","input":{"sum":10.50}"#).count(), 2 * 5);
    wait_until("old events are sent", async || {
        receiver.list_events().iter().any(|event| event["id"] == "archived/1")
    })
    .await;
    server.directory.run_command_line("audit verify").await.assert_exit(0, &["are intact"]);
    server
}
