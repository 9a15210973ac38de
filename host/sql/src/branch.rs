//! Names of prepared branches, which identify their installation, transaction and step.
//!
//! XA gives two parts of 64 bytes. The global part is the transaction's id, and the
//! qualifier is `assent.INSTALLATION.DATABASE.STEP.STAMP`. Both go into SQL as
//! literals, so they hold only the characters of a transaction id, and `~`.

use std::fmt;

use assent_protocol::TransactionId;
use aws_lc_rs::digest::{SHA256, digest};

const MAX_XID_PART_BYTES: usize = 64;
/// Leaves room for `~` and a hash.
const LONG_ID_PREFIX_BYTES: usize = 39;

/// The name of one attempt's prepared transaction in a participant's database.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Branch {
    global_id: String,
    owner_prefix: String,
    /// The step's index in its transaction.
    pub step_index: usize,
    /// Increases with each attempt, so that a delayed attempt can recognize a later one's branch.
    pub(crate) stamp: u64,
}

/// Returns the prefix of the qualifiers of `installation` in `database`.
/// MySQL lists the branches of the whole server, so the prefix has to include the database.
pub(crate) fn format_owner_prefix(installation: &str, database: &str) -> String {
    format!("assent.{installation}.{}.", compute_short_hash(database, 6))
}

impl Branch {
    /// Names the branch of the attempt with `stamp` of step `step_index` of transaction `id`.
    pub(crate) fn new(
        owner_prefix: String,
        id: &TransactionId,
        step_index: usize,
        stamp: u64,
    ) -> Self {
        Self { global_id: format_global_id(id), owner_prefix, step_index, stamp }
    }

    /// Parses a name that the server listed. `None` unless it is exactly what [`Self::new`] would
    /// create for `owner_prefix`.
    pub(crate) fn parse(owner_prefix: &str, global_id: &str, qualifier: &str) -> Option<Self> {
        let (step_index, stamp) = qualifier.strip_prefix(owner_prefix)?.split_once('.')?;
        TransactionId::parse(&global_id.replacen('~', "-", 1), "").ok()?;
        let (step_index, stamp) = (step_index.parse().ok()?, stamp.parse().ok()?);
        let branch = Self {
            global_id: global_id.into(),
            owner_prefix: owner_prefix.into(),
            step_index,
            stamp,
        };
        (branch.qualifier() == qualifier).then_some(branch)
    }

    /// Whether the branch is part of the transaction `id`.
    pub fn belongs_to(&self, id: &TransactionId) -> bool {
        self.global_id == format_global_id(id)
    }

    /// Returns the transaction's id. If that was too long for the name, the error is its prefix.
    pub fn get_transaction_id(&self) -> Result<TransactionId, &str> {
        let id_prefix = self.global_id.split('~').next().unwrap_or_default();
        TransactionId::parse(&self.global_id, "").map_err(|_| id_prefix)
    }

    /// The XA branch qualifier: the owner prefix, then `STEP.STAMP`.
    fn qualifier(&self) -> String {
        self.owner_prefix.clone() + &self.format_attempt()
    }

    /// `STEP.STAMP`, which is unique among the branches of one transaction.
    pub(crate) fn format_attempt(&self) -> String {
        format!("{}.{}", self.step_index, self.stamp)
    }

    /// The name as SQL literals for MySQL's `XA` statements. It uses the default `formatID`,
    /// because MySQL's crash recovery loses branches when formats are mixed.
    pub(crate) fn xid(&self) -> String {
        format!("'{}','{}'", self.global_id, self.qualifier())
    }

    /// The name as an SQL literal for PostgreSQL's `PREPARE TRANSACTION`.
    pub(crate) fn gid(&self) -> String {
        format!("'{self}'")
    }

    /// As an SQL literal, the MySQL named lock that the branch's connection holds while it is open.
    pub(crate) fn lock_name(&self) -> String {
        format!("'assent.{}'", compute_short_hash(&self.xid(), 16))
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.qualifier(), self.global_id)
    }
}

/// Returns `id` as an XA global id. An id that is too long becomes a prefix, `~` and a hash.
fn format_global_id(id: &TransactionId) -> String {
    match id.as_str() {
        id if id.len() <= MAX_XID_PART_BYTES => id.into(),
        id => format!("{}~{}", &id[..LONG_ID_PREFIX_BYTES], compute_short_hash(id, 12)),
    }
}

/// Returns the first `byte_count` bytes of the SHA-256 of `text`, in hex.
fn compute_short_hash(text: &str, byte_count: usize) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..byte_count])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longest_name_fits_and_parses_only_with_its_owner_prefix() {
        let id = |last| TransactionId::parse(&format!("{}{last}", "x".repeat(127)), "").unwrap();
        let own_prefix = format_owner_prefix("0123456789abcdef", "shop");
        let branch = Branch::new(own_prefix.clone(), &id('a'), 99_999, 99_999_999_999_999);
        let (global_id, qualifier) = (&branch.global_id, &branch.qualifier());
        assert!(global_id.len() <= MAX_XID_PART_BYTES && qualifier.len() <= MAX_XID_PART_BYTES);
        assert!(branch.belongs_to(&id('a')) && !branch.belongs_to(&id('b')));

        assert_eq!(Branch::parse(&own_prefix, global_id, qualifier).as_ref(), Some(&branch));
        assert_eq!(
            Branch::parse(&format_owner_prefix("0123456789abcdef", "bank"), global_id, qualifier),
            None
        );
        assert_eq!(
            Branch::parse(&format_owner_prefix("fedcba9876543210", "shop"), global_id, qualifier),
            None
        );
        assert_eq!(Branch::parse(&own_prefix, "it's", qualifier), None);
    }
}
