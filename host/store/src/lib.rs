//! Durable, encrypted state, in SQLite, PostgreSQL or MySQL.
//!
//! A write that is reported [`WriteOutcome::Durable`] has been flushed, and reads see only such
//! writes. Every write is conditional on the previous version of its row. Each statement is written
//! once, for all three databases, and runs through `pool`.
//!
//! [`Store`] owns the connection pools, the clock, the keys and the writer task. Each subject has a
//! `Copy` handle that borrows only what it needs, such as [`Store::outbox`] or [`Store::nodes`].
//! Start at [`Journals::prepare_write`] and [`Store::write`]; the record format is in `journal`.

mod adapter_locks;
mod address;
mod archive;
mod archive_storage;
mod arrival;
mod audit;
mod batch;
mod continuity;
mod damage;
mod data_dir;
mod encryption;
mod error;
mod finality;
mod high_water_mark;
mod installation;
mod journal;
mod journal_reader;
mod key_rotation;
mod keyring;
mod listing;
mod locks;
mod migrations;
mod nodes;
mod outbox;
mod owners;
mod ownership;
mod pauses;
mod pool;
mod read_scope;
mod retry;
mod row;
mod server_identity;
mod session;
mod shard;
mod standbys;
mod store;
mod summary;
#[cfg(test)]
mod tests;
mod transactions;
pub mod transfer;
mod versions;
mod write;
mod write_queue;
mod writer;

pub use self::{
    adapter_locks::AdapterLockStatus,
    address::Address,
    archive::{ArchiveCutoffs, Archiver, SweepProgress},
    archive_storage::{Archive, ArchiveLocation},
    audit::{Audit, AuditRecord, AuditVerifier, SignedRecord},
    continuity::{Continuity, ContinuityControl, ContinuityStatus, ServerChange},
    damage::{DamageLog, MAX_REPORTED_ROWS},
    data_dir::DataDir,
    encryption::UnreadableRecord,
    error::StoreError,
    high_water_mark::{HighWaterMark, MarkFile, MarkStorage},
    installation::KeyState,
    journal::{Journal, Journals},
    key_rotation::Keys,
    keyring::Keyring,
    listing::{Cursor, TransactionCounts, TransactionFilter, TransactionPage},
    locks::{LockStatus, Locks},
    migrations::create_migrator,
    nodes::{LeaseRenewal, NodeRow, Nodes},
    outbox::{EventBatch, Outbox, OutboxPage, OutboxRow, SinkBacklog, WATCH_SINK_PREFIX},
    owners::{Owners, QueueHead},
    ownership::{Owner, Ownership, QueueId, TAKEOVER_DELAY},
    pauses::Pauses,
    read_scope::{MIN_CHARGED_READ_BYTES, ReadLimits, ReadScope},
    retry::retry_transient,
    row::{EncryptedRow, LoadedTransaction},
    shard::Shard,
    store::Store,
    summary::Summary,
    transactions::{RowOrder, Transactions},
    versions::{
        COMPONENTS_TABLE, VERSIONS_TABLE, VersionPresence, VersionRecord, VersionRow, Versions,
    },
    write::{Write, WriteOutcome},
};
