//! The audit log, and the detection of tampering.

use crate::harness::{
    databases::{TestDatabase, test_on_databases},
    *,
};

test_on_databases!(audit_log_records_actions_and_denials_and_detects_tampering, Sqlite);
async fn audit_log_records_actions_and_denials_and_detects_tampering(db: &TestDatabase) {
    let config = MockBank::start(true).await.format_participant("bank", "");
    let nodes = start_nodes_for_store(db, || TestDirectory::new(&config).with_store(&db.url)).await;
    let directory = &nodes[0].directory;
    let pause = json!({ "participant": "bank", "reason": "month end" });
    let concurrent_pauses =
        nodes.iter().cycle().take(6).map(|node| node.post("/v1/participants/pause", &pause));
    futures_util::future::join_all(concurrent_pauses)
        .await
        .into_iter()
        .for_each(|reply| _ = reply.expect_ok());
    nodes[0].with_token("wrong").get("/v1/nodes").await;
    wait_until("the denial is in the audit log", async || {
        directory.run_command_line("audit list").await.text.contains("UNAUTHENTICATED")
    })
    .await;
    directory
        .run_command_line("audit list")
        .await
        .assert_exit(0, &["node_started", "admin", "participant_paused", "month end", "127.0.0.1"]);
    let verified = directory.run_command_line("audit verify").await;
    verified.assert_exit(0, &["are intact"]);
    let verify_command = format!("audit verify {}", verified.text.lines().last().unwrap());
    directory.run_command_line(&verify_command).await.assert_exit(0, &["are intact"]);
    directory
        .run_command_line("audit verify --includes 00")
        .await
        .assert_exit(1, &["restored from an older backup"]);
    directory
        .run_command_line(&format!("audit verify --key {}", "11".repeat(32)))
        .await
        .assert_exit(1, &["another key"]);

    let last = &db.query("SELECT MAX(number) FROM assent_audit").await[0];
    for (from, to, expected) in [
        ("3", "-3", "record 4 does not follow record 2"),
        ("1", "-1", "the records before 2 were removed"),
        (last, "-9", "were removed"),
        ("3", "99", "record 4 does not follow"),
        (last, "99", "record 99 was changed"),
    ] {
        db.query(&format!("UPDATE assent_audit SET number = {to} WHERE number = {from}")).await;
        directory
            .run_command_line("audit verify")
            .await
            .assert_exit(1, &["tampered with", expected]);
        db.query(&format!("UPDATE assent_audit SET number = {from} WHERE number = {to}")).await;
    }
    db.query(&format!("DELETE FROM assent_audit WHERE number = {last}")).await;
    nodes[0].post("/v1/participants/resume", &pause).await.expect_ok();
    directory.run_command_line("audit verify").await.assert_exit(1, &["does not follow"]);
}

#[tokio::test]
async fn audit_log_verifies_after_pruning() {
    let server = Server::start("retention.audit = '1s'").await;
    let list = async || server.directory.run_command_line("audit list").await.text;
    wait_until("the first record is pruned", async || {
        list().await.contains("audit_pruned") && !list().await.contains("node_started")
    })
    .await;
    server.directory.run_command_line("audit verify").await.assert_exit(0, &["are intact"]);
}
