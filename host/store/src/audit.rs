//! The audit log: each record holds the hash of the previous one, and is signed with Ed25519.
//!
//! The signing key is derived from the installation's secret, so an undetected change requires the
//! data key. The last record's hash, the *head*, is stored outside the log, so that truncation is
//! detected too.

use assent_common::clock::Clock;
use assent_protocol::Timestamp;
use aws_lc_rs::{
    digest::{SHA256, digest},
    hmac,
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Keyring,
    error::Result,
    installation::{self, Installation, format_audit_head},
    pool::{MAX_IN_LIST_LENGTH, Pools},
};

const SIGNATURE_BYTES: usize = 64;
const PRUNED_EVENT: &str = "audit_pruned";

/// The operations on the audit log, from [`Store::audit`](crate::Store::audit).
#[derive(Clone, Copy)]
pub struct Audit<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) clock: &'a Clock,
    pub(crate) keyring: &'a Keyring,
    pub(crate) secret: &'a hmac::Key,
}

/// One entry of the audit log. Its JSON text is what is signed and hashed.
#[derive(Serialize, Deserialize)]
pub struct AuditRecord {
    pub number: i64,
    pub at: Timestamp,
    pub actor: String,
    pub event: String,
    pub detail: Value,
    /// The hash of the text of the record before it.
    pub previous: String,
}

/// The JSON text of an [`AuditRecord`] and its signature. Both are empty if decryption failed.
pub struct SignedRecord {
    pub number: i64,
    pub text: String,
    pub signature: Vec<u8>,
}

/// Verifies the signatures and the hash chain of records, which are given oldest first.
#[derive(Default)]
pub struct AuditVerifier {
    /// The number of the first verified record.
    pub first: Option<i64>,
    /// The number and hash of the last verified record.
    pub last: Option<(i64, String)>,
    /// The `previous` field of the first record.
    hash_before_first: String,
    /// The hash of the last record of each pruning.
    pruned_hashes: Vec<String>,
}

/// The associated data with which the audit record `number` is encrypted.
pub(crate) fn format_associated_data(number: i64) -> String {
    format!("audit/{number}")
}

