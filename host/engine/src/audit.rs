//! Writes the audit log: operator actions (before they run), config changes and refused requests.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use assent_protocol::{ValidationError, check_size, limits};
use assent_store::{Store, StoreError};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::sleep};

use crate::{Error, access::Caller, cluster::LocalNode, deployment::Registry};

/// Anyone can cause a refusal, so refusals are counted and written at most once per interval.
const REFUSAL_FLUSH_INTERVAL: Duration = Duration::from_secs(5);
/// Refusals of further kinds are counted under the client `others`.
const MAX_REFUSAL_KINDS: usize = 64;
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The error code, client and operation of a refused request.
type RefusalKind = (&'static str, String, &'static str);

/// Fails if `reason`, an operator's justification for the audit log, is blank or too long.
pub fn check_reason(reason: &str) -> Result<(), ValidationError> {
    if reason.trim().is_empty() {
        return Err(ValidationError::new(
            "reason",
            "must not be empty; say why, for the audit log",
        ));
    }
    check_size("reason", Some(reason), limits::MAX_TEXT_BYTES)
}

/// Appends this node's records to the audit log.
pub struct AuditLog {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    /// The refused requests that are not yet in the audit log.
    refusal_counts: Mutex<BTreeMap<RefusalKind, u64>>,
    refusal_recorded: Notify,
}

impl AuditLog {
    pub(crate) fn new(store: &Arc<Store>, node: &Arc<LocalNode>) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            refusal_counts: Mutex::default(),
            refusal_recorded: Notify::new(),
        })
    }

    /// Writes `event` by `caller` to the audit log, with `reason` and `detail`. If this fails, the
    /// action must not run.
    pub async fn audit_operator_action(
        &self,
        caller: &Caller,
        event: &str,
        reason: &str,
        mut detail: Value,
    ) -> Result<(), Error> {
        if self.node.is_paused {
            return Err(Error::Paused);
        }
        check_reason(reason)?;
        detail["reason"] = reason.into();
        Ok(self.store.audit().append_record(&caller.name, event, detail).await?)
    }

    /// Counts a refusal of `operation` with error `code`. `client` is a caller or an address.
    pub fn record_refusal(&self, code: &'static str, client: String, operation: &'static str) {
        let mut counts = self.refusal_counts.lock();
        let kind = (code, client, operation);
        let fits = counts.len() < MAX_REFUSAL_KINDS || counts.contains_key(&kind);
        *counts.entry(if fits { kind } else { (code, "others".into(), "") }).or_default() += 1;
        self.refusal_recorded.notify_one();
    }

    /// Writes the refusal counts to the audit log whenever there are any. Never returns.
    pub(crate) async fn audit_refusals(self: Arc<Self>) {
        loop {
            self.refusal_recorded.notified().await;
            while self.flush_refusals().await.is_err() {
                sleep(RETRY_DELAY).await;
            }
            sleep(REFUSAL_FLUSH_INTERVAL).await;
        }
    }

    /// Writes the pending refusal counts as one audit record.
    pub(crate) async fn flush_refusals(&self) -> Result<(), StoreError> {
        let counts = self.refusal_counts.lock().clone();
        let refusals = counts.iter().map(|((code, client, operation), count)| {
            json!({ "code": code, "who": client, "operation": operation, "count": count })
        });
        let detail = json!({ "node": self.node.name(), "refusals": refusals.collect::<Vec<_>>() });
        if !counts.is_empty() {
            self.store.audit().append_record("assent", "requests_refused", detail).await?;
        }
        self.refusal_counts.lock().retain(|kind, count| {
            *count -= counts.get(kind).copied().unwrap_or(0).min(*count);
            *count > 0
        });
        Ok(())
    }

    /// Audits the node's start and each change of the config digest in `registry`.
    pub(crate) async fn audit_configs(self: Arc<Self>, registry: Arc<Registry>) {
        let mut deployments = registry.subscribe();
        let mut recorded_digest = None;
        loop {
            let config = deployments.borrow_and_update().digest.clone();
            let detail = json!({ "node": self.node.name(), "config": config });
            let event = if recorded_digest.is_none() { "node_started" } else { "config_changed" };
            if recorded_digest.as_ref() != Some(&config)
                && self.store.audit().append_record("assent", event, detail).await.is_err()
            {
                sleep(RETRY_DELAY).await;
                continue;
            }
            recorded_digest = Some(config);
            let _ = deployments.changed().await;
        }
    }
}
