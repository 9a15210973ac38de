//! Derives and parses the transaction ids of job rows: `job-{installation}-{digest}-{row id}`.
//!
//! The digest depends only on the row, so a row that a restore of the application's database
//! has made pending again maps to the transaction that it already started.

use std::sync::Arc;

use assent_protocol::TransactionId;
use assent_store::Store;
use aws_lc_rs::digest::{Context, SHA256};

/// A row id and the value of its `transaction_id` column.
#[derive(Clone)]
pub(crate) struct Claim {
    pub row_id: i64,
    pub transaction_id: TransactionId,
}

/// The columns that the application writes.
pub(crate) struct RowContent {
    pub flow: String,
    pub data: String,
    pub context: Option<String>,
    pub ordering_key: Option<String>,
    /// `None` unless the column holds an integer: the text of a timestamp depends on the session.
    pub create_time: Option<i64>,
}

/// Which installation wrote a row's claim.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClaimOwner {
    ThisInstallation,
    /// Its transaction is in another store.
    OtherInstallation,
    /// No relay wrote this id for this row; for example, it was copied from another row.
    Nobody,
}

/// Derives the claims of one job source, and recognizes this installation's claims.
#[derive(Clone)]
pub(crate) struct ClaimFactory {
    store: Arc<Store>,
    source_name: String,
}

impl ClaimFactory {
    /// Creates the factory for job source `source_name`. `store` supplies the digest's key.
    pub fn new(store: Arc<Store>, source_name: &str) -> Self {
        Self { store, source_name: source_name.into() }
    }

    /// Derives the claim of row `row_id` from its `nonce`. Omits the source name, so that a
    /// renamed source or a copied table yields the same claim.
    pub fn derive_from_nonce(&self, row_id: i64, nonce: &str) -> Claim {
        self.derive_claim(row_id, &["nonce", nonce])
    }

    /// Derives the claim of row `row_id`, which has no nonce, from its `content`. Includes the
    /// source name, because two applications may insert equal rows with equal ids.
    pub fn derive_from_content(&self, row_id: i64, content: &RowContent) -> Claim {
        let create_time = content.create_time.map(|time| time.to_string());
        let [context, ordering_key, create_time] =
            [&content.context, &content.ordering_key, &create_time]
                .map(|field| field.as_deref().unwrap_or_default());
        let source = &self.source_name;
        let RowContent { flow, data, .. } = content;
        self.derive_claim(
            row_id,
            &["content", source, flow, data, context, ordering_key, create_time],
        )
    }

    /// The claim under which the row runs again after the transaction of `failed` was rolled back.
    pub fn derive_retry(&self, failed: &Claim) -> Claim {
        self.derive_claim(failed.row_id, &["retry", failed.transaction_id.as_str()])
    }

    /// The claim of a row that an operator has declared distinct from the job of `earlier`.
    pub fn derive_distinct(&self, earlier: &Claim) -> Claim {
        self.derive_claim(earlier.row_id, &["distinct", earlier.transaction_id.as_str()])
    }

    /// Derives a claim from a keyed digest of `row_id` and `fields`. Changing this function or its
    /// callers' `fields` makes restored rows run twice.
    fn derive_claim(&self, row_id: i64, fields: &[&str]) -> Claim {
        let mut hasher = Context::new(&SHA256);
        for field in fields {
            hasher.update(&(field.len() as u64).to_be_bytes());
            hasher.update(field.as_bytes());
        }
        // Keyed, because transaction ids are logged and `fields` may hold a guessable payload.
        let message = format!("job/{row_id}/{}", hex::encode(hasher.finish()));
        let digest = self.store.compute_keyed_digest(&message);
        let id = format!("job-{}-{digest}-{row_id}", self.store.installation_id());
        Claim { row_id, transaction_id: id.try_into().expect("a derived id is well formed") }
    }

    /// Returns which installation wrote `claim`, judged by the format of its transaction id.
    pub fn get_owner(&self, claim: &Claim) -> ClaimOwner {
        match claim.transaction_id.as_str().splitn(4, '-').collect::<Vec<_>>()[..] {
            ["job", installation, _, row_id] if row_id.parse() == Ok(claim.row_id) => {
                if installation == self.store.installation_id() {
                    ClaimOwner::ThisInstallation
                } else {
                    ClaimOwner::OtherInstallation
                }
            }
            _ => ClaimOwner::Nobody,
        }
    }
}
