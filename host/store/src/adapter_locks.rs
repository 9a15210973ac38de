//! Lock keys that an adapter computes from a step's input.
//!
//! They use the queues of `locks`, but are joined while the transaction runs. So transactions can
//! wait for each other in a cycle, and then the youngest of them is reported as deadlocked.

use std::collections::{BTreeMap, btree_map::Entry};

use assent_protocol::TransactionId;
use assent_sql::raw::Arg;

use crate::{
    Locks, error::Result, installation::compute_keyed_digest, locks::build_holder_subquery,
    pool::chunk_in_lists,
};

/// The most transactions that one search for a cycle reads.
const MAX_SEARCHED_TRANSACTIONS: usize = 256;

/// The result of [`Locks::acquire_adapter_locks`].
#[derive(Debug, PartialEq)]
pub enum AdapterLockStatus {
    Acquired,
    /// `holder` has the key with the index `key_index`.
    Blocked {
        key_index: usize,
        holder: String,
    },
    /// As `Blocked`, and the waiter is the youngest transaction in a wait cycle.
    Deadlocked {
        key_index: usize,
        holder: String,
    },
}

impl Locks<'_> {
    /// Queues the open transaction `id` for each of `keys`, unless it is queued already, and
    /// returns whether it is first in all of those queues. Its final write leaves them.
    pub async fn acquire_adapter_locks(
        self,
        id: &TransactionId,
        keys: &[String],
    ) -> Result<AdapterLockStatus> {
        let id = id.as_str();
        // The prefix keeps these names distinct from those of callers' lock keys.
        let names = Vec::from_iter(
            keys.iter()
                .map(|key| compute_keyed_digest(self.secret, &format!("adapter-lock/{key}"))),
        );
        loop {
            let holders = self.list_lock_holders(id).await?;
            if !names.iter().all(|name| holders.contains_key(name)) {
                self.join_lock_queues(id, &names).await?;
                continue;
            }
            let Some(key_index) = names.iter().position(|name| holders[name] != id) else {
                return Ok(AdapterLockStatus::Acquired);
            };
            let holder = holders[&names[key_index]].clone();
            if self.delete_locks_if_final(&holder).await? {
                continue;
            }
            return Ok(match self.is_youngest_in_cycle(id, &holder).await? {
                true => AdapterLockStatus::Deadlocked { key_index, holder },
                false => AdapterLockStatus::Blocked { key_index, holder },
            });
        }
    }

    /// The first transaction of each queue that `id` is in, by the lock's name.
    async fn list_lock_holders(self, id: &str) -> Result<BTreeMap<String, String>> {
        let sql = format!(
            "SELECT mine.name, {} FROM assent_locks mine WHERE mine.id = ?",
            build_holder_subquery("")
        );
        Ok(self.pools.readers.query_rows(&sql, &[id.into()]).await?.into_iter().collect())
    }

    /// Adds the transaction `id` to the queues `names`. Fails if it is final, since nothing would
    /// then release its locks.
    async fn join_lock_queues(self, id: &str, names: &[String]) -> Result<()> {
        let mut connection = self.pools.maintenance.get().await?;
        connection.begin().await?;
        connection.lock_and_advance_sequence(1).await?;
        let sql = "SELECT tickets FROM assent_installation WHERE EXISTS
                   (SELECT 1 FROM assent_transactions WHERE id = ? AND owner IS NOT NULL)";
        let ticket = connection.query_integer(sql, &[id.into()]).await?;
        let rows = names.iter().flat_map(|name| [Arg::Text(id), name.into(), ticket.into()]);
        connection
            .insert_if_absent("assent_locks", &["id", "name", "ticket"], &Vec::from_iter(rows))
            .await?;
        Ok(connection.commit().await?)
    }

    /// Deletes the locks of the transaction `id` if it is final, and returns whether it is.
    ///
    /// A release without adapter locks leaves them behind when it finishes a transaction. An `id`
    /// that no transaction has is damaged, and is kept because its lock may still be relied on.
    async fn delete_locks_if_final(self, id: &str) -> Result<bool> {
        let sql = "SELECT COUNT(*) FROM assent_transactions WHERE id = ? AND owner IS NULL";
        let is_final = self.pools.readers.get().await?.query_integer(sql, &[id.into()]).await? == 1;
        if is_final {
            self.pools
                .maintenance
                .execute("DELETE FROM assent_locks WHERE id = ?", &[id.into()])
                .await?;
        }
        Ok(is_final)
    }

    /// Whether `holder` waits for `id` through transactions that are all older than `id`.
    async fn is_youngest_in_cycle(self, id: &str, holder: &str) -> Result<bool> {
        let mut is_older = BTreeMap::new();
        let mut pending = vec![holder.to_owned()];
        while let Some(other) = pending.pop().filter(|_| is_older.len() < MAX_SEARCHED_TRANSACTIONS)
        {
            if other == id {
                return Ok(true);
            }
            if let Entry::Vacant(entry) = is_older.entry(other.clone())
                && *entry.insert(self.is_older(&other, id).await?)
            {
                pending.extend(self.list_lock_holders(&other).await?.into_values());
            }
        }
        Ok(false)
    }

    /// Whether the transaction `id` arrived before `other_id`. The ids break a tie.
    async fn is_older(self, id: &str, other_id: &str) -> Result<bool> {
        let (placeholders, ids) = chunk_in_lists([id, other_id]).remove(0);
        let sql =
            format!("SELECT arrival, id FROM assent_transactions WHERE id IN ({placeholders})");
        let rows = self.pools.readers.query_rows::<(i64, String)>(&sql, &ids).await?;
        Ok(rows.iter().min().is_some_and(|oldest| oldest.1 == id))
    }
}
