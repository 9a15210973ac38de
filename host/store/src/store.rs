//! Opens the store, owns what its subjects share, and lends that to a handle for each subject.

use std::{fs::File, sync::Arc, time::Duration};

use anyhow::anyhow;
use assent_common::clock::Clock;
use assent_protocol::Timestamp;
use aws_lc_rs::hmac;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, Semaphore, mpsc, oneshot};

use crate::{
    Address, Archive, Archiver, Audit, ContinuityControl, DamageLog, Journals, Keyring, Keys,
    LockStatus, Locks, MarkStorage, Nodes, Outbox, Owners, Pauses, ReadLimits, StoreError,
    Transactions, Versions, Write, WriteOutcome, archive, arrival,
    continuity::ContinuityMonitor,
    error::Result,
    installation::{self, Installation},
    journal_reader::JournalReader,
    migrations,
    pool::Pools,
    retry_transient, standbys,
    write::QueuedWrite,
    writer::{WritableFlag, Writer},
};

/// Loads the data keys. The argument is whether the store is new.
type KeyringLoader<'a> = Box<dyn FnOnce(bool) -> anyhow::Result<Keyring> + Send + 'a>;

/// One node's connection to the database and the archive.
pub struct Store {
    /// The node's clock, which follows the database's.
    pub clock: Arc<Clock>,
    pub(crate) pools: Pools,
    read_limits: ReadLimits,
    /// The data keys that this node has loaded.
    pub keyring: Keyring,
    installation_id: String,
    /// The installation's secret, which keys the lock names and the audit log.
    secret: hmac::Key,
    archive: Option<Archive>,
    archive_readers: Semaphore,
    /// How long the id of an archived transaction stays reserved. `None` means indefinitely.
    tombstone_retention: Option<Duration>,
    write_sender: mpsc::UnboundedSender<QueuedWrite>,
    writable: Arc<WritableFlag>,
    monitor: Arc<ContinuityMonitor>,
    lock_status_receiver: Mutex<mpsc::UnboundedReceiver<LockStatus>>,
    /// Excludes other processes from a SQLite store.
    _file_lock: Option<File>,
}

