//! Tests two-phase steps of `builtin:sql`, and the recovery of orphaned branches.

use std::{cell::Cell, collections::BTreeSet};

use futures_util::future::join_all;

use crate::harness::{
    accounts::{self, build_add_step, call_add_phase, generate_unique_id, get_balance},
    databases::{DatabaseKind, PrivateServers, TestDatabase, test_on_databases},
    sql_proxy::{InjectedFault, SqlProxy},
    *,
};

const TWO_PHASE: &str = "two-phase";

/// Creates the account tables in `db`, and serves them as the participant `bank`.
async fn serve_bank(db: &TestDatabase) -> Server {
    accounts::create_accounts(db).await;
    accounts::create_directory(&accounts::format_config("bank"), &db.url).start_server().await
}

/// Like [`serve_bank`], but connects through a proxy that can delay statements or drop replies.
async fn serve_bank_through_proxy(db: &TestDatabase) -> (Server, SqlProxy) {
    accounts::create_accounts(db).await;
    let proxy = SqlProxy::start(&db.url).await;
    (
        accounts::create_directory(&accounts::format_config("bank"), &proxy.url)
            .start_server()
            .await,
        proxy,
    )
}

/// Creates transaction `id` with `steps`, and asserts that it becomes prepared.
async fn run_until_prepared(server: &Server, id: &str, steps: &[Value]) {
    let transaction =
        server.run_transaction(json!({ "id": id, "timeout_seconds": 600, "steps": steps })).await;
    assert_eq!(transaction["state"], "prepared", "{transaction}");
}

/// Sends the decision `verb`, `commit` or `rollback`, and returns the final state of `id`.
async fn decide_and_wait(server: &Server, id: &str, verb: &str) -> Value {
    server.send_decision(id, verb).await.expect_ok();
    server.wait_until_finished(id).await["state"].take()
}

/// Formats the statement that applies `verb`, `COMMIT` or `ROLLBACK`, to the prepared branch `xid`.
fn format_completion_sql(db: &TestDatabase, verb: &str, xid: &str) -> String {
    if db.kind == DatabaseKind::Postgres {
        format!("{verb} PREPARED {xid}")
    } else {
        format!("XA {verb} {xid}")
    }
}

/// Returns the keywords that prepare a branch in the dialect of `db`.
fn get_prepare_keyword(db: &TestDatabase) -> &'static str {
    if db.kind == DatabaseKind::Postgres { "PREPARE TRANSACTION" } else { "XA PREPARE" }
}

/// Asserts that no prepared branch contains `id` in its XID, and that no account row is locked.
async fn assert_no_branches_or_locks(db: &TestDatabase, id: &str) {
    assert_eq!(db.list_prepared_branches(id).await, [""; 0]);
    db.query("SELECT id FROM account FOR UPDATE NOWAIT").await;
}

test_on_databases!(branches_are_prepared_in_database_and_survive_restart);
async fn branches_are_prepared_in_database_and_survive_restart(db: &TestDatabase) {
    let mut server = serve_bank(db).await;
    let [committed_id, rolled_back_id, refused_id] = [(); 3].map(|()| generate_unique_id());
    run_until_prepared(
        &server,
        &committed_id,
        &[build_add_step(TWO_PHASE, 1, -5), build_add_step(TWO_PHASE, 2, 5)],
    )
    .await;
    run_until_prepared(&server, &rolled_back_id, &[build_add_step(TWO_PHASE, 3, 5)]).await;
    assert_eq!(db.list_prepared_branches(&committed_id).await.len(), 2);
    assert_eq!(get_balance(db, 1).await, 100);

    server.restart().await;
    assert_eq!(decide_and_wait(&server, &committed_id, "commit").await, "committed");
    assert_eq!(decide_and_wait(&server, &rolled_back_id, "rollback").await, "rolled_back");
    let steps = [build_add_step(TWO_PHASE, 4, 500), build_add_step(TWO_PHASE, 5, -500)];
    let transaction =
        server.run_transaction(json!({ "id": refused_id, "commit": "auto", "steps": steps })).await;
    assert_eq!(transaction["state"], "rolled_back");
    let changed = db.query("SELECT * FROM account WHERE balance <> 100 ORDER BY id").await;
    assert_eq!(changed, ["1 95", "2 105"]);
    for id in [committed_id, rolled_back_id, refused_id] {
        assert_no_branches_or_locks(db, &id).await;
    }
}

