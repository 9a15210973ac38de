//! The operator method that reads the audit log.

use std::sync::Arc;

use assent_engine::Caller;
use assent_store::Store;

use crate::{
    error::Result,
    operator::{ListAuditRequest, ListAuditResponse, SignedRecord},
};

/// The methods on the audit log.
pub(crate) struct AuditMethods {
    pub store: Arc<Store>,
}

impl AuditMethods {
    /// Returns a page of audit records after `request.after`, the public key and the last hash.
    pub async fn list_audit(
        &self,
        _: &Caller,
        request: ListAuditRequest,
    ) -> Result<ListAuditResponse> {
        let audit = self.store.audit();
        let last_hash = audit.read_head().await?.unwrap_or_default();
        let records = audit.list_records(request.after).await?;
        let records = records.into_iter().map(|record| SignedRecord {
            number: record.number,
            text: record.text,
            signature: hex::encode(record.signature),
        });
        Ok(ListAuditResponse {
            records: records.collect(),
            public_key: hex::encode(audit.derive_public_key()),
            last_hash,
        })
    }
}
