//! Tests the job-table relay on every database, and provides helpers for other job tests.

use crate::harness::{
    databases::{DatabaseKind, PrivateServers, TestDatabase, test_on_databases},
    *,
};

/// Creates a server directory whose relay scans the job table of `db` every `scan_interval`.
/// Each job sends its number to `bank` as the request body.
pub fn create_relay_directory(
    db: &TestDatabase,
    bank: &MockBank,
    scan_interval: &str,
) -> TestDirectory {
    let jobs_config = format!(
        "[databases.app]\nurl = {{ env = 'APP' }}\n[jobs.post]\ndatabase = 'app'\nflows = ['send']\nscan = '{scan_interval}'\n\
         [[flows.send.steps]]\nname = 'send'\nparticipant = 'bank'\nmode = 'pivot'\nbind = {{ '' = '/input/n' }}\n"
    );
    let mut directory = TestDirectory::new(
        &(bank.format_participant("bank", "park_after = 3\ncall_timeout = '1h'") + &jobs_config),
    );
    directory.env.insert("APP", db.url.clone());
    directory
}

/// Runs the SQL that `assent jobs schema` prints, given `extra_arguments`, on `db`.
pub async fn create_job_table(db: &TestDatabase, extra_arguments: &[&str]) {
    let dialect = db.kind.name();
    let output = TestDirectory::new("")
        .run_command(&[&["jobs", "schema", "--dialect", &dialect], extra_arguments].concat())
        .await;
    if db.kind == DatabaseKind::Sqlite {
        db.query("PRAGMA journal_mode = WAL").await;
    }
    output.assert_exit(0, &[]);
    db.query(&output.text).await;
}

/// Creates the job table in `db`, and starts an idempotent bank and a server that relays to it.
pub async fn start_relay(db: &TestDatabase, scan_interval: &str) -> (MockBank, Server) {
    let bank = MockBank::start(true).await;
    create_job_table(db, &[]).await;
    let server = create_relay_directory(db, &bank, scan_interval).start_server().await;
    (bank, server)
}

/// Formats an `INSERT` with one job row for each of `numbers`. `format_key` maps a number to the
/// SQL literal of its `ordering_key`.
pub fn format_insert(
    numbers: impl IntoIterator<Item = usize>,
    format_key: impl Fn(usize) -> String,
) -> String {
    let rows: Vec<_> = numbers
        .into_iter()
        .map(|number| format!("('send', '{{\"n\": {number}}}', {})", format_key(number)))
        .collect();
    format!("INSERT INTO transaction_job (type, data, ordering_key) VALUES {}", rows.join(","))
}

/// A `format_key` argument for [`format_insert`] that gives no row an ordering key.
pub fn get_null_key(_: usize) -> String {
    "NULL".into()
}

/// Returns the job number of each request that `bank` received, in arrival order.
pub fn list_received_job_numbers(bank: &MockBank) -> Vec<usize> {
    bank.list_requests().iter().map(|request| request.body.parse().unwrap()).collect()
}

/// Waits until the job rows' statuses, ordered by id and joined with spaces, equal `expected`.
pub async fn wait_for_statuses(db: &TestDatabase, expected: &str) {
    let get_statuses =
        async || db.query("SELECT status FROM transaction_job ORDER BY id").await.join(" ");
    wait_until(&format!("the rows are: {expected}"), async || get_statuses().await == expected)
        .await;
}

/// Waits until every job row in `db` has the status `success`.
pub async fn wait_until_all_succeed(db: &TestDatabase) {
    let mut client = db.connect().await;
    let count_unfinished_sql = "SELECT COUNT(*) FROM transaction_job WHERE status <> 'success'";
    wait_until("every row has succeeded", async || {
        client.query(count_unfinished_sql).await.unwrap() == ["0"]
    })
    .await;
    client.close().await;
}

