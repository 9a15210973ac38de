//! Detects a store that has lost writes: by a restore, by a lossy failover, or by being a copy.
//!
//! A node compares the store with its [`HighWaterMark`], and the server's identity with the one
//! that the store records. Proof of a loss holds the store and begins a new epoch, in which writes
//! that were prepared earlier are rejected. A new identity without such proof leaves the store
//! unconfirmed, and unwritable, until the engine has every node's confirmation.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use assent_protocol::Timestamp;
use parking_lot::Mutex;
use sqlx::Result;

use crate::{
    StoreError, Write,
    arrival::find_last_arrival,
    damage::create_missing_singleton_error,
    high_water_mark::{AcknowledgedWrite, HighWaterMark, MarkStorage},
    installation,
    pool::{PooledConnection, Pools, chunk_in_lists},
    server_identity::identify_server,
};

/// The value of `assent_continuity.server` in a backup.
pub(crate) const BACKUP_SERVER_MARKER: &str = "backup";
/// How far the order of commits can differ from the order in which transactions were created.
const MAX_CREATION_REORDERING: Duration = Duration::from_secs(60);

/// Verifies and changes the continuity, from [`Store::continuity`](crate::Store::continuity).
#[derive(Clone, Copy)]
pub struct ContinuityControl<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) monitor: &'a ContinuityMonitor,
}

/// The store's continuity, as one node last verified it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Continuity {
    /// When lost writes were last detected, if ever.
    pub epoch: Option<Timestamp>,
    pub status: ContinuityStatus,
}

/// Whether the store may be served, given what is known about lost writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ContinuityStatus {
    /// No loss is known or suspected.
    #[default]
    Serving,
    /// The store is on another server than the one it records, and has all of this node's writes.
    Unconfirmed(ServerChange),
    /// The store has lost writes, and is not reconciled.
    Held { cause: String },
    /// It is reconciled, but a lost transaction that began after `lost_since` may be created again.
    Recovering { lost_since: Timestamp },
}

/// A move of the store from the server that it records to the one that a node reached.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerChange {
    pub previous_server: String,
    pub server: String,
    /// Whether this node has an unbroken record of its writes to `previous_server`.
    pub is_witness: bool,
}

/// One node's view of the continuity. The writer shares it.
pub(crate) struct ContinuityMonitor {
    storage: OnceLock<Box<dyn MarkStorage>>,
    state: Mutex<MonitorState>,
}

/// The mutable state of a [`ContinuityMonitor`].
#[derive(Default)]
struct MonitorState {
    mark: HighWaterMark,
    continuity: Continuity,
    /// The server that the latest verification reached.
    server: String,
    started_verifications: u64,
    /// The ordinal of the verification that `continuity` comes from.
    applied_verification: u64,
}

/// The row of `assent_continuity`, with the installation's id.
struct ContinuityRow {
    installation: String,
    server: String,
    epoch: i64,
    status: String,
    cause: String,
    lost_since: i64,
    deleted_before: i64,
}

impl Continuity {
    /// Whether the store has lost writes or may have, so that nothing is sent, decided or accepted.
    pub fn is_held(&self) -> bool {
        matches!(self.status, ContinuityStatus::Held { .. } | ContinuityStatus::Unconfirmed(_))
    }
}

impl ContinuityMonitor {
    /// Creates a monitor with an empty mark and no mark storage.
    pub fn new() -> Arc<Self> {
        let monitor = Self { storage: OnceLock::new(), state: Mutex::default() };
        monitor.set_mark(HighWaterMark::default());
        Arc::new(monitor)
    }

    /// Loads the mark from `storage`, and saves it there from now on.
    pub fn attach_storage(&self, storage: Box<dyn MarkStorage>) {
        self.set_mark(storage.load());
        storage.save(&self.state.lock().mark);
        self.storage.get_or_init(|| storage);
    }

