//! Backs up and restores a store of any kind, following the runbook.

use super::{
    MockBank, Server, TestDirectory,
    databases::{DatabaseKind, TestDatabase},
};

/// Participant settings under which a request lost in a restore has been applied or has expired
/// about 7 s after the hold begins.
pub const SHORT_SETTLE_CONFIG: &str = "call_timeout = '2s'\nsettle = '200ms'\npark_after = 3";

/// Creates a node's directory with `db` as its store, or with the default store if `db` is SQLite.
pub fn create_node_directory(db: &TestDatabase, bank: &MockBank) -> TestDirectory {
    let directory = TestDirectory::new(&bank.format_participant("bank", SHORT_SETTLE_CONFIG));
    if db.kind == DatabaseKind::Sqlite { directory } else { directory.with_store(&db.url) }
}

/// Backs up the store to the file `backup` while `server` runs.
pub async fn back_up_store(db: &TestDatabase, server: &Server) {
    match db.kind {
        DatabaseKind::Sqlite => {
            server.directory.run_command_line("store backup backup").await.assert_exit(0, &[])
        }
        _ => db.dump(&server.directory.path("backup")).await,
    }
}

/// Kills `server`, restores its file `backup`, and starts it again with no flags.
pub async fn restore_store(db: &TestDatabase, server: &mut Server) {
    server.kill();
    let directory = &server.directory;
    if db.kind == DatabaseKind::Sqlite {
        std::fs::rename(directory.path("assent-data"), directory.path("old-data")).unwrap();
        directory.run_command_line("store restore backup").await.assert_exit(0, &[]);
        std::fs::copy(directory.path("old-data/key"), directory.path("assent-data/key")).unwrap();
    } else {
        db.load(&directory.path("backup")).await;
    }
    server.restart().await;
}

/// Asserts that `server` reports `STORE_HELD`, and sends nothing to `bank` for 2 s.
pub async fn assert_is_held(server: &Server, bank: &MockBank) {
    let request_count = bank.request_count();
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!(bank.list_paths()[request_count..], [] as [&str; 0], "a held store made calls");
    let request = super::json!({ "steps": [super::build_step("new", "bank", "saga")] });
    server.post("/v1/transactions", request).await.assert_error(503, "STORE_HELD");
    server
        .directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["STORE_HELD", "assent store reconcile"]);
}