test_on_databases!(original_schema_is_upgraded_and_every_outcome_is_written_back, Sqlite);
async fn original_schema_is_upgraded_and_every_outcome_is_written_back(db: &TestDatabase) {
    let id_type = match db.kind {
        DatabaseKind::Sqlite => "INTEGER",
        DatabaseKind::Postgres => "BIGSERIAL",
        _ => "BIGINT AUTO_INCREMENT",
    };
    db.query(&format!(
        "CREATE TABLE transaction_job (id {id_type} PRIMARY KEY, type VARCHAR(255) NOT NULL, data VARCHAR(255) NOT NULL,
         context VARCHAR(255), error_message VARCHAR(255), retry_times INT NOT NULL DEFAULT 0, create_time BIGINT, update_time BIGINT);
         INSERT INTO transaction_job (type, data) VALUES ('send', '{{\"n\": 0}}')"
    ))
    .await;
    let bank = MockBank::start(true).await;
    let server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_until("the missing columns are reported", async || {
        server.get("/health").await.text.contains("assent jobs schema")
    })
    .await;
    create_job_table(db, &["--alter"]).await;

    bank.set_script(|request| match (request.body.as_str(), request.repeat_count) {
        ("1", 0 | 1) | ("3", _) => MockAction::from_status(429),
        ("2", _) => MockAction::Respond(409, "PRIVATE".repeat(100)),
        _ => MockAction::Normal,
    });
    db.query(r#"INSERT INTO transaction_job (type, data, context) VALUES ('send', '{"n": 1}', '张三'), ('send', '{"n": 2}', NULL), ('send', '{"n": 3}', NULL)"#).await;
    wait_for_statuses(db, "skipped success failed parked").await;
    assert_eq!(
        db.query(
            "SELECT retry_times FROM transaction_job WHERE id = 2 AND update_time > 1700000000000"
        )
        .await,
        ["2"]
    );
    let errors = db
        .query("SELECT error_message FROM transaction_job WHERE id > 1 ORDER BY id")
        .await
        .join("\n");
    ["NULL\nsend was refused", "send is parked: KEEPS_FAILING"]
        .iter()
        .for_each(|expected| assert_contains(&errors, expected));
    assert!(!errors.contains("PRIVATE"));
    let first_request =
        bank.list_requests().into_iter().find(|request| request.body == "1").unwrap();
    assert_eq!(first_request.headers["assent-context"], "%E5%BC%A0%E4%B8%89");
    assert_eq!(server.get_transaction(&first_request.transaction).await["caller"], "jobs:post");

    // Resetting all rows to `pending` reruns only the jobs that had no effect.
    bank.set_script(|_| MockAction::Normal);
    db.query("UPDATE transaction_job SET status = 'pending' WHERE id > 1").await;
    wait_for_statuses(db, "skipped success success success").await;
    let count_transactions = |body| {
        bank.list_requests()
            .into_iter()
            .filter(|request| request.body == body)
            .map(|request| request.transaction)
            .collect::<std::collections::HashSet<_>>()
            .len()
    };
    assert_eq!(["0", "1", "2", "3"].map(count_transactions), [0, 1, 2, 1]);
}

test_on_databases!(kick_starts_row_without_scan, Sqlite);
async fn kick_starts_row_without_scan(db: &TestDatabase) {
    let (bank, server) = start_relay(db, "1h").await;
    for number in 0..3 {
        db.query(&format_insert([number], get_null_key)).await;
        // On PostgreSQL, the table's trigger notifies the relay.
        if db.kind != DatabaseKind::Postgres {
            server.post("/v1/jobs/post/kick", "").await.expect_ok();
        }
        wait_until_all_succeed(db).await;
    }
    assert_eq!(list_received_job_numbers(&bank), [0, 1, 2]);
    server.post("/v1/jobs/other/kick", "").await.assert_error(404, "JOB_SOURCE_NOT_FOUND");
}

test_on_databases!(invalid_row_blocks_only_its_ordering_key_until_fixed, Sqlite);
async fn invalid_row_blocks_only_its_ordering_key_until_fixed(db: &TestDatabase) {
    let (bank, _server) = start_relay(db, "100ms").await;
    db.query(&format!(
        r#"INSERT INTO transaction_job (type, data, ordering_key) VALUES ('sned', '{{"n": 1}}', 'a'), ('send', '{{"n": 2}}', 'a'),
           ('send', '{{"n": ', NULL), ('send', '{{}}', ''), ('send', '"{}"', NULL), ('send', '{{"n": 6}}', 'b')"#,
        "x".repeat(1 << 20)
    ))
    .await;
    wait_for_statuses(db, "invalid pending invalid invalid invalid success").await;
    let errors = db
        .query("SELECT error_message FROM transaction_job WHERE status = 'invalid' ORDER BY id")
        .await;
    for (error, expected) in errors.iter().zip([
        "did you mean \"send\"",
        "cut to fit",
        "needs a value at /input/n",
        "1 MiB",
    ]) {
        assert_contains(error, expected);
    }
    db.query("UPDATE transaction_job SET type = 'send', status = 'pending' WHERE id = 1").await;
    wait_for_statuses(db, "success success invalid invalid invalid success").await;
    assert_eq!(list_received_job_numbers(&bank), [6, 1, 2]);
}

