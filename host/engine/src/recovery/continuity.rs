//! A node's response to possible write loss. It stops while the store is held, confirms with the
//! other nodes that a change of server lost nothing, and executes operators' commands on both.

use std::{sync::Arc, time::Duration};

use assent_common::health_indicator::{HealthIndicator, Problem};
use assent_store::{Continuity, ContinuityStatus, NodeRow, ServerChange, Store, StoreError};
use futures_util::future::BoxFuture;
use serde_json::json;

use crate::{
    Error,
    access::Caller,
    audit::{AuditLog, check_reason},
    cluster::{LocalNode, Membership, NodeInfo},
};

/// How long a command waits for the writer to detect that the store accepts writes again.
const WRITER_RESTART_TIMEOUT: Duration = Duration::from_secs(2);

/// The state of the confirmation of the store's server.
#[derive(PartialEq)]
pub(crate) enum Confirmation {
    /// The server has changed, and some node has yet to find its writes there.
    Pending,
    /// No change of server awaits confirmation.
    NotPending,
}

/// Changes the continuity status of the store, for heartbeats and for operators.
pub struct StoreRecovery {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    membership: Arc<Membership>,
    audit_log: Arc<AuditLog>,
    /// Set while the store is held or its server is unconfirmed.
    hold_health: HealthIndicator,
}

