//! The conformance suite for the store's guarantees, which runs against every database.

use std::{sync::Arc, time::Duration};

use assent_common::lease::NodeId;
use assent_protocol::{
    Event, Json, Outcome, PinnedParticipant, Plan, Policy, Reply, Request, State, Step, StepIndex,
    Timestamp, Trace, Transaction, TransactionId, VersionId,
};
use futures_util::future::join_all;

use crate::{pool::Pools, *};

const KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
const NODE: NodeId = NodeId(7);

/// Opens the store at `address` with the test key.
async fn open_store(address: &Address) -> anyhow::Result<Store> {
    Store::open(address, |_| Ok(KEY.parse().unwrap())).await
}

/// A new transaction, and the unsent write that creates its row.
struct NewTransaction {
    transaction: Transaction,
    journal: Journal,
    write: Arc<Write>,
}

/// Builds the one-step transaction `id`, with an input of `input_size` bytes and the keys `locks`.
fn create_transaction(
    store: &Store,
    id: &str,
    input_size: usize,
    locks: &[&str],
) -> NewTransaction {
    let input = Json::parse(format!("\"{}\"", "x".repeat(input_size))).unwrap();
    let steps = vec![Step { participant: "p".into(), input, ..Step::default() }];
    let locks = locks.iter().map(|key| key.to_string()).collect();
    let pin_participant = |_: &Step| {
        Ok(PinnedParticipant {
            version_id: VersionId([7; 16]),
            policy: Policy::default(),
            ..PinnedParticipant::default()
        })
    };
    let mut request = Request { steps, locks, ..Request::default() };
    let plan =
        Plan::new(&mut request, "me", Timestamp(0), Trace::default(), pin_participant).unwrap();
    let mut journal = store.journals().create(&plan);
    let mut transaction = Transaction::new(TransactionId::from_stored(id.into()), Arc::new(plan));
    let entries = transaction.begin_transition(Timestamp(0)).finish().entries;
    let owner =
        transaction.list_calls_in_flight().next().map_or(Owner::Unowned, |_| Owner::Node(NODE));
    let write = store.journals().prepare_write(
        &mut journal,
        &transaction,
        &entries,
        Ownership { owner, ..Ownership::default() },
        EventBatch::default(),
    );
    NewTransaction { transaction, journal, write }
}

/// Applies `event` to `transaction`, and returns the unsent write that stores the result.
fn apply_event(
    store: &Store,
    transaction: &mut Transaction,
    journal: &mut Journal,
    event: Event,
) -> Arc<Write> {
    let mut transition = transaction.begin_transition(Timestamp(1));
    transition.handle_event(event).unwrap();
    let entries = transition.finish().entries;
    store.journals().prepare_write(
        journal,
        transaction,
        &entries,
        Ownership::default(),
        EventBatch::default(),
    )
}

/// The reply that step 0 was applied.
fn create_applied_event() -> Event {
    Event::Replied {
        step: StepIndex::new(0),
        reply: Reply::Outcome(Outcome::Applied(Json::default())),
        log: None,
    }
}

async fn conflicting_write_affects_neither_batch_nor_stored_row(store: &Store) {
    let created: Vec<_> = (0..200)
        .map(|n| create_transaction(store, &format!("t{}", n % 150), n * 40, &[]))
        .collect();
    // Batches may commit concurrently, so each duplicate id is written after its original.
    for (range, conflict_count) in [(0..50, 0), (50..200, 50)] {
        let outcomes =
            join_all(created[range.clone()].iter().map(|new| store.write(&new.write))).await;
        let expected = [
            vec![WriteOutcome::Durable; range.len() - conflict_count],
            vec![WriteOutcome::Conflict; conflict_count],
        ];
        assert_eq!(outcomes, expected.concat());
    }
    let duplicates = ["t0", "T0", "T0"].map(|id| create_transaction(store, id, 0, &[]));
    let outcomes = join_all(duplicates.iter().map(|new| store.write(&new.write))).await;
    assert_eq!(
        outcomes,
        [WriteOutcome::Conflict, WriteOutcome::Durable, WriteOutcome::Conflict],
        "ids compare as bytes"
    );
    for NewTransaction { transaction: expected_transaction, .. } in &created[..150] {
        let stored =
            store.transactions().read(&expected_transaction.id).await.unwrap().unwrap().transaction;
        assert_eq!(
            (&stored.plan.request, &stored.progress),
            (&expected_transaction.plan.request, &expected_transaction.progress)
        );
    }
}

