//! Tests files that the server reads while another process is writing them.

use std::{fs::File, io::Write, time::Duration};

use tokio::time::sleep;

use crate::harness::*;

const DEBIT: &str =
    "[[flows.transfer.steps]]\nname = 'debit'\nparticipant = 'bank'\nmode = 'saga'\n";
const CREDIT: &str =
    "[[flows.transfer.steps]]\nname = 'credit'\nparticipant = 'bank'\nmode = 'saga'\n";
/// How long a writer pauses mid-file: several of the server's polling intervals.
const WRITER_STALL: Duration = Duration::from_secs(1);

/// Truncates the file `name` and writes `prefix`. The file stays open until the result is dropped.
fn begin_rewrite(directory: &TestDirectory, name: &str, prefix: &str) -> File {
    let mut file = File::create(directory.path(name)).unwrap();
    file.write_all(prefix.as_bytes()).unwrap();
    file
}

/// Writes `suffix` and closes `file`.
fn finish_rewrite(mut file: File, suffix: &str) {
    file.write_all(suffix.as_bytes()).unwrap();
}

/// Runs the `transfer` flow as transaction `id`, and asserts that both of its steps committed.
async fn assert_transfer_is_balanced(server: &Server, bank: &MockBank, id: &str) {
    assert_eq!(
        server.run_transaction(json!({ "id": id, "flow": "transfer" })).await["state"],
        "committed"
    );
    assert_eq!([bank.list_effects(id, "debit"), bank.list_effects(id, "credit")], [["commit"]; 2]);
}

/// Asserts that `server` loads a rewritten config only after the writer has closed the file.
async fn assert_open_config_is_not_loaded(bank: &MockBank, server: Server) {
    let prefix =
        bank.format_participant("bank", "") + &bank.format_participant("added", "") + DEBIT;
    let writer = begin_rewrite(&server.directory, "assent.toml", &prefix);
    sleep(WRITER_STALL).await;
    assert_transfer_is_balanced(&server, bank, "during").await;
    let reply = server.post("/v1/reload", "").await;
    reply.assert_error(400, "CONFIG_REFUSED");
    assert_contains(reply.text, "open for writing");
    assert_transfer_is_balanced(&server, bank, "after-reload").await;

    finish_rewrite(writer, CREDIT);
    server.wait_until_health_contains("\"added\"").await;
    assert_transfer_is_balanced(&server, bank, "after-close").await;
}

#[tokio::test]
async fn config_open_for_writing_is_not_loaded() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&(bank.format_participant("bank", "") + DEBIT + CREDIT)).await;
    assert_open_config_is_not_loaded(&bank, server).await;
}

#[tokio::test]
#[ignore = "needs root, to give the config another owner"]
async fn config_open_for_writing_is_not_loaded_without_file_lease_permission() {
    const CAP_LEASE: libc::c_ulong = 28;
    let bank = MockBank::start(true).await;
    let directory = TestDirectory::new(&(bank.format_participant("bank", "") + DEBIT + CREDIT));
    std::os::unix::fs::chown(directory.path("assent.toml"), Some(65_534), None).unwrap();
    // SAFETY: `prctl` takes only integers here, and affects only this thread and its children.
    assert_eq!(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_LEASE) }, 0);
    assert_open_config_is_not_loaded(&bank, directory.start_server().await).await;
}

#[tokio::test]
async fn startup_waits_for_config_writer() {
    let bank = MockBank::start(true).await;
    let directory = TestDirectory::new("");
    let writer =
        begin_rewrite(&directory, "assent.toml", &(bank.format_participant("bank", "") + DEBIT));
    tokio::spawn(async move {
        sleep(3 * WRITER_STALL).await;
        finish_rewrite(writer, CREDIT);
    });
    assert_transfer_is_balanced(&directory.start_server().await, &bank, "first").await;
}

