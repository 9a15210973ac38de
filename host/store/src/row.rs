//! A transaction's row as it is read, and the transaction that its journal replays to.

use std::sync::Arc;

use assent_common::fair_pool::Holder;
use assent_protocol::{JournalEntry, Timestamp, Transaction, TransactionId};

use crate::{Journal, Owner, Ownership, UnreadableRecord, journal::compute_holder, pool::Pools};

/// A transaction's row, as the database holds it.
#[derive(serde::Deserialize)]
pub struct EncryptedRow {
    #[serde(deserialize_with = "TransactionId::deserialize_stored")]
    pub id: TransactionId,
    /// Negative in a tombstone.
    pub(crate) arrival: i64,
    version: i64,
    owner: Option<i64>,
    due_at: Option<i64>,
    pub(crate) part_count: i64,
    pub(crate) tail: Vec<u8>,
    caller: String,
    version_ids: Vec<u8>,
    /// When the row was read, by the database's clock.
    pub(crate) read_at: i64,
    /// The store's epoch before the row was read.
    #[serde(skip)]
    pub(crate) epoch: Option<Timestamp>,
}

impl<'r, R: sqlx::Row> sqlx::FromRow<'r, R> for EncryptedRow
where
    EncryptedRowColumns: sqlx::FromRow<'r, R>,
{
    /// Decodes the `EncryptedRowColumns` of `row`, without decrypting. Leaves `epoch` as `None`.
    fn from_row(row: &'r R) -> sqlx::Result<Self> {
        let (id, arrival, version, owner, due_at, part_count, tail, caller, version_ids, read_at) =
            EncryptedRowColumns::from_row(row)?;
        let id = TransactionId::from_stored(id);
        Ok(Self {
            id,
            arrival,
            version,
            owner,
            due_at,
            part_count,
            tail,
            caller,
            version_ids,
            read_at,
            epoch: None,
        })
    }
}

/// The columns of [`EncryptedRow::build_select_sql`], in order.
type EncryptedRowColumns =
    (String, i64, i64, Option<i64>, Option<i64>, i64, Vec<u8>, String, Vec<u8>, i64);

/// A transaction that was decrypted and replayed from its journal.
pub struct LoadedTransaction {
    pub transaction: Transaction,
    pub history: Vec<JournalEntry>,
    pub journal: Journal,
    pub ownership: Ownership,
}

impl EncryptedRow {
    /// The memory share that the transaction uses: its [`Journal::holder`].
    pub fn get_holder(&self) -> Holder {
        compute_holder(&self.caller, &self.version_ids)
    }

    /// Whether the transaction is archived, so that `tail` holds the name of its archive.
    pub(crate) fn is_tombstone(&self) -> bool {
        self.arrival < 0
    }

    /// Whether the journal has rows in `assent_parts`, so that loading it takes further queries.
    pub fn has_parts(&self) -> bool {
        self.part_count > 0
    }

    /// The `SELECT … FROM` clause that yields this type, in the dialect of `pools`.
    pub(crate) fn build_select_sql(pools: &Pools) -> String {
        format!(
            "SELECT id, arrival, version, owner, due_at, parts, tail, caller, pins, {} AS read_at
             FROM assent_transactions",
            pools.time_expression()
        )
    }

    /// Rebuilds the transaction from its decrypted journal `bytes`, of which the last `tail_length`
    /// are the tail. Fails with `Damaged` if they do not decode or replay.
    pub(crate) fn replay_journal(
        &self,
        bytes: &[u8],
        tail_length: usize,
    ) -> Result<LoadedTransaction, UnreadableRecord> {
        let decode = || {
            let mut decoder = minicbor::Decoder::new(bytes);
            let mut transaction =
                Transaction::new(self.id.clone(), Arc::new(decoder.decode().ok()?));
            let mut history = Vec::new();
            while decoder.position() < bytes.len() {
                transaction.apply(history.push_mut(decoder.decode().ok()?));
            }
            Some((transaction, history))
        };
        // A history that violates an invariant panics, which must not end the reading task.
        let decoded = std::panic::catch_unwind(decode).ok().flatten();
        let (transaction, history) = decoded.ok_or(UnreadableRecord::Damaged)?;
        let Self { version, epoch, arrival, part_count, owner, due_at, .. } = *self;
        let tail = bytes[bytes.len() - tail_length..].into();
        let holder = self.get_holder();
        let journal =
            Journal { version, epoch, holder, arrival, part_count, tail, version_ids: Vec::new() };
        let ownership = Ownership { owner: Owner::decode(owner), due_at: due_at.map(Timestamp) };
        Ok(LoadedTransaction { transaction, history, journal, ownership })
    }
}