test_on_databases!(stalled_ordering_key_keeps_order_and_does_not_block_others, Sqlite);
async fn stalled_ordering_key_keeps_order_and_does_not_block_others(db: &TestDatabase) {
    let (bank, server) = start_relay(db, "1h").await;
    bank.set_script(
        |request| if request.body == "0" { MockAction::Block } else { MockAction::Normal },
    );
    // More than one page of rows waits behind the first row.
    let get_key_index = |number: usize| if number < 300 { 0 } else { 1 + number % 3 };
    db.query(&format_insert(0..360, |number| format!("'k{}'", get_key_index(number)))).await;
    server.post("/v1/jobs/post/kick", "").await.expect_ok();
    wait_until("the other keys are done", async || bank.request_count() == 61).await;
    bank.release();
    wait_until_all_succeed(db).await;
    for key_index in 0..4 {
        let filter_by_key = |numbers: Vec<usize>| {
            numbers
                .into_iter()
                .filter(|number| get_key_index(*number) == key_index)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            filter_by_key(list_received_job_numbers(&bank)),
            filter_by_key((0..360).collect())
        );
    }
}

test_on_databases!(row_behind_long_queue_starts_despite_frequent_kicks_and_scans, Sqlite);
async fn row_behind_long_queue_starts_despite_frequent_kicks_and_scans(db: &TestDatabase) {
    const QUEUE_LENGTH: usize = 20_000;
    let (bank, server) = start_relay(db, "10ms").await;
    bank.set_script(
        |request| if request.body == "0" { MockAction::Block } else { MockAction::Normal },
    );
    db.query(&format_insert(0..=QUEUE_LENGTH, |number| {
        if number < QUEUE_LENGTH { "'k'".into() } else { get_null_key(number) }
    }))
    .await;
    wait_until("the first and last rows have started", async || {
        server.post("/v1/jobs/post/kick", "").await.expect_ok();
        [0, QUEUE_LENGTH].iter().all(|number| list_received_job_numbers(&bank).contains(number))
    })
    .await;
    assert_eq!(bank.request_count(), 2);
}

