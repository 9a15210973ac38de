//! Tests rotation of the data encryption key while transactions run.

use crate::harness::{
    databases::{TestDatabase, test_on_databases},
    *,
};

/// Builds a one-step request whose input is large enough to create a separate journal part.
fn build_request(id: &str, mode: &str) -> Value {
    let step = merge_json(build_step("a", "bank", mode), json!({ "input": "x".repeat(4000) }));
    json!({ "id": id, "timeout_seconds": 3600, "steps": [step] })
}

test_on_databases!(key_rotation_under_load_retires_old_key, Sqlite);
async fn key_rotation_under_load_retires_old_key(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let archive = tempfile::tempdir().unwrap();
    let retention = format!("[retention]\narchive = {:?}\nfailed = '1ms'", archive.path());
    let [old_key, new_key] = ["B", "C"].map(|letter| letter.repeat(42) + "A=");
    let nodes = start_nodes_for_store(db, || {
        let mut directory = TestDirectory::new(&(bank.format_participant("bank", "") + &retention))
            .with_store(&db.url);
        directory.env.remove("ASSENT_KEY");
        directory.env.insert("ASSENT_KEY_FILE", "keys".into());
        directory.write_file("keys", &old_key);
        directory
    });
    let mut nodes = nodes.await;
    let ids: Vec<_> = (0..300).map(|index| format!("t{index}")).collect();
    futures_util::future::join_all(
        ids.iter().map(|id| nodes[0].run_transaction(build_request(id, "two-phase"))),
    )
    .await;
    nodes[0].send_decision("t0", "rollback").await.expect_ok();
    wait_until("the transaction is archived", async || {
        nodes[0].list_transaction_ids("state=rolled_back").await.is_empty()
    })
    .await;

    let rotate_command = "key rotate --reason yearly";
    nodes[0].directory.run_command_line(rotate_command).await.assert_exit(1, &["no newer key"]);
    for (index, node) in nodes.iter().enumerate() {
        if index > 0 {
            nodes[0]
                .directory
                .run_command_line(rotate_command)
                .await
                .assert_exit(1, &["lacks the key"]);
        }
        node.directory.write_file("keys", format!("\u{feff}{old_key}\r\n\r\n{new_key}\r\n"));
    }
    let load = async {
        for (id, node) in ids[1..100].iter().zip(nodes.iter().cycle()) {
            assert_eq!(node.send_decision(id, "commit").await.expect_ok()["state"], "committed");
        }
    };
    let (rotate_output, ()) =
        tokio::join!(nodes[0].directory.run_command_line(rotate_command), load);
    rotate_output.assert_exit(0, &["can be removed", "current"]);

    nodes.truncate(1);
    let node = &mut nodes[0];
    node.kill();
    node.directory.write_file("keys", &old_key);
    node.directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &["another key"]);
    node.directory.write_file("keys", &new_key);
    node.directory.write_file(
        "assent.toml",
        bank.format_participant_with_settings("bank", "idempotent = false", "") + &retention,
    );
    node.restart().await;
    for id in &ids {
        node.get_transaction(id).await;
    }
    assert_eq!(node.send_decision("t299", "commit").await.expect_ok()["state"], "committed");
    node.directory.run_command_line("audit verify").await.assert_exit(0, &["are intact"]);
    node.directory
        .run_command_line("audit list")
        .await
        .assert_exit(0, &["key_rotated", "yearly", "keys_retired"]);
}

#[tokio::test]
async fn generated_key_is_required_until_reencryption_finishes() {
    let bank = MockBank::start(true).await;
    let mut server =
        Server::start(&bank.format_participant("bank", "[retention]\ncommitted = '1ms'")).await;
    server.run_transaction(build_request("t", "saga")).await;
    wait_until("the transaction is archived", async || {
        server.list_transaction_ids("").await.is_empty()
    })
    .await;
    let (archive, _) = server.directory.read_files("assent-data/archive").pop_first().unwrap();
    std::fs::rename(&archive, server.directory.path("mislaid")).unwrap();
    server.post("/v1/keys/rotate", json!({ "reason": "a leak" })).await.expect_ok();
    server.wait_until_health_contains("REENCRYPTION_FAILED").await;
    let get_key_status = async || server.directory.run_command_line("key status").await;
    wait_until("the node has stored the re-encryption error", async || {
        get_key_status().await.text.contains("Re-encryption failed")
    })
    .await;
    get_key_status().await.assert_exit(0, &["still needed"]);
    server.kill();

    let both_keys = std::fs::read_to_string(server.directory.path("assent-data/key")).unwrap();
    server.directory.write_file("assent-data/key", both_keys.lines().last().unwrap());
    server
        .directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["still encrypted with the earlier key"]);
    server.directory.write_file("assent-data/key", both_keys);
    std::fs::rename(server.directory.path("mislaid"), archive).unwrap();
    server.restart().await;
    wait_until("re-encryption has finished", async || {
        server.directory.run_command_line("key status").await.text.contains("can be removed")
    })
    .await;
}

/// Creates a server directory with its own SQLite store and the key `old_key`. Committed
/// transactions are archived to `archive` immediately.
fn create_archiving_directory(
    bank: &MockBank,
    archive: &std::path::Path,
    old_key: &str,
) -> TestDirectory {
    let retention = format!("[retention]\narchive = {archive:?}\ncommitted = '1ms'");
    let mut directory = TestDirectory::new(&bank.format_participant("bank", &retention));
    directory.env.insert("ASSENT_KEY_FILE", "keys".into());
    directory.write_file("keys", old_key);
    directory
}

/// Runs the saga `id` and waits until it has been archived.
async fn run_until_archived(server: &Server, id: &str) {
    server.run_transaction(build_request(id, "saga")).await;
    wait_until("the transaction is archived", async || {
        server.list_transaction_ids("").await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn key_rotation_keeps_archives_of_other_installations_and_copies_readable() {
    let bank = MockBank::start(true).await;
    let archive = tempfile::tempdir().unwrap();
    let keys = ["B", "C", "D"].map(|letter| letter.repeat(42) + "A=\n");
    let create_directory = || create_archiving_directory(&bank, archive.path(), &keys[0]);
    let mut rotating = create_directory().start_server().await;
    let other = create_directory().start_server().await;
    run_until_archived(&rotating, "ours").await;
    run_until_archived(&other, "theirs").await;
    let copy = create_directory();
    let backup = rotating.directory.path("saved.db");
    rotating.directory.run_command_line("store backup saved.db").await.assert_exit(0, &[]);
    copy.run_command(&["store", "restore", backup.to_str().unwrap()]).await.assert_exit(0, &[]);
    let copy = copy.start_server().await;
    let files_before = other.directory.read_files(archive.path().to_str().unwrap());

    for pair in keys.windows(2) {
        rotating.directory.write_file("keys", pair.concat());
        rotating
            .directory
            .run_command_line("key rotate --reason yearly")
            .await
            .assert_exit(0, &["can be removed"]);
    }
    rotating.directory.write_file("keys", &keys[2]);
    rotating.restart().await;
    for (server, id) in [(&rotating, "ours"), (&other, "theirs"), (&copy, "ours")] {
        assert_eq!(server.get_transaction(id).await["state"], "committed");
    }
    assert_eq!(other.run_transaction(build_request("theirs", "saga")).await["state"], "committed");
    assert_eq!(bank.request_count(), 2);
    let files_after = other.directory.read_files(archive.path().to_str().unwrap());
    assert!(files_before.iter().all(|(path, bytes)| files_after[path] == *bytes));
    assert_eq!((files_before.len(), files_after.len()), (2, 4));
}