    /// Replaces the mark with `mark`, which gets a new witness id if it has none.
    fn set_mark(&self, mut mark: HighWaterMark) {
        if mark.witness_id.is_empty() {
            mark.witness_id = hex::encode(rand::random::<[u8; 8]>());
        }
        self.state.lock().mark = mark;
    }

    /// The epoch at the latest verification. `None` if no loss was ever detected.
    pub fn get_epoch(&self) -> Option<Timestamp> {
        self.state.lock().continuity.epoch
    }

    /// Whether commits to `server` may be acknowledged.
    pub fn accepts_writes(&self, server: &str) -> bool {
        self.state.lock().accepts_writes(server)
    }

    /// Remembers that `write` is durable on `server`. Returns `false` if the commit may not be
    /// acknowledged, because the node has confirmed its writes to another server meanwhile.
    pub fn acknowledge_write(&self, server: &str, write: &Write) -> bool {
        let mut state = self.state.lock();
        let is_accepted = state.accepts_writes(server);
        if is_accepted {
            state.mark.add_write(write);
            self.storage.get().inspect(|storage| storage.save(&state.mark));
        }
        is_accepted
    }

    /// Compares the store at `connection` with this node's mark, holds it if it has lost writes,
    /// and returns the identity of its server.
    pub async fn verify_store(&self, connection: &mut PooledConnection) -> Result<String> {
        loop {
            let server = identify_server(connection).await?;
            let (ordinal, mark) = {
                let mut state = self.state.lock();
                state.started_verifications += 1;
                // Commits to the previous server are no longer acknowledged, so `mark` is final.
                if state.server != server {
                    state.server = String::new();
                    state.applied_verification = state.started_verifications;
                }
                (state.started_verifications, state.mark.clone())
            };
            let missing_writes = list_missing_writes(connection, &mark).await?;
            let row = ContinuityRow::read(connection).await?;
            let address = connection.get_address().to_string();
            if let Some(cause) = row.find_loss(&mark, &address, &missing_writes) {
                row.begin_hold(connection, &server, mark.epoch, &cause).await?;
                if row.installation != mark.installation {
                    self.set_mark(HighWaterMark::default());
                }
            } else if row.server.is_empty() {
                replace_server(connection, "", &server).await?;
            } else {
                self.apply_verification(ordinal, row, &server, address);
                return Ok(server);
            }
        }
    }

    /// Updates the continuity and the mark from `row`, which verification number `ordinal` read
    /// from `server` at `address`. Does nothing if a later verification was already applied.
    fn apply_verification(&self, ordinal: u64, row: ContinuityRow, server: &str, address: String) {
        let mut state = self.state.lock();
        let MonitorState { mark, applied_verification, .. } = &mut *state;
        if ordinal < *applied_verification {
            return;
        }
        *applied_verification = ordinal;
        let is_same_epoch = mark.installation == row.installation && mark.epoch == row.epoch;
        let is_witness = is_same_epoch && mark.server == row.server;
        if row.server == server && !(is_witness && mark.address == address) {
            if !is_same_epoch {
                mark.writes.clear();
            }
            mark.address = address;
            mark.installation = row.installation;
            mark.server = server.into();
            mark.epoch = row.epoch;
            self.storage.get().inspect(|storage| storage.save(mark));
        }
        let status = match row.status.as_str() {
            _ if row.server != server => ContinuityStatus::Unconfirmed(ServerChange {
                previous_server: row.server,
                server: server.into(),
                is_witness,
            }),
            "serving" => ContinuityStatus::Serving,
            "recovering" => ContinuityStatus::Recovering { lost_since: Timestamp(row.lost_since) },
            _ => ContinuityStatus::Held { cause: row.cause },
        };
        let epoch = (row.epoch != 0).then_some(Timestamp(row.epoch));
        state.continuity = Continuity { epoch, status };
        state.server = server.into();
    }

    /// Flushes the mark to its storage, at shutdown.
    pub fn close(&self) {
        self.storage.get().inspect(|storage| storage.save_final(&self.state.lock().mark));
    }
}