#[tokio::test]
async fn claim_that_fails_during_long_scan_is_retried() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let bank = MockBank::start(true).await;
    bank.set_script(|_| MockAction::Block);
    create_job_table(&db, &[]).await;
    db.query(&format_insert(0..20_000, |_| "'k'".into())).await;
    db.query("CREATE TRIGGER refuse BEFORE UPDATE ON transaction_job BEGIN SELECT RAISE(ABORT, 'no'); END").await;
    let server = create_relay_directory(&db, &bank, "1h").start_server().await;
    wait_until("a claim has failed", async || {
        server.directory.read_log().contains("assent jobs schema")
    })
    .await;
    db.query("DROP TRIGGER refuse").await;
    wait_until("the first row has started", async || list_received_job_numbers(&bank) == [0]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn backlog_without_planner_statistics_needs_linear_index_reads() {
    const EXECUTED_ROW_COUNT: usize = 400;
    const WAITING_ROW_COUNT: usize = 40_000;
    // On a shared server, other tests' transactions would keep dead entries in the indexes.
    let servers = PrivateServers::new();
    let db = servers.start(DatabaseKind::Postgres).await;
    let (bank, mut server) = start_relay(&db, "1h").await;
    db.query("ALTER TABLE transaction_job SET (autovacuum_enabled = off)").await;

    db.query(&format_insert(1..=EXECUTED_ROW_COUNT, |_| "'k'".into())).await;
    wait_until_all_succeed(&db).await;
    let execution_read_count = stop_and_count_index_reads(&db, &mut server).await;
    assert!(
        (EXECUTED_ROW_COUNT..50 * EXECUTED_ROW_COUNT).contains(&execution_read_count),
        "{execution_read_count} to run one key's rows"
    );

    bank.set_script(
        |request| if request.body == "0" { MockAction::Block } else { MockAction::Normal },
    );
    // With a row density estimate but no column statistics, the planner prefers a sort.
    db.query("VACUUM transaction_job").await;
    db.query(&format_insert(0..=WAITING_ROW_COUNT, |number| {
        if number < WAITING_ROW_COUNT { "'k'".into() } else { get_null_key(number) }
    }))
    .await;
    server.restart().await;
    wait_until("the last row has started", async || {
        list_received_job_numbers(&bank).contains(&WAITING_ROW_COUNT)
    })
    .await;
    let skip_read_count = stop_and_count_index_reads(&db, &mut server).await - execution_read_count;
    assert!(
        (WAITING_ROW_COUNT..10 * WAITING_ROW_COUNT).contains(&skip_read_count),
        "{skip_read_count} to pass the rows that wait"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn backlog_with_stale_planner_statistics_is_not_scanned_per_key() {
    const KEY_COUNT: usize = 400;
    let servers = PrivateServers::new();
    let db = servers.start(DatabaseKind::Postgres).await;
    let (_bank, mut server) = start_relay(&db, "1h").await;
    db.query(
        "INSERT INTO transaction_job (type, data, status, ordering_key)
         SELECT 'send', '', 'success', n % 1000 FROM generate_series(1, 50000) n",
    )
    .await;
    db.query("VACUUM ANALYZE transaction_job").await;

    db.query(&format_insert(0..KEY_COUNT, |number| format!("'{number}'"))).await;
    wait_until_all_succeed(&db).await;
    let read_count = stop_and_count_index_reads(&db, &mut server).await;
    assert!(
        (KEY_COUNT..50 * KEY_COUNT).contains(&read_count),
        "{read_count} to run one row of each key"
    );
}

/// Kills `server` and returns the number of index entries read in `db` so far. PostgreSQL
/// guarantees to flush a connection's statistics only when the connection closes.
async fn stop_and_count_index_reads(db: &TestDatabase, server: &mut Server) -> usize {
    server.kill();
    let count_other_sessions_sql = "SELECT COUNT(*) FROM pg_stat_activity
                  WHERE datname = current_database() AND pid <> pg_backend_pid()";
    wait_until("the relay's counts are in", async || {
        db.query(count_other_sessions_sql).await == ["0"]
    })
    .await;
    db.query("SELECT SUM(idx_tup_read)::int8 FROM pg_stat_user_indexes").await[0].parse().unwrap()
}

test_on_databases!(row_committed_after_higher_id_still_runs);
async fn row_committed_after_higher_id_still_runs(db: &TestDatabase) {
    let (bank, _server) = start_relay(db, "100ms").await;
    let mut slow_client = db.connect().await;
    slow_client.query(&format!("BEGIN; {}", format_insert([1], get_null_key))).await.unwrap();
    db.query(&format_insert([2], get_null_key)).await;
    wait_for_statuses(db, "success").await;
    slow_client.query("COMMIT").await.unwrap();
    wait_for_statuses(db, "success success").await;
    assert_eq!(list_received_job_numbers(&bank), [2, 1]);
    slow_client.close().await;
}

test_on_databases!(locked_row_does_not_block_other_rows);
async fn locked_row_does_not_block_other_rows(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let mut lock_holder = db.connect().await;
    bank.set_script(
        |request| if request.body == "2" { MockAction::Block } else { MockAction::Normal },
    );
    create_job_table(db, &[]).await;
    db.query(&format_insert(1..=3, get_null_key)).await;
    let format_lock_sql =
        |id| format!("BEGIN; SELECT id FROM transaction_job WHERE id = {id} FOR UPDATE");
    lock_holder.query(&format_lock_sql(1)).await.unwrap();
    let _server = create_relay_directory(db, &bank, "100ms").start_server().await;
    wait_for_statuses(db, "pending running success").await;

    lock_holder.query(&format!("COMMIT; {}", format_lock_sql(2))).await.unwrap();
    bank.release();
    wait_for_statuses(db, "success running success").await;
    lock_holder.query("COMMIT").await.unwrap();
    wait_until_all_succeed(db).await;
    assert_eq!(bank.request_count(), 3);
    lock_holder.close().await;
}

#[tokio::test]
async fn claim_is_released_when_row_with_same_key_is_claimed_concurrently() {
    let db = &TestDatabase::create(DatabaseKind::Sqlite).await;
    let (bank, _server) = start_relay(db, "100ms").await;
    // The trigger simulates another node's claim between this node's scan and its claim.
    db.query(
        "CREATE TRIGGER rival AFTER UPDATE ON transaction_job WHEN OLD.transaction_id IS NULL AND OLD.id = 1
         BEGIN INSERT INTO transaction_job (type, data, ordering_key, status) VALUES ('', '', 'k', 'running'); END",
    )
    .await;
    db.query(&format_insert([7], |_| "'k'".into())).await;
    wait_for_statuses(db, "pending running").await;
    assert_eq!(bank.request_count(), 0);
    db.query("UPDATE transaction_job SET status = 'success' WHERE id = 2").await;
    wait_until_all_succeed(db).await;
    assert_eq!(list_received_job_numbers(&bank), [7]);
}

test_on_databases!(ids_reused_after_truncate_are_new_jobs, Sqlite);
async fn ids_reused_after_truncate_are_new_jobs(db: &TestDatabase) {
    let (bank, _server) = start_relay(db, "100ms").await;
    for _ in 0..2 {
        db.query(&format_insert([7], get_null_key)).await;
        wait_for_statuses(db, "success").await;
        assert_eq!(db.query("SELECT id FROM transaction_job").await, ["1"]);
        let truncate = match db.kind {
            DatabaseKind::Sqlite => "DELETE FROM transaction_job",
            DatabaseKind::Postgres => "TRUNCATE transaction_job RESTART IDENTITY",
            _ => "TRUNCATE transaction_job",
        };
        db.query(truncate).await;
    }
    assert_eq!(list_received_job_numbers(&bank), [7, 7]);
}

test_on_databases!(five_relays_run_each_row_once_despite_repeated_kills, Sqlite);
async fn five_relays_run_each_row_once_despite_repeated_kills(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    create_job_table(db, &[]).await;
    let mut servers = futures_util::future::join_all(
        (0..5).map(|_| create_relay_directory(db, &bank, "50ms").start_server()),
    )
    .await;
    let format_key = |number: usize| {
        if number.is_multiple_of(2) { format!("'k{}'", number % 200) } else { "NULL".into() }
    };
    for round in 0..15 {
        db.query(&format_insert(round * 100..(round + 1) * 100, format_key)).await;
        servers[round % 5].post("/v1/jobs/post/kick", "").await.expect_ok();
        tokio::time::sleep(std::time::Duration::from_millis(4 * round as u64)).await;
        servers[round % 5].restart().await;
    }
    wait_until_all_succeed(db).await;
    // Count only each transaction's first request. A row that ran under two transaction ids then
    // appears twice.
    let mut job_numbers: Vec<usize> = bank
        .list_requests()
        .iter()
        .filter(|request| request.repeat_count == 0)
        .map(|request| request.body.parse().unwrap())
        .collect();
    for key_index in (0..200).step_by(2) {
        assert!(
            job_numbers.iter().filter(|number| *number % 200 == key_index).is_sorted(),
            "key {key_index}"
        );
    }
    job_numbers.sort_unstable();
    assert_eq!(job_numbers, (0..1500).collect::<Vec<_>>());
}

test_on_databases!(five_relays_run_each_row_once_and_in_order_when_two_crash);
async fn five_relays_run_each_row_once_and_in_order_when_two_crash(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    create_job_table(db, &[]).await;
    let start_node =
        |_| create_relay_directory(db, &bank, "100ms").with_store(&db.url).start_server();
    let mut nodes = futures_util::future::join_all((0..5).map(start_node)).await;
    let format_key =
        |number| if number % 2 == 0 { format!("'{}'", number % 40) } else { get_null_key(number) };
    db.query(&format_insert(0..600, format_key)).await;
    wait_until("some have run", async || bank.request_count() > 100).await;
    nodes.truncate(3);
    wait_until_all_succeed(db).await;

    let mut first_calls = bank.list_requests();
    first_calls.retain(|request| request.repeat_count == 0);
    let mut job_numbers: Vec<usize> =
        first_calls.iter().map(|request| request.body.parse().unwrap()).collect();
    assert!(
        (0..40)
            .step_by(2)
            .all(|key| job_numbers.iter().filter(|number| *number % 40 == key).is_sorted())
    );
    job_numbers.sort_unstable();
    assert!(job_numbers.into_iter().eq(0..600));
}
