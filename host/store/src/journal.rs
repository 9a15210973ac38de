//! The stored form of a transaction: its plan and then its entries, as CBOR.
//!
//! The newest bytes, the *tail*, are in the transaction's row. Once they exceed `MAX_TAIL_BYTES`
//! they move to immutable *parts*, so the cost of a write is proportional to what it appends.

use std::{fmt::Write as _, sync::Arc, time::Duration};

use assent_common::{clock::Clock, fair_pool::Holder};
use assent_protocol::{JournalEntry, JournalEvent, Plan, StepEvent, Timestamp, Transaction};
use aws_lc_rs::hmac;

use crate::{
    EventBatch, Keyring, Ownership, Summary, Write, locks::compute_lock_name, write::LockAction,
};

/// Keeps a row within one 4 KiB page.
const MAX_TAIL_BYTES: usize = 3000;
/// The largest part, which is well within any server's limit on a statement.
pub(crate) const MAX_PART_BYTES: usize = 1 << 20;

/// Starts journals and prepares their writes, from [`Store::journals`](crate::Store::journals).
#[derive(Clone, Copy)]
pub struct Journals<'a> {
    pub(crate) clock: &'a Clock,
    pub(crate) keyring: &'a Keyring,
    pub(crate) secret: &'a hmac::Key,
    /// How long the id of an archived transaction stays reserved. `None` means indefinitely.
    pub(crate) tombstone_retention: Option<Duration>,
}

/// The append state of one transaction's journal.
#[derive(Debug)]
pub struct Journal {
    /// The row's version after the latest prepared write, or 0 before the first.
    pub version: i64,
    /// The store's epoch when the transaction was created or read. Writes conflict in any other.
    pub epoch: Option<Timestamp>,
    /// The memory share that the transaction uses: its caller's, subdivided by its versions.
    pub holder: Holder,
    /// The transaction's creation sequence number, from `Clock::next_sequence`.
    pub(crate) arrival: i64,
    pub(crate) part_count: i64,
    pub(crate) tail: Vec<u8>,
    /// The plan's distinct version ids, concatenated. Empty after a load, until the next write.
    pub(crate) version_ids: Vec<u8>,
}

impl Journal {
    /// The [`Journal::holder`] of a new transaction with `plan`.
    pub fn compute_holder(plan: &Plan) -> Holder {
        compute_holder(&plan.caller, &encode_version_ids(plan))
    }

    /// Whether no write has been prepared yet.
    pub fn is_new(&self) -> bool {
        self.version == 0
    }

    /// Appends `item` to the tail, as CBOR.
    fn append_encoded(&mut self, item: &impl minicbor::Encode<()>) {
        minicbor::encode(item, &mut self.tail).expect("writing to memory cannot fail");
    }
}

impl Journals<'_> {
    /// Starts the journal of a new transaction with `plan`. Nothing is stored yet.
    pub fn create(self, plan: &Plan) -> Journal {
        let arrival = self.clock.next_sequence();
        let tail = Vec::with_capacity(1024);
        let version_ids = encode_version_ids(plan);
        let epoch = plan.epoch;
        let holder = compute_holder(&plan.caller, &version_ids);
        let mut journal =
            Journal { version: 0, epoch, holder, arrival, part_count: 0, tail, version_ids };
        journal.append_encoded(plan);
        journal
    }

    /// Appends `entries` to `journal`, and returns the encrypted write that stores them with
    /// `ownership` and `events`. `transaction` is the state after `entries`. Performs no I/O.
    pub fn prepare_write(
        self,
        journal: &mut Journal,
        transaction: &Transaction,
        entries: &[JournalEntry],
        ownership: Ownership,
        events: EventBatch,
    ) -> Arc<Write> {
        let Transaction { id, plan, progress } = transaction;
        let lock_keys = &plan.request.locks;
        let _key_guard = self.keyring.acquire_key_guard();
        let lock_action = if progress.finished {
            (!lock_keys.is_empty() || plan.has_adapter_locks()).then_some(LockAction::Leave)
        } else if lock_keys.is_empty() {
            None
        } else if journal.is_new() {
            Some(LockAction::Join(
                lock_keys.iter().map(|key| compute_lock_name(self.secret, key)).collect(),
            ))
        } else {
            (!progress.locked).then_some(LockAction::Wait)
        };
        let is_repair = |entry: &JournalEntry| {
            matches!(entry.event, JournalEvent::Step(_, StepEvent::Repaired { .. }))
        };
        if journal.version_ids.is_empty() || entries.iter().any(is_repair) {
            journal.version_ids = encode_version_ids(plan);
        }

        entries.iter().for_each(|entry| journal.append_encoded(entry));
        journal.version += 1;
        let mut new_parts = Vec::new();
        if journal.tail.len() > MAX_TAIL_BYTES {
            for part in std::mem::take(&mut journal.tail).chunks(MAX_PART_BYTES) {
                journal.part_count += 1;
                new_parts.push(
                    self.keyring.encrypt(
                        &format_part_associated_data(id.as_str(), journal.part_count),
                        part,
                    ),
                );
            }
        }
        Arc::new(Write {
            summary: Summary::from_transaction(transaction),
            caller: journal.holder.get_group(),
            ownership,
            arrival: journal.arrival,
            version: journal.version,
            write_id: rand::random(),
            epoch: journal.epoch,
            version_ids: if progress.finished { Vec::new() } else { journal.version_ids.clone() },
            part_count: journal.part_count,
            tail: self.keyring.encrypt(
                &format_tail_associated_data(id.as_str(), journal.part_count),
                &journal.tail,
            ),
            new_parts,
            lock_action,
            events,
            deletable_at: self
                .tombstone_retention
                .filter(|_| journal.version > 1)
                .map(|retention| plan.created_at + retention),
            _key_guard,
        })
    }
}

/// The distinct version ids of `plan`, sorted and concatenated, as the `pins` column holds them.
fn encode_version_ids(plan: &Plan) -> Vec<u8> {
    let mut version_ids: Vec<_> =
        plan.participants.iter().map(|participant| participant.version_id.0).collect();
    version_ids.sort_unstable();
    version_ids.dedup();
    version_ids.into_flattened()
}

/// The memory share of `caller`, subdivided by the encoded `version_ids`.
pub(crate) fn compute_holder(caller: &str, version_ids: &[u8]) -> Holder {
    Holder::new(caller).with_member(version_ids)
}

/// The associated data with which part `number` of the transaction `id` is encrypted.
pub(crate) fn format_part_associated_data(id: &str, number: i64) -> String {
    format!("part/{id}/{number}")
}

/// The associated data for the tail of the transaction `id`. It includes `part_count`, so that a
/// lost part fails decryption instead of yielding a shorter history.
pub(crate) fn format_tail_associated_data(id: &str, part_count: i64) -> String {
    // `format!` would reallocate twice, on every write.
    let mut associated_data = String::with_capacity(id.len() + 16);
    let _ = write!(associated_data, "tail/{id}/{part_count}");
    associated_data
}