/// The SHA-256 of `text`, in hex.
fn compute_hash(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

impl Audit<'_> {
    /// Records that `actor` caused `event`, with `detail`. The record is durable when this returns.
    pub async fn append_record(self, actor: &str, event: &str, detail: Value) -> Result<()> {
        let mut connection = self.pools.maintenance.get().await?;
        connection.begin().await?;
        connection.lock_and_advance_sequence(1).await?;
        let stored = connection
            .query_rows::<(String,)>("SELECT audit_head FROM assent_installation", &[])
            .await?;
        let (last, previous) = match stored.first().and_then(|(head,)| self.parse_head(head)) {
            Some(head) => head,
            // Appending continues, but the chain never verifies across this record.
            None => {
                let consequence =
                    "the row's `audit_head` is damaged, so the audit log does not verify";
                self.pools.damage_log.log_row(installation::TABLE, "1", consequence);
                (0, "unknown".into())
            }
        };
        let highest = connection
            .query_integer("SELECT COALESCE(MAX(number), 0) FROM assent_audit", &[])
            .await?;
        // A damaged `number` far ahead of the head must not break the sequence.
        let sql = "SELECT COUNT(*) FROM assent_audit WHERE number = ?";
        let follows_head = last >= highest
            || last > 0 && connection.query_integer(sql, &[(last + 1).into()]).await? == 0;
        let number = if follows_head { last + 1 } else { highest + 1 };
        let at = self.clock.now();
        let actor = actor.into();
        let event = event.into();
        let record = AuditRecord { number, at, actor, event, detail, previous };
        let text = serde_json::to_string(&record).expect("an audit record has only string keys");
        let signed =
            [self.derive_key_pair().sign(text.as_bytes()).as_ref(), text.as_bytes()].concat();
        let _key_guard = self.keyring.acquire_key_guard();
        let body = self.keyring.encrypt(&format_associated_data(number), &signed);
        let hash = compute_hash(&text);
        connection
            .insert_if_absent("assent_audit", &["number", "body"], &[number.into(), (&body).into()])
            .await?;
        let head = format_audit_head(self.secret, number, &hash);
        connection
            .execute("UPDATE assent_installation SET audit_head = ?", &[(&head).into()])
            .await?;
        connection.commit().await?;
        tracing::info!(number, actor = record.actor, event = record.event, hash, "audited");
        Ok(())
    }

    /// The record number and hash in the `audit_head` value `text`. `None` if its HMAC is wrong.
    fn parse_head(self, text: &str) -> Option<(i64, String)> {
        let mut fields = text.split(' ');
        let (number, hash) = (fields.next()?.parse().ok()?, fields.next()?);
        (format_audit_head(self.secret, number, hash) == text).then(|| (number, hash.into()))
    }

    /// The key pair that signs audit records.
    fn derive_key_pair(self) -> Ed25519KeyPair {
        let seed = hmac::sign(self.secret, b"audit/key");
        Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).expect("any 32 bytes are a seed")
    }

    /// The Ed25519 public key that verifies audit records.
    pub fn derive_public_key(self) -> Vec<u8> {
        self.derive_key_pair().public_key().as_ref().into()
    }

    /// The hash of the last record. `None` if the stored head fails its HMAC.
    pub async fn read_head(self) -> Result<Option<String>> {
        Ok(self
            .parse_head(&Installation::read_row(self.pools).await?.audit_head)
            .map(|head| head.1))
    }

    /// One page of the records whose number is greater than `after`, oldest first.
    pub async fn list_records(self, after: i64) -> Result<Vec<SignedRecord>> {
        let sql = format!(
            "SELECT number, body FROM assent_audit WHERE number > ? ORDER BY number LIMIT {MAX_IN_LIST_LENGTH}"
        );
        let decrypt_record = |(number, mut body): (i64, Vec<u8>)| {
            let plaintext = self
                .keyring
                .decrypt(&format_associated_data(number), &mut body)
                .unwrap_or_else(|_| {
                    let consequence =
                        "the record cannot be decrypted, so the audit log does not verify";
                    self.pools.damage_log.log_row("assent_audit", &number.to_string(), consequence);
                    &[]
                });
            let (signature, text) = plaintext.split_at_checked(SIGNATURE_BYTES).unwrap_or_default();
            SignedRecord {
                number,
                text: String::from_utf8_lossy(text).into(),
                signature: signature.into(),
            }
        };
        Ok(self
            .pools
            .readers
            .scan_rows(&sql, &[after.into()])
            .await?
            .into_iter()
            .map(decrypt_record)
            .collect())
    }

    /// Deletes the records that precede the first one from `cutoff` or later, after auditing that.
    pub async fn prune(self, cutoff: Timestamp) -> Result<()> {
        loop {
            let records = self.list_records(0).await?;
            let is_old = |signed: &&SignedRecord| {
                serde_json::from_str::<AuditRecord>(&signed.text)
                    .is_ok_and(|record| record.at < cutoff)
            };
            // A damaged record has no time, and is deleted with the first old one that follows it.
            let readable = records.iter().filter(|record| !record.text.is_empty());
            let Some(last) = readable.take_while(is_old).last() else { return Ok(()) };
            self.append_record(
                "assent",
                PRUNED_EVENT,
                json!({ "through": last.number, "hash": compute_hash(&last.text) }),
            )
            .await?;
            let sql = "DELETE FROM assent_audit WHERE number <= ?";
            if self.pools.maintenance.execute(sql, &[last.number.into()]).await?
                < MAX_IN_LIST_LENGTH as u64
            {
                return Ok(());
            }
        }
    }
}

impl AuditVerifier {
    /// Checks that `signed` verifies under `public_key` and follows the previous record. Returns
    /// its hash, or a description of the violation.
    pub fn verify_record(
        &mut self,
        public_key: &[u8],
        signed: &SignedRecord,
    ) -> Result<String, String> {
        let number = signed.number;
        let record = UnparsedPublicKey::new(&ED25519, public_key)
            .verify(signed.text.as_bytes(), &signed.signature)
            .ok()
            .and_then(|()| serde_json::from_str::<AuditRecord>(&signed.text).ok())
            .filter(|record| record.number == number)
            .ok_or(format!("record {number} was changed, or is signed with another key"))?;
        if let Some((last, last_hash)) = &self.last
            && (last + 1, last_hash) != (number, &record.previous)
        {
            return Err(format!("record {number} does not follow record {last}"));
        }
        if record.event == PRUNED_EVENT {
            self.pruned_hashes.extend(record.detail["hash"].as_str().map(Into::into));
        }
        if self.first.is_none() {
            (self.first, self.hash_before_first) = (Some(number), record.previous);
        }
        Ok(self.last.insert((number, compute_hash(&signed.text))).1.clone())
    }

    /// Checks that no records are missing at either end of the log, apart from pruned ones. `head`
    /// is what [`Audit::read_head`] returned just before no more records were found.
    pub fn verify_complete(&self, head: &str) -> Result<(), String> {
        let (Some(first), Some((last, last_hash))) = (self.first, &self.last) else {
            return Err("the log is empty".into());
        };
        if last_hash != head {
            Err(format!("the records after {last} were removed"))
        } else if !self.hash_before_first.is_empty()
            && !self.pruned_hashes.contains(&self.hash_before_first)
        {
            Err(format!("the records before {first} were removed"))
        } else {
            Ok(())
        }
    }
}