async fn listing_returns_each_transaction_once_newest_first(store: &Store) {
    let mut ids = Vec::new();
    let mut filter =
        TransactionFilter { state: Some(State::Active), ..TransactionFilter::default() };
    loop {
        let page = store.transactions().list(&filter, 40).await.unwrap();
        ids.extend(page.transactions.into_iter().map(|summary| summary.id.to_string()));
        let Some(next) = page.next else { break };
        filter.before = Some(next.to_string().parse().unwrap());
    }
    assert!(
        ids.into_iter()
            .eq(["T0".into()].into_iter().chain((0..150).rev().map(|n| format!("t{n}"))))
    );
    assert_eq!(
        store.versions().count_pinned_transactions().await.unwrap(),
        [(VersionId([7; 16]), 151)].into()
    );
}

async fn evicted_owner_is_released_and_its_late_write_conflicts(store: &Store) {
    let mut loaded =
        store.transactions().read(&TransactionId::from_stored("t1".into())).await.unwrap().unwrap();
    store.nodes().register(NODE, "{}", Duration::from_secs(3600)).await.unwrap();
    assert!(
        !store.nodes().try_evict(NODE).await.unwrap()
            && store.owners().list_dead_nodes().await.unwrap().is_empty()
    );
    let renew = async |lease| store.nodes().renew_lease(NODE, "{}", lease).await.unwrap();
    assert_eq!(renew(Duration::ZERO).await, LeaseRenewal::Renewed);
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert!(store.nodes().try_evict(NODE).await.unwrap());
    assert_eq!(renew(Duration::from_secs(3600)).await, LeaseRenewal::Evicted);

    assert_eq!(store.owners().list_dead_nodes().await.unwrap(), [NODE]);
    assert_eq!(store.owners().release_transactions(Owner::Node(NODE)).await.unwrap(), 151);
    let shard_queries = [0, 1].map(|index| {
        store.transactions().list_owned_rows(
            Owner::Unowned,
            Shard { index, count: 2 },
            RowOrder::LongestOverdue,
            1000,
        )
    });
    assert_eq!(
        join_all(shard_queries).await.into_iter().map(|due| due.unwrap().len()).sum::<usize>(),
        151
    );
    let write =
        apply_event(store, &mut loaded.transaction, &mut loaded.journal, create_applied_event());
    assert_eq!(store.write(&write).await, WriteOutcome::Conflict);
}

async fn repeated_write_is_durable_and_stale_write_conflicts(store: &Store) {
    let NewTransaction { mut transaction, mut journal, write } =
        create_transaction(store, "large", (1 << 20) - 2, &[]);
    assert_eq!([store.write(&write).await, store.write(&write).await], [WriteOutcome::Durable; 2]);

    let mut stale_copy = store.transactions().read(&transaction.id).await.unwrap().unwrap();
    let second = apply_event(store, &mut transaction, &mut journal, create_applied_event());
    assert!(second.size() < 200, "the input was written again");
    assert_eq!(store.write(&second).await, WriteOutcome::Durable);
    let stale = apply_event(
        store,
        &mut stale_copy.transaction,
        &mut stale_copy.journal,
        create_applied_event(),
    );
    assert_eq!(store.write(&stale).await, WriteOutcome::Conflict);
}

async fn final_write_passes_lock_to_next_waiter(store: &Store) {
    let receive_status = async || {
        let LockStatus { id, blocking_lock } = store.locks().receive_status().await.unwrap();
        format!("{id} after {:?}", blocking_lock.map(|lock| lock.holder))
    };
    let mut waiters = [("z", &["a"][..]), ("y", &["a", "b"]), ("x", &["b"])]
        .map(|(id, keys)| create_transaction(store, id, 0, keys));
    join_all(waiters.iter().map(|waiter| store.write(&waiter.write))).await;
    let mut statuses = [receive_status().await, receive_status().await, receive_status().await];
    statuses.sort();
    assert_eq!(statuses, ["x after Some(\"y\")", "y after Some(\"z\")", "z after None"]);

    let NewTransaction { transaction, journal, .. } = &mut waiters[0];
    store.write(&apply_event(store, transaction, journal, Event::Rollback)).await;
    assert_eq!(receive_status().await, "y after None");
    let next = store.transactions().read(&waiters[1].transaction.id).await.unwrap().unwrap();
    assert!(
        next.ownership.due_at.is_some(),
        "a crash now would leave transaction y waiting indefinitely"
    );
}