impl MonitorState {
    /// Whether `server` is the last verified one, and no change of server awaits confirmation.
    fn accepts_writes(&self, server: &str) -> bool {
        self.server == server && !matches!(self.continuity.status, ContinuityStatus::Unconfirmed(_))
    }
}

impl ContinuityRow {
    /// Reads the row. Fails with `RECORD_DAMAGED` if either table is empty.
    async fn read(connection: &mut PooledConnection) -> Result<Self> {
        let sql = "SELECT id, server, epoch, status, cause, lost_since, deleted_before
                   FROM assent_continuity, assent_installation";
        let Some(row) = connection.query_rows(sql, &[]).await?.pop() else {
            let row_count =
                connection.query_integer("SELECT COUNT(*) FROM assent_continuity", &[]).await?;
            let table = if row_count == 0 { "assent_continuity" } else { installation::TABLE };
            return Err(create_missing_singleton_error(table));
        };
        let (installation, server, epoch, status, cause, lost_since, deleted_before) = row;
        Ok(Self { installation, server, epoch, status, cause, lost_since, deleted_before })
    }

    /// Describes the proof that the store at `address` has lost writes, given this node's `mark`
    /// and its `missing_writes`. `None` if there is no proof.
    fn find_loss(
        &self,
        mark: &HighWaterMark,
        address: &str,
        missing_writes: &[&AcknowledgedWrite],
    ) -> Option<String> {
        if self.server == BACKUP_SERVER_MARKER {
            Some("it was restored from a backup".into())
        } else if !matches!(&*self.status, "serving" | "held" | "recovering") {
            Some("the `status` in the row of assent_continuity is damaged".into())
        } else if self.installation != mark.installation {
            let had_writes = mark.address == address && (mark.epoch, mark.writes.len()) != (0, 0);
            had_writes.then(|| {
                "the store that a node last used at this address was deleted or replaced".into()
            })
        } else if self.epoch < mark.epoch {
            Some(format!("it is from before the hold that began at {}", Timestamp(mark.epoch)))
        } else {
            // An earlier epoch's losses have been reconciled, and retention deletes old rows.
            let is_lost = |write: &&&AcknowledgedWrite| {
                self.epoch == mark.epoch && write.created_at >= self.deleted_before
            };
            missing_writes.iter().find(is_lost).map(|write| {
                let AcknowledgedWrite { version, transaction_id, .. } = write;
                format!("it lacks write {version} of {transaction_id}, which it had acknowledged")
            })
        }
    }

    /// Holds the store on `server` for `cause`, in an epoch after this row's and `known_epoch`.
    /// Does nothing if another node has begun an epoch since this row was read.
    async fn begin_hold(
        &self,
        connection: &mut PooledConnection,
        server: &str,
        known_epoch: i64,
        cause: &str,
    ) -> Result<()> {
        let now = format!("SELECT {}", Pools::get_time_expression(connection.dialect()));
        let epoch = connection.query_integer(&now, &[]).await?.max(self.epoch.max(known_epoch) + 1);
        let last_created_at = Timestamp(find_last_arrival(connection).await? / 1000);
        let mut lost_since = (last_created_at - MAX_CREATION_REORDERING).0.max(0);
        if self.status != "serving" {
            lost_since = lost_since.min(self.lost_since);
        }
        let sql = "UPDATE assent_continuity
                   SET server = ?, epoch = ?, status = 'held', cause = ?, lost_since = ?
                   WHERE epoch = ?";
        let args =
            [server.into(), epoch.into(), cause.into(), lost_since.into(), self.epoch.into()];
        connection.execute(sql, &args).await.map(drop)
    }
}