test_on_databases!(prepare_arriving_after_rollback_leaves_no_branch);
async fn prepare_arriving_after_rollback_leaves_no_branch(db: &TestDatabase) {
    let (mut server, proxy) = serve_bank_through_proxy(db).await;
    let id = generate_unique_id();
    proxy.inject_fault(get_prepare_keyword(db), InjectedFault::Delay);
    server.begin_transaction(json!({ "id": id, "steps": [build_add_step(TWO_PHASE, 1, 5)] })).await;
    proxy.wait_for_matches(1).await;
    server.post(&format!("/v1/transactions/{id}/rollback?wait_seconds=0"), "").await.expect_ok();
    server.restart().await;
    let has_timed_out =
        |view: &Value| view["steps"][0]["last_error"].to_string().contains("timeout");
    assert_eq!(server.wait_for_transaction(&id, has_timed_out).await["state"], "rolling_back");
    proxy.release();
    assert_eq!(server.wait_until_finished(&id).await["state"], "rolled_back");
    assert_no_branches_or_locks(db, &id).await;

    // In this case the compensation arrives before even the prepare's first statement.
    let id = generate_unique_id();
    call_add_phase(&server.directory, &id, TWO_PHASE, "compensate", 1).await.assert_exit(0, &[]);
    call_add_phase(&server.directory, &id, TWO_PHASE, "prepare", 1)
        .await
        .assert_exit(3, &["already been compensated"]);
    assert_no_branches_or_locks(db, &id).await;
    assert_eq!(get_balance(db, 1).await, 100);
}

test_on_databases!(branch_commits_once_despite_lost_replies_and_crash);
async fn branch_commits_once_despite_lost_replies_and_crash(db: &TestDatabase) {
    let (mut server, proxy) = serve_bank_through_proxy(db).await;
    let id = generate_unique_id();
    proxy.inject_fault(get_prepare_keyword(db), InjectedFault::LoseReply);
    server.begin_transaction(json!({ "id": id, "steps": [build_add_step(TWO_PHASE, 1, 5)] })).await;
    wait_until("the branch is prepared", async || db.list_prepared_branches(&id).await.len() == 1)
        .await;
    proxy.release();
    let transaction = server.wait_for_transaction(&id, |view| view["state"] == "prepared").await;
    assert_eq!(transaction["steps"][0]["output"]["account"]["balance"], 105);
    assert_eq!(db.list_prepared_branches(&id).await.len(), 1);

    proxy.inject_fault("COMMIT", InjectedFault::LoseReply);
    server.post(&format!("/v1/transactions/{id}/commit?wait_seconds=0"), "").await.expect_ok();
    wait_until("the database has committed", async || get_balance(db, 1).await == 105).await;
    server.kill();
    proxy.release();
    server.restart().await;
    assert_eq!(server.wait_until_finished(&id).await["state"], "committed");
    assert_eq!(db.query("SELECT amount FROM ledger").await, ["5"]);
    assert_no_branches_or_locks(db, &id).await;
}

test_on_databases!(manually_rolled_back_branch_is_never_reported_committed);
async fn manually_rolled_back_branch_is_never_reported_committed(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let directory = accounts::create_directory(&accounts::format_config("bank"), &db.url);
    let id = generate_unique_id();
    call_add_phase(&directory, &id, TWO_PHASE, "prepare", 1).await.assert_exit(0, &[]);
    roll_back_manually(db, &db.list_prepared_branches(&id).await[0]).await;
    call_add_phase(&directory, &id, TWO_PHASE, "commit", 1)
        .await
        .assert_exit(3, &["unknown", "BRANCH_MISSING"]);
}

test_on_databases!(calls_blocked_on_branch_do_not_starve_its_commit);
async fn calls_blocked_on_branch_do_not_starve_its_commit(db: &TestDatabase) {
    accounts::create_accounts(db).await;
    let config = accounts::format_config("bank")
        .replace("lock_timeout = '1s'", "lock_timeout = '600s'\npool = 1");
    let proxy = SqlProxy::start(&db.url).await;
    let id = generate_unique_id();
    let server = accounts::create_directory(&config.replace("'60s'", "'600s'"), &proxy.url)
        .start_server()
        .await;
    run_until_prepared(&server, &id, &[build_add_step(TWO_PHASE, 1, 5)]).await;
    proxy.inject_fault("BEGIN", InjectedFault::Delay);
    server
        .begin_transaction(json!({ "id": "waiter", "timeout_seconds": 600, "steps": [build_add_step("saga", 1, 5)] }))
        .await;
    proxy.wait_for_matches(1).await;
    proxy.release();
    assert_eq!(decide_and_wait(&server, &id, "commit").await, "committed");
    assert_eq!(
        server.wait_until_finished("waiter").await["steps"][0]["output"]["account"]["balance"],
        110
    );
}