impl Store {
    /// Connects to `address`, migrates the schema and starts the writer.
    ///
    /// `load_keyring` receives `true` if the store is new, in which case it may generate a key.
    /// A wrong or missing key fails before anything is written.
    pub fn open<'a>(
        address: &'a Address,
        load_keyring: impl FnOnce(bool) -> anyhow::Result<Keyring> + Send + 'a,
    ) -> BoxFuture<'a, anyhow::Result<Self>> {
        Self::lock_and_start(address, Box::new(load_keyring))
    }

    /// Locks a SQLite store, calls [`Self::start`], and adds `address` to its error.
    fn lock_and_start<'a>(
        address: &'a Address,
        load_keyring: KeyringLoader<'a>,
    ) -> BoxFuture<'a, anyhow::Result<Self>> {
        // Boxed, so that the code is generated in this crate and not in each caller.
        Box::pin(async move {
            let file_lock = installation::lock_sqlite_store(address)?;
            let result = Self::start(address, load_keyring, file_lock).await;
            result.map_err(|error| match error.downcast::<sqlx::Error>() {
                // The message of a sqlx error already includes its causes.
                Ok(error) => anyhow!("cannot open the store {address}: {error}"),
                Err(error) if error.is::<StoreError>() => anyhow!("cannot open {address}: {error}"),
                Err(error) => error.context(format!("cannot open the store {address}")),
            })
        })
    }

    /// Does the work of [`Self::open`]. `file_lock` is the lock of a SQLite store.
    async fn start(
        address: &Address,
        load_keyring: KeyringLoader<'_>,
        file_lock: Option<File>,
    ) -> anyhow::Result<Self> {
        let pools = Pools::new(address);
        // Connect once without retries, so that a wrong address or password fails immediately.
        drop(pools.maintenance.get().await?);
        let existing_installation =
            retry_transient(|| Installation::read_if_initialized(&pools)).await?;
        let keyring = load_keyring(existing_installation.is_none())?;
        existing_installation
            .map(|installation_row| installation_row.decrypt_secret(&keyring))
            .transpose()?;
        migrations::run_migrations(address).await?;
        let installation_row =
            retry_transient(|| Installation::get_or_create(&pools, &keyring)).await?;
        let secret = installation_row.decrypt_secret(&keyring)?;

        // A killed process can leave a commit that is readable but not yet flushed.
        // This write flushes the log that holds it, before anything acts on it.
        let flush = || async {
            let mut connection = pools.batches.get().await?;
            connection.lock_and_advance_sequence(1).await.map(|()| connection)
        };
        let mut connection = retry_transient(flush).await?;
        let mut last_arrival = 0;
        if file_lock.is_some() {
            // The file lock proves that the previous process has exited.
            connection.execute("DELETE FROM assent_nodes", &[]).await?;
            last_arrival = arrival::find_last_arrival(&mut connection).await?;
        }
        let now = Timestamp(
            connection.query_integer(&format!("SELECT {}", pools.time_expression()), &[]).await?,
        );
        let clock = Arc::new(Clock::start(now, last_arrival));

        let (write_sender, write_receiver) = mpsc::unbounded_channel();
        let writable = Arc::<WritableFlag>::default();
        let (lock_status_sender, lock_status_receiver) = mpsc::unbounded_channel();
        let pool = pools.batches.clone();
        let monitor = ContinuityMonitor::new();
        let writer = Writer {
            pool,
            clock: clock.clone(),
            writable: writable.clone(),
            monitor: monitor.clone(),
            lock_status_sender,
        };
        tokio::spawn(writer.run_supervised(write_receiver));
        Ok(Self {
            clock,
            pools,
            read_limits: ReadLimits::default(),
            keyring,
            installation_id: installation_row.id,
            secret,
            archive: None,
            archive_readers: Semaphore::new(archive::MAX_CONCURRENT_READERS),
            tombstone_retention: None,
            write_sender,
            writable,
            monitor,
            lock_status_receiver: lock_status_receiver.into(),
            _file_lock: file_lock,
        })
    }

    /// Sets the `archive` for finished transactions, and how long their tombstones are kept.
    pub fn with_retention(
        self,
        archive: Option<Archive>,
        tombstone_retention: Option<Duration>,
    ) -> Self {
        Self { archive, tombstone_retention, ..self }
    }

    /// Loads the mark from `storage`, and saves it there from now on. Call it before any write.
    pub fn with_mark_storage(self, storage: impl MarkStorage + 'static) -> Self {
        self.monitor.attach_storage(Box::new(storage));
        self
    }

    /// Starts journals and prepares their writes, for [`Self::write`].
    pub fn journals(&self) -> Journals<'_> {
        Journals {
            clock: &self.clock,
            keyring: &self.keyring,
            secret: &self.secret,
            tombstone_retention: self.tombstone_retention,
        }
    }

    /// Reads, lists and counts transactions.
    pub fn transactions(&self) -> Transactions<'_> {
        Transactions {
            pools: &self.pools,
            clock: &self.clock,
            monitor: &self.monitor,
            read_limits: &self.read_limits,
            journal_reader: JournalReader { pools: &self.pools, keyring: &self.keyring },
            archiver: self.archive(),
        }
    }

    /// Releases, queues and quarantines transactions.
    pub fn owners(&self) -> Owners<'_> {
        Owners { pools: &self.pools }
    }

    /// The nodes and their leases.
    pub fn nodes(&self) -> Nodes<'_> {
        Nodes { pools: &self.pools, clock: &self.clock }
    }

    /// The events that await delivery, and the dead letters.
    pub fn outbox(&self) -> Outbox<'_> {
        Outbox { pools: &self.pools, clock: &self.clock }
    }

    /// The signed audit log.
    pub fn audit(&self) -> Audit<'_> {
        Audit {
            pools: &self.pools,
            clock: &self.clock,
            keyring: &self.keyring,
            secret: &self.secret,
        }
    }

    /// The participants' versions and their components.
    pub fn versions(&self) -> Versions<'_> {
        Versions { pools: &self.pools, clock: &self.clock, keyring: &self.keyring }
    }

    /// Archives finished transactions and deletes their tombstones.
    pub fn archive(&self) -> Archiver<'_> {
        Archiver {
            pools: &self.pools,
            keyring: &self.keyring,
            archive: self.archive.as_ref(),
            reader_permits: &self.archive_readers,
        }
    }

    /// The business locks of callers and adapters.
    pub fn locks(&self) -> Locks<'_> {
        Locks {
            pools: &self.pools,
            secret: &self.secret,
            status_receiver: &self.lock_status_receiver,
        }
    }

    /// Rotates the data key.
    pub fn keys(&self) -> Keys<'_> {
        Keys { pools: &self.pools, keyring: &self.keyring, archiver: self.archive() }
    }

    /// The paused participants.
    pub fn pauses(&self) -> Pauses<'_> {
        Pauses { pools: &self.pools }
    }

    /// Detects lost writes, and holds or recovers the store.
    pub fn continuity(&self) -> ContinuityControl<'_> {
        ContinuityControl { pools: &self.pools, monitor: &self.monitor }
    }

    /// The query slots and memory that bound the reads of API requests.
    pub fn read_limits(&self) -> &ReadLimits {
        &self.read_limits
    }

    /// The node's log of damaged rows.
    pub fn get_damage_log(&self) -> &DamageLog {
        &self.pools.damage_log
    }

    /// Whether other nodes may be using the same database.
    pub fn is_shared(&self) -> bool {
        self.pools.is_shared
    }

    /// The installation's id: 16 random hex digits, generated when the store was created.
    pub fn installation_id(&self) -> &str {
        &self.installation_id
    }

    /// Whether the server has standbys, and waits for none of them before it acknowledges a commit.
    pub async fn has_only_asynchronous_standbys(&self) -> Result<bool> {
        standbys::has_only_asynchronous_standbys(&self.pools).await
    }

    /// 32 hex digits of the HMAC of `message` under the installation's secret, which survives key
    /// rotation. Start `message` with a prefix that is unique to its purpose.
    pub fn compute_keyed_digest(&self, message: &str) -> String {
        installation::compute_keyed_digest(&self.secret, message)
    }

    /// Queues `write` for the next group commit and waits for its outcome.
    pub async fn write(&self, write: &Arc<Write>) -> WriteOutcome {
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        let _ = self.write_sender.send((write.clone(), outcome_sender));
        outcome_receiver.await.unwrap_or(WriteOutcome::Unknown)
    }

    /// `false` from a store-wide commit failure until a probe write succeeds.
    pub fn is_writable(&self) -> bool {
        self.writable.get()
    }

    /// Waits until [`Self::is_writable`] equals `expected`.
    pub async fn wait_for_writability(&self, expected: bool) {
        self.writable.wait_for_value(expected).await;
    }

    /// Closes the idle connections and flushes the high-water mark. SQLite then checkpoints its log
    /// into the main file, so that a copy of that file alone is complete.
    pub async fn close(&self) {
        self.pools.close().await;
        self.monitor.close();
    }
}