/// The writes of `mark` that the store neither has nor has overwritten.
async fn list_missing_writes<'a>(
    connection: &mut PooledConnection,
    mark: &'a HighWaterMark,
) -> Result<Vec<&'a AcknowledgedWrite>> {
    let mut missing = Vec::from_iter(&mark.writes);
    for (placeholders, ids) in
        chunk_in_lists(mark.writes.iter().map(|write| write.transaction_id.as_str()))
    {
        let sql = format!(
            "SELECT id, version, write_id FROM assent_transactions WHERE id IN ({placeholders})"
        );
        for (id, version, write_id) in
            connection.query_rows::<(String, i64, i64)>(&sql, &ids).await?
        {
            missing.retain(|write| {
                write.transaction_id != id || write.version >= version && write.write_id != write_id
            });
        }
    }
    Ok(missing)
}

/// Records `server` as the store's server, if it still records `previous_server`.
async fn replace_server(
    connection: &mut PooledConnection,
    previous_server: &str,
    server: &str,
) -> Result<()> {
    let sql = "UPDATE assent_continuity SET server = ? WHERE server = ?";
    connection.execute(sql, &[server.into(), previous_server.into()]).await.map(drop)
}

impl ContinuityControl<'_> {
    /// The result of the latest verification.
    pub fn get(self) -> Continuity {
        self.monitor.state.lock().continuity.clone()
    }

    /// The id of this node's unbroken record of acknowledged writes, which survives restarts.
    pub fn get_witness_id(self) -> String {
        self.monitor.state.lock().mark.witness_id.clone()
    }

    /// Verifies the store now, on the lease's connection.
    pub async fn verify(self) -> Result<Continuity, StoreError> {
        self.monitor.verify_store(&mut self.pools.lease.get().await?).await?;
        Ok(self.get())
    }

    /// Records that the store lost nothing in `change`, if it is still on that new server.
    pub async fn confirm_server(self, change: &ServerChange) -> Result<Continuity, StoreError> {
        let mut connection = self.pools.lease.get().await?;
        if self.monitor.verify_store(&mut connection).await? == change.server {
            replace_server(&mut connection, &change.previous_server, &change.server).await?;
            self.monitor.verify_store(&mut connection).await?;
        }
        Ok(self.get())
    }

    /// Holds the store as one that has lost writes. `cause` completes "The store is held: …".
    pub async fn begin_hold(self, cause: &str) -> Result<Continuity, StoreError> {
        let mut connection = self.pools.maintenance.get().await?;
        let server = self.monitor.verify_store(&mut connection).await?;
        ContinuityRow::read(&mut connection)
            .await?
            .begin_hold(&mut connection, &server, 0, cause)
            .await?;
        self.monitor.verify_store(&mut connection).await?;
        Ok(self.get())
    }

    /// Ends the hold of `epoch`.
    pub async fn begin_recovery(self, epoch: Timestamp) -> Result<Continuity, StoreError> {
        self.change_status(epoch, "held", "recovering").await
    }

    /// Ends the recovery of `epoch`.
    pub async fn end_recovery(self, epoch: Timestamp) -> Result<Continuity, StoreError> {
        self.change_status(epoch, "recovering", "serving").await
    }

    /// Changes the status from `from` to `to` if the store is still in `epoch`, and verifies it.
    async fn change_status(
        self,
        epoch: Timestamp,
        from: &str,
        to: &str,
    ) -> Result<Continuity, StoreError> {
        let sql = "UPDATE assent_continuity SET status = ? WHERE status = ? AND epoch = ?";
        self.pools.maintenance.execute(sql, &[to.into(), from.into(), epoch.0.into()]).await?;
        self.verify().await
    }

    /// Announces that the rows of transactions from before `cutoff` are about to be deleted, so
    /// that no node mistakes a missing row for a lost write.
    pub async fn announce_deletion(self, cutoff: Timestamp) -> Result<(), StoreError> {
        let sql = "UPDATE assent_continuity SET deleted_before = ? WHERE deleted_before < ?";
        Ok(self.pools.maintenance.execute(sql, &[cutoff.0.into(); 2]).await.map(drop)?)
    }
}