/// Prepares the branch `xid` directly in `db`. The branch adds 1 to the balance of `account`.
async fn prepare_manually(db: &TestDatabase, xid: &str, account: usize) {
    let update_sql = format!("UPDATE account SET balance = balance + 1 WHERE id = {account}");
    db.query(&match db.kind {
        DatabaseKind::Postgres => format!("BEGIN; {update_sql}; PREPARE TRANSACTION {xid}"),
        _ => format!("XA START {xid}; {update_sql}; XA END {xid}; XA PREPARE {xid}"),
    })
    .await;
}

/// Rolls back the prepared branch `xid` directly in `db`, retrying until that succeeds.
async fn roll_back_manually(db: &TestDatabase, xid: &str) {
    // MariaDB loses track of a branch that is completed while its connection is closing.
    tokio::time::sleep(std::time::Duration::from_millis(250)).await;
    let sql = format_completion_sql(db, "ROLLBACK", xid);
    wait_until("the branch is detached from its connection", async || {
        db.connect().await.query(&sql).await.is_ok()
    })
    .await;
}

test_on_databases!(orphan_recovery_applies_stored_decision_and_ignores_foreign_branches);
async fn orphan_recovery_applies_stored_decision_and_ignores_foreign_branches(db: &TestDatabase) {
    let mut server = serve_bank(db).await;
    let tag = generate_unique_id();
    let committed = format!("{tag}-{}", "long".repeat(25));
    let aborted = format!("{tag}-aborted");
    let mut xids = Vec::new();
    for (id, verb) in [(&committed, "commit"), (&aborted, "rollback")] {
        run_until_prepared(&server, id, &[build_add_step(TWO_PHASE, 0, 0)]).await;
        xids.extend(db.list_prepared_branches(&tag).await);
        decide_and_wait(&server, id, verb).await;
    }

    // Recovery must ignore four branches: another installation's with the same id, an undecided
    // one, another program's, and one of this installation that the store has no record of.
    let other_installation =
        accounts::create_directory(&accounts::format_config("bank"), &db.url).start_server().await;
    run_until_prepared(&other_installation, &aborted, &[build_add_step(TWO_PHASE, 1, 1)]).await;
    let open_id = format!("{tag}-open");
    run_until_prepared(&server, &open_id, &[build_add_step(TWO_PHASE, 2, 1)]).await;
    let manual_xids = [format!("'{tag}-foreign'"), xids[1].replace("aborted", "forgotten")];
    prepare_manually(db, &manual_xids[0], 3).await;
    prepare_manually(db, &manual_xids[1], 4).await;
    let untouched_xids = db.list_prepared_branches(&tag).await;
    assert_eq!(untouched_xids.len(), 4);

    // Recreate the completed branches, as a restore of the database would.
    server.kill();
    prepare_manually(db, &xids[0], 5).await;
    prepare_manually(db, &xids[1], 6).await;
    server.restart().await;
    let count_log_lines = |code| server.directory.read_log().matches(code).count();
    wait_until("both orphaned branches are recovered", async || {
        count_log_lines("BRANCH_SWEPT") == 2
    })
    .await;
    let alert_count = count_log_lines("BRANCH_UNKNOWN");
    wait_until("another full recovery pass has run", async || {
        count_log_lines("BRANCH_UNKNOWN") > alert_count + 1
    })
    .await;
    assert_eq!(db.list_prepared_branches(&tag).await, untouched_xids);
    assert_eq!(db.query("SELECT id FROM account WHERE balance <> 100").await, ["5"]);

    assert_eq!(decide_and_wait(&other_installation, &aborted, "commit").await, "committed");
    assert_eq!(decide_and_wait(&server, &open_id, "commit").await, "committed");
    assert_eq!(
        db.query("SELECT id FROM account WHERE balance <> 100 ORDER BY id").await,
        ["1", "2", "5"]
    );
    for xid in manual_xids {
        roll_back_manually(db, &xid).await;
    }
}

test_on_databases!(databases_on_same_server_do_not_share_branches);
async fn databases_on_same_server_do_not_share_branches(db: &TestDatabase) {
    let other = TestDatabase::create(db.kind).await;
    let id = generate_unique_id();
    let directories = [db, &other]
        .map(|db| accounts::create_directory(&accounts::format_config("bank"), &db.url));
    for (db, directory) in [db, &other].into_iter().zip(&directories) {
        accounts::create_accounts(db).await;
        call_add_phase(directory, &id, TWO_PHASE, "prepare", 1).await.assert_exit(0, &[]);
    }
    call_add_phase(&directories[1], &id, TWO_PHASE, "compensate", 1).await.assert_exit(0, &[]);
    call_add_phase(&directories[0], &id, TWO_PHASE, "commit", 1).await.assert_exit(0, &[]);
    assert_eq!((get_balance(db, 1).await, get_balance(&other, 1).await), (105, 100));
    other.remove().await;
}