async fn adapter_lock_cycle_reports_deadlock_to_youngest(store: &Store) {
    let [older, younger] = ["older", "younger"].map(|id| create_transaction(store, id, 0, &[]));
    join_all([&older, &younger].map(|new| store.write(&new.write))).await;
    let acquire = async |created: &NewTransaction, key: &str| {
        store.locks().acquire_adapter_locks(&created.transaction.id, &[key.into()]).await.unwrap()
    };
    assert_eq!(acquire(&older, "a").await, AdapterLockStatus::Acquired);
    assert_eq!(acquire(&younger, "b").await, AdapterLockStatus::Acquired);
    let blocked_by =
        |holder: &str| AdapterLockStatus::Blocked { key_index: 0, holder: holder.into() };
    assert_eq!(acquire(&younger, "a").await, blocked_by("older"));
    assert_eq!(acquire(&older, "b").await, blocked_by("younger"));
    let deadlocked = AdapterLockStatus::Deadlocked { key_index: 0, holder: "older".into() };
    assert_eq!(acquire(&younger, "a").await, deadlocked);

    // Finish the transaction as a release without adapter locks does, leaving its locks behind.
    let finish_sql = "UPDATE assent_transactions SET owner = NULL WHERE id = 'younger'";
    store.pools.maintenance.execute(finish_sql, &[]).await.unwrap();
    assert_eq!(acquire(&older, "b").await, AdapterLockStatus::Acquired);
}

async fn write_from_previous_epoch_conflicts(store: &Store) {
    let NewTransaction { mut transaction, mut journal, write } =
        create_transaction(store, "before-the-hold", 0, &[]);
    assert_eq!(store.write(&write).await, WriteOutcome::Durable);
    assert!(store.continuity().begin_hold("of a test").await.unwrap().is_held());
    let stale_write = apply_event(store, &mut transaction, &mut journal, create_applied_event());
    assert_eq!(store.write(&stale_write).await, WriteOutcome::Conflict);
    let LoadedTransaction { mut transaction, mut journal, .. } =
        store.transactions().read(&transaction.id).await.unwrap().unwrap();
    let write = apply_event(store, &mut transaction, &mut journal, create_applied_event());
    assert_eq!(store.write(&write).await, WriteOutcome::Durable);
}

async fn late_write_does_not_recreate_deleted_transaction(store: &Store) {
    let NewTransaction { mut transaction, mut journal, write } =
        create_transaction(store, "forgotten", 0, &[]);
    assert_eq!(store.write(&write).await, WriteOutcome::Durable);
    store.continuity().announce_deletion(Timestamp(1)).await.unwrap();
    let delete_sql = "DELETE FROM assent_transactions WHERE id = 'forgotten'";
    store.pools.maintenance.execute(delete_sql, &[]).await.unwrap();
    assert_eq!(
        store
            .write(&apply_event(store, &mut transaction, &mut journal, create_applied_event()))
            .await,
        WriteOutcome::Conflict
    );
}

async fn version_is_deleted_only_if_unused_since_cutoff(store: &Store) {
    let digest = "sha256:0".to_owned();
    let wasm = vec![1; 3 << 20];
    let version_id = VersionId([1; 16]);
    let participant = "p".into();
    let settings = Json::default();
    let record = VersionRecord { version_id, participant, digest: digest.clone(), settings };
    store.versions().save(&record, &wasm).await.unwrap();
    let row = store.versions().list().await.unwrap().remove(0);
    store.versions().delete_unused(&row, Timestamp(0)).await.unwrap();
    assert!(store.versions().read_component(&digest).await.unwrap() == wasm);
    store.versions().delete_unused(&row, Timestamp(i64::MAX)).await.unwrap();
    assert!(
        store.versions().list().await.unwrap().is_empty()
            && store.versions().read_component(&digest).await.unwrap().is_empty()
    );
}