impl StoreRecovery {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        membership: &Arc<Membership>,
        audit_log: &Arc<AuditLog>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            membership: membership.clone(),
            audit_log: audit_log.clone(),
            hold_health: HealthIndicator::new("STORE_HELD", ""),
        })
    }

    /// Confirms the store's new server once each of `nodes` has found its own writes there, and
    /// logs any hold.
    pub(crate) async fn collect_confirmations(
        &self,
        nodes: &[NodeRow],
    ) -> Result<Confirmation, StoreError> {
        let mut cause = None;
        if let Some(change) = self.node.get_server_change() {
            cause = explain_missing_confirmation(&change, nodes);
            if cause.is_none() {
                self.store.continuity().confirm_server(&change).await?;
                self.node.request_heartbeat();
                tracing::info!("the store is on another server, and has every node's writes");
            }
        }
        let status = self.store.continuity().get().status;
        let is_unconfirmed = matches!(status, ContinuityStatus::Unconfirmed(_));
        self.hold_health.set_error(if let ContinuityStatus::Held { cause } = status {
            Some(cause)
        } else {
            cause
        });
        Ok(if is_unconfirmed { Confirmation::Pending } else { Confirmation::NotPending })
    }

    /// `STORE_HELD` or `STORE_RECOVERING`, if either applies.
    pub(crate) fn get_continuity_problem(&self) -> Option<Problem> {
        let Continuity { epoch, status } = self.store.continuity().get();
        match status {
            ContinuityStatus::Serving => None,
            ContinuityStatus::Held { cause } => Some(Problem::new("STORE_HELD", "", cause)),
            ContinuityStatus::Unconfirmed(_) => (self.hold_health.get_problem())
                .or_else(|| Some(Problem::new("STORE_HELD", "", "the store is on another server"))),
            ContinuityStatus::Recovering { .. } => {
                let detail =
                    format!("new transactions are looked up first, since the hold of {}", epoch?);
                Some(Problem::new("STORE_RECOVERING", "", detail))
            }
        }
    }

    /// Holds the store because `caller` reports lost writes. A paused node accepts this too.
    pub fn hold_store<'a>(
        &'a self,
        caller: &'a Caller,
        reason: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            check_reason(reason)?;
            self.store
                .audit()
                .append_record(&caller.name, "store_held", json!({ "reason": reason }))
                .await?;
            self.store
                .continuity()
                .begin_hold(&format!("{} reported that it has lost writes", caller.name))
                .await?;
            self.announce_continuity().await;
            Ok(())
        })
    }

    /// Accepts the store's new server because `caller` asserts that the move lost no writes.
    pub fn confirm_move<'a>(
        &'a self,
        caller: &'a Caller,
        reason: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            check_reason(reason)?;
            let change = match self.store.continuity().verify().await?.status {
                ContinuityStatus::Unconfirmed(change) => change,
                ContinuityStatus::Held { .. } => {
                    return Err(Error::RecoveryRefused(
                        "the store is known to have lost writes; run `assent store reconcile`",
                    ));
                }
                _ => return Ok(()),
            };
            self.audit_log
                .audit_operator_action(caller, "store_move_confirmed", reason, json!({}))
                .await?;
            self.store.continuity().confirm_server(&change).await?;
            self.announce_continuity().await;
            Ok(())
        })
    }

    /// Prepares for `mark-applied` and `mark-not-applied` repairs. An unconfirmed store is
    /// held, which makes it writable, if no running node could confirm it. Otherwise this fails
    /// with `StoreHeld`, since the store may be in a failover that ends by itself.
    pub(crate) async fn prepare_for_marks(&self) -> Result<(), Error> {
        if self.node.get_server_change().is_some() {
            let can_be_witness =
                |node: &NodeInfo| node.is_witness || node.confirmed_server.is_none();
            if self.membership.list_live_nodes().await?.iter().any(can_be_witness) {
                return Err(Error::StoreHeld);
            }
        }
        if self.node.is_held() { self.prepare_for_recovery_records().await } else { Ok(()) }
    }

    /// Must precede each write of recovery records. Fails while a node of an earlier release runs.
    /// Holds an unconfirmed store, since the operator has stopped waiting for confirmations.
    pub(crate) async fn prepare_for_recovery_records(&self) -> Result<(), Error> {
        if self.membership.list_live_nodes().await?.iter().any(|node| node.witness_id.is_empty()) {
            return Err(Error::RecoveryRefused(
                "a node of an earlier release is running, which neither obeys a hold nor reads a \
                 reconciled transaction; stop or upgrade it",
            ));
        }
        if self.node.get_server_change().is_some() {
            self.store
                .continuity()
                .begin_hold("the store was copied, restored or moved, and may have lost writes")
                .await?;
            self.announce_continuity().await;
        }
        Ok(())
    }

    /// Ends the recovery, so that new transactions are no longer looked up before their first call.
    pub fn end_recovery<'a>(
        &'a self,
        caller: &'a Caller,
        reason: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            check_reason(reason)?;
            let Continuity { epoch, status } = self.store.continuity().verify().await?;
            match (epoch, status) {
                (Some(epoch), ContinuityStatus::Recovering { .. }) => {
                    self.audit_log
                        .audit_operator_action(caller, "recovery_ended", reason, json!({}))
                        .await?;
                    self.store.continuity().end_recovery(epoch).await?;
                    self.announce_continuity().await;
                    Ok(())
                }
                (_, ContinuityStatus::Serving) => Ok(()),
                _ => Err(Error::RecoveryRefused(
                    "the store is held; run `assent store reconcile` first",
                )),
            }
        })
    }

    /// Triggers a heartbeat after this node changed the continuity status, and awaits the writer.
    pub(crate) async fn announce_continuity(&self) {
        self.node.request_heartbeat();
        if self.node.get_server_change().is_none() && self.node.lease().is_valid() {
            // The writer stopped while the server was unconfirmed, and probes at intervals.
            let _ =
                tokio::time::timeout(WRITER_RESTART_TIMEOUT, self.store.wait_for_writability(true))
                    .await;
        }
    }
}

/// Explains why `nodes` do not yet confirm `change`. Returns `None` if they do.
fn explain_missing_confirmation(change: &ServerChange, nodes: &[NodeRow]) -> Option<String> {
    let node_infos = Vec::from_iter(nodes.iter().map(NodeInfo::from_row));
    let has_confirmed = |info: &&NodeInfo| info.confirmed_server.as_ref() == Some(&change.server);
    let confirmed = Vec::from_iter(node_infos.iter().filter(has_confirmed));
    // A restarted node confirms for its earlier row. A node without a witness id keeps no record.
    let unconfirmed = node_infos.iter().find(|info| {
        !info.witness_id.is_empty()
            && confirmed.iter().all(|other| other.witness_id != info.witness_id)
    });
    let cause = match unconfirmed {
        Some(info) => format!("node {} has not confirmed its writes there", info.name),
        None if confirmed.iter().any(|info| info.is_witness) => return None,
        None => "no node has a record of its latest writes".into(),
    };
    Some(format!("the store was copied, restored or moved, and {cause}"))
}