#[tokio::test]
async fn flow_truncated_by_crashed_writer_requires_explicit_reload() {
    let bank = MockBank::start(true).await;
    let prefix = bank.format_participant("bank", "") + DEBIT;
    let server = Server::start(&(prefix.clone() + CREDIT)).await;
    drop(begin_rewrite(&server.directory, "assent.toml", &prefix));
    sleep(WRITER_STALL).await;
    assert_transfer_is_balanced(&server, &bank, "truncated").await;
    server.wait_until_health_contains("flows.transfer: the file was rewritten in place").await;

    server.post("/v1/reload", "").await.expect_ok();
    server.run_transaction(json!({ "id": "confirmed", "flow": "transfer" })).await;
    assert_eq!(bank.list_effects("confirmed", "debit"), ["commit"]);
    assert!(bank.list_effects("confirmed", "credit").is_empty());
}

#[tokio::test]
async fn secret_keeps_previous_value_while_file_is_rewritten() {
    let bank = MockBank::start(true).await;
    let settings = "idempotent = true, auth.bearer.secret = 'key'";
    let config =
        bank.format_participant_with_settings("bank", settings, "secrets.key.file = 'bank.key'");
    let directory = TestDirectory::new(&(config + "[callers.shop]\ntoken.file = 'shop.token'"));
    directory.write_file("bank.key", "old-key");
    directory.write_file("shop.token", "the-old-token-of-the-shop");
    let server = directory.start_server().await;
    let get_sent_key = async || {
        server.run_transaction(json!({ "steps": [build_step("a", "bank", "saga")] })).await;
        bank.list_requests().pop().unwrap().headers["authorization"].clone()
    };
    let get_status = async |token| server.with_token(token).get("/v1/transactions").await.status;

    let key_writer = begin_rewrite(&server.directory, "bank.key", "new-");
    let token_writer = begin_rewrite(&server.directory, "shop.token", "the-new-token-of-the");
    sleep(WRITER_STALL).await;
    assert_eq!(get_sent_key().await, "Bearer old-key");
    assert_eq!(get_status("the-new-token-of-the").await, 401);
    assert_eq!(get_status("the-old-token-of-the-shop").await, 200);
    server
        .wait_until_health_contains(
            "participants.bank.secrets.key.file: the file is open for writing",
        )
        .await;

    finish_rewrite(key_writer, "key");
    finish_rewrite(token_writer, "-shop");
    wait_until("the new key is sent", async || get_sent_key().await == "Bearer new-key").await;
    wait_until("the new token works", async || {
        get_status("the-new-token-of-the-shop").await == 200
    })
    .await;
    wait_until("the server is healthy", async || {
        server.get("/health").await.json["status"] == "ok"
    })
    .await;
}

#[tokio::test]
async fn partial_key_file_does_not_rotate_back_to_old_key() {
    let [old_key, current_key] = ["B", "C"].map(|letter| letter.repeat(42) + "A=\n");
    let mut directory = TestDirectory::new("");
    directory.env.insert("ASSENT_KEY_FILE", "keys".into());
    directory.write_file("keys", old_key.clone() + &current_key);
    let server = directory.start_server().await;
    let _writer = begin_rewrite(&server.directory, "keys", &old_key);
    let reply = server.post("/v1/keys/rotate", json!({ "reason": "yearly" })).await;
    reply.assert_error(409, "ROTATION_REFUSED");
}

/// The kernel signals the server when a writer opens a file on which the server holds a lease.
#[tokio::test]
async fn frequent_config_writers_do_not_terminate_server() {
    let directory = TestDirectory::new("callers.shop.token.file = 'shop.token'");
    directory.write_file("shop.token", "the-token-of-the-shop");
    let server = directory.start_server().await;
    let path = server.directory.path("assent.toml");
    let stop = tokio_util::sync::CancellationToken::new();
    let stop_guard = stop.clone().drop_guard();
    let writer = std::thread::spawn(move || {
        while !stop.is_cancelled() {
            File::options().append(true).open(&path).unwrap();
            std::thread::sleep(Duration::from_micros(20));
        }
    });
    for _ in 0..200 {
        assert!([200, 400].contains(&server.post("/v1/reload", "").await.status));
    }
    drop(stop_guard);
    writer.join().unwrap();
    server.post("/v1/reload", "").await.expect_ok();
}