async fn large_journals_in_one_batch_round_trip(store: &Store) {
    let sizes = [700 << 10, 5000, 1_000_000, 700 << 10, 0, 5000, 5000, 5000, 5000];
    let created: Vec<_> = sizes
        .iter()
        .enumerate()
        .map(|(n, size)| create_transaction(store, &format!("large{n}"), *size, &[]))
        .collect();
    let outcomes = join_all(created.iter().map(|new| store.write(&new.write))).await;
    assert_eq!(outcomes, [WriteOutcome::Durable; 9]);
    for NewTransaction { transaction, .. } in &created {
        let stored = store.transactions().read(&transaction.id).await.unwrap().unwrap();
        assert_eq!(
            (&stored.transaction.plan.request, stored.journal.version),
            (&transaction.plan.request, 1)
        );
    }
}

async fn store_with_first_schema_is_migrated(address: &Address, pools: &Pools) {
    let drop_index = "DROP INDEX assent_failed_by_caller";
    for undo in [
        drop_index,
        "DROP TABLE assent_continuity",
        "DELETE FROM assent_migrations WHERE version > 1",
    ] {
        pools.maintenance.execute(undo, &[]).await.unwrap();
    }
    let store = open_store(address).await.unwrap();
    let stored = store
        .transactions()
        .read(&TransactionId::from_stored("t149".into()))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(stored.transaction.plan.steps()[0].input.as_str().len(), 149 * 40 + 2);
    pools.maintenance.execute(drop_index, &[]).await.expect("the migration recreated the index");
}

/// Runs every check against the empty database at `address`. Later checks use earlier ones' rows.
async fn run_conformance_suite(address: &Address) {
    let store = open_store(address).await.unwrap().with_retention(None, Some(Duration::ZERO));
    conflicting_write_affects_neither_batch_nor_stored_row(&store).await;
    listing_returns_each_transaction_once_newest_first(&store).await;
    evicted_owner_is_released_and_its_late_write_conflicts(&store).await;
    repeated_write_is_durable_and_stale_write_conflicts(&store).await;
    final_write_passes_lock_to_next_waiter(&store).await;
    late_write_does_not_recreate_deleted_transaction(&store).await;
    version_is_deleted_only_if_unused_since_cutoff(&store).await;
    large_journals_in_one_batch_round_trip(&store).await;
    adapter_lock_cycle_reports_deadlock_to_youngest(&store).await;
    write_from_previous_epoch_conflicts(&store).await;

    let pools = store.pools.clone();
    drop(store);
    if pools.dialect == assent_sql::Dialect::MySql {
        pools
            .maintenance
            .execute("UPDATE assent_migrations SET success = FALSE", &[])
            .await
            .unwrap();
        open_store(address).await.expect("an interrupted migration is run again");
    }
    if pools.dialect != assent_sql::Dialect::MySql {
        store_with_first_schema_is_migrated(address, &pools).await;
    }
    let advance_versions_sql = "UPDATE assent_migrations SET version = version + 9999";
    pools.maintenance.execute(advance_versions_sql, &[]).await.unwrap();
    let read_sequence = async || {
        pools.maintenance.query_rows::<(i64,)>("SELECT tickets FROM assent_installation", &[]).await
    };
    let before = read_sequence().await.unwrap();
    let error = open_store(address).await.err().unwrap();
    assert!(format!("{error:#}").contains("newer release"), "{error:#}");
    assert_eq!(read_sequence().await.unwrap(), before);
    pools.close().await;
}

/// Runs the suite in a temporary database on the server whose URL is in `url_variable`.
async fn run_suite_on_server(url_variable: &str) {
    use sqlx::{AssertSqlSafe, Connection, Executor};
    let server_url = std::env::var(url_variable).expect(url_variable);
    let name = format!("store_{:016x}", rand::random::<u64>());
    let execute_sql = async |sql: String| match server_url.starts_with("postgres") {
        true => sqlx::PgConnection::connect(&server_url)
            .await?
            .execute(AssertSqlSafe(sql))
            .await
            .map(drop),
        false => sqlx::MySqlConnection::connect(&server_url)
            .await?
            .execute(AssertSqlSafe(sql))
            .await
            .map(drop),
    };
    execute_sql(format!("CREATE DATABASE {name}")).await.unwrap();
    run_conformance_suite(
        &format!("{}/{name}", server_url.rsplit_once('/').unwrap().0).parse().unwrap(),
    )
    .await;
    execute_sql(format!("DROP DATABASE {name}")).await.unwrap();
}