const SERVER_KINDS: [DatabaseKind; 3] =
    [DatabaseKind::MySql, DatabaseKind::MariaDb, DatabaseKind::Postgres];

/// Builds one step per server: server `payer_index` pays `amount` to each of the other two. The
/// steps run in sequence, because no database can detect a deadlock that spans two servers.
fn build_transfer_steps(accounts: [usize; 3], payer_index: usize, amount: i64) -> [Value; 3] {
    std::array::from_fn(|index| {
        let step = build_add_step(
            TWO_PHASE,
            accounts[index],
            if index == payer_index { -2 * amount } else { amount },
        );
        let after: Vec<_> = SERVER_KINDS[..index].iter().map(|kind| kind.name()).collect();
        merge_json(
            step,
            json!({ "name": SERVER_KINDS[index].name(), "participant": SERVER_KINDS[index].name(), "after": after }),
        )
    })
}

#[tokio::test]
#[ignore = "needs the servers that .ci/databases installs, as .ci/run does"]
async fn total_balance_is_conserved_when_host_and_databases_are_killed() {
    let servers = PrivateServers::new();
    let dbs = join_all(SERVER_KINDS.map(|kind| servers.start(kind))).await;
    let directory = TestDirectory::new(
        &SERVER_KINDS.map(|kind| accounts::format_config(&kind.name())).concat(),
    );
    for db in &dbs {
        accounts::create_accounts(db).await;
        directory.write_file(&format!("{}.url", db.kind.name()), &db.url);
    }
    let mut server = directory.start_server().await;

    let api = server.api.clone();
    let commit_count = Cell::new(0);
    let is_stopped = Cell::new(false);
    let run_client = async |customer: usize| {
        let mut committed = Vec::new();
        for number in (0..5000).take_while(|_| !is_stopped.get()) {
            let id = format!("c{customer}-{number}");
            let accounts = [(); 3].map(|()| rand::random_range(1..20));
            let steps =
                build_transfer_steps(accounts, rand::random_range(0..3), rand::random_range(1..40));
            let request = json!({ "id": id, "commit": "auto", "wait_seconds": 5, "steps": steps });
            let state = wait_for_value("the transfer ends", async || {
                let state = api.try_post("/v1/transactions", &request).await?.json["state"].take();
                ["committed", "rolled_back", "timeout"]
                    .into_iter()
                    .find(|final_state| state == *final_state)
            });
            if state.await == "committed" {
                commit_count.set(commit_count.get() + 1);
                committed.push(id);
            }
        }
        committed
    };
    let inject_faults = async {
        let wait_for_commits = async || {
            let initial_count = commit_count.get();
            wait_until("transfers flow", async || commit_count.get() >= initial_count + 25).await;
        };
        let mut committed = Vec::new();
        for kind in SERVER_KINDS {
            // Guarantees a prepared branch at each kill, regardless of the load's timing.
            let id = format!("across-{}", kind.name());
            run_until_prepared(&server, &id, &build_transfer_steps([0; 3], 0, 1)).await;
            wait_for_commits().await;
            servers.crash_and_restart(kind).await;
            wait_for_commits().await;
            server.restart().await;
            assert_eq!(decide_and_wait(&server, &id, "commit").await, "committed");
            committed.push(id);
        }
        wait_for_commits().await;
        is_stopped.set(true);
        committed
    };
    let (client_commits, fault_commits) =
        tokio::join!(join_all((0..8).map(run_client)), inject_faults);

    let committed: BTreeSet<_> =
        client_commits.into_iter().flatten().chain(fault_commits).collect();
    let mut total = 0;
    for db in &dbs {
        assert_no_branches_or_locks(db, "").await;
        let mut ledger_ids = db.query("SELECT tx FROM ledger").await;
        ledger_ids.sort();
        assert!(
            ledger_ids.iter().eq(&committed),
            "{:?} booked {ledger_ids:?}, not {committed:?}",
            db.kind
        );
        total += db.query("SELECT sum(balance) FROM account").await[0].parse::<i64>().unwrap();
    }
    assert_eq!(total, 3 * 20 * 100);
}