#[tokio::test]
async fn sqlite_store_conforms() {
    let directory = tempfile::tempdir().unwrap();
    run_conformance_suite(&Address::Sqlite(directory.path().join("test.db"))).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn postgres_store_conforms() {
    run_suite_on_server("ASSENT_TEST_POSTGRES_URL").await;
}

#[tokio::test]
#[ignore = "needs MySQL: set ASSENT_TEST_MYSQL_URL, as .ci/run does"]
async fn mysql_store_conforms() {
    run_suite_on_server("ASSENT_TEST_MYSQL_URL").await;
}

#[tokio::test]
#[ignore = "needs MariaDB: set ASSENT_TEST_MARIADB_URL, as .ci/run does"]
async fn mariadb_store_conforms() {
    run_suite_on_server("ASSENT_TEST_MARIADB_URL").await;
}

#[tokio::test]
async fn acknowledging_more_than_one_page_stores_each_dead_letter_once() {
    let directory = tempfile::tempdir().unwrap();
    let store = open_store(&Address::Sqlite(directory.path().join("db"))).await.unwrap();
    let batch = EventBatch { sinks: vec!["sink".into()], count: 1, lines: b"{}\n".into() };
    let mut connection = store.pools.maintenance.get().await.unwrap();
    outbox::insert_events(&mut connection, [&batch].into_iter(), &store.clock).await.unwrap();
    drop(connection);
    let mut rows = Vec::new();
    while rows.len() <= pool::MAX_IN_LIST_LENGTH {
        rows.push(store.outbox().read_pending_rows("sink").await.unwrap().rows.remove(0));
    }

    store.outbox().acknowledge_rows("sink", &rows, &[("{}", "rejected".into())]).await.unwrap();
    let backlog = &store.outbox().list_sink_backlogs().await.unwrap()["sink"];
    assert_eq!((backlog.pending_count, backlog.dead_letter_count), (0, 1));
}

#[tokio::test]
async fn fuzzed_journal_replays_or_is_reported_damaged() {
    let directory = tempfile::tempdir().unwrap();
    let store = open_store(&Address::Sqlite(directory.path().join("db"))).await.unwrap();
    let NewTransaction { mut transaction, mut journal, write } =
        create_transaction(&store, "t", 3, &[]);
    assert_eq!(store.write(&write).await, WriteOutcome::Durable);
    let applied = || Reply::Outcome(Outcome::Applied(Json::default()));
    let replied = || Event::Replied { step: StepIndex::new(0), reply: applied(), log: None };
    for event in [replied(), Event::Commit, replied()] {
        store.write(&apply_event(&store, &mut transaction, &mut journal, event)).await;
    }
    let rows = store
        .pools
        .readers
        .query_rows::<EncryptedRow>(&EncryptedRow::build_select_sql(&store.pools), &[])
        .await;
    let row = rows.unwrap().remove(0);
    let mut fuzzer = assent_fuzzer::Fuzzer::new(
        [store.transactions().journal_reader.read(&row, None).await.unwrap().0],
        20_000,
    );
    while let Some(bytes) = fuzzer.next() {
        match row.replay_journal(&bytes, 0) {
            Ok(LoadedTransaction { transaction, .. }) => fuzzer.record_outcome(transaction.state()),
            Err(error) => fuzzer.record_outcome(error),
        }
    }
    fuzzer.assert_outcome_kinds(5);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn postgres_connection_sets_synchronous_commit_per_session() {
    let address = std::env::var("ASSENT_TEST_POSTGRES_URL").unwrap().parse().unwrap();
    let source = "SELECT source FROM pg_settings WHERE name = 'synchronous_commit'";
    let rows = Pools::new(&address).batches.query_rows::<(String,)>(source, &[]).await;
    assert_eq!(rows.unwrap()[0].0, "session", "a reload of the server's config would change it");
}
