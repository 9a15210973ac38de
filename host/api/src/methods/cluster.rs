//! The operator methods for nodes, adapter versions, config reloads and paused participants.

use std::sync::Arc;

use assent_engine::{Caller, Engine, Error, Reloader};
use assent_store::Store;
use serde_json::json;

use crate::{
    error::Result,
    operator::{
        Change, ListAdaptersRequest, ListAdaptersResponse, ListNodesRequest, ListNodesResponse,
        Node, PauseRequest, PauseResponse, ReloadRequest, ReloadResponse, Version,
    },
};

/// The methods that show and change what the cluster runs.
pub(crate) struct ClusterMethods {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
    pub reloader: Arc<Reloader>,
}

impl ClusterMethods {
    /// Lists the cluster's nodes, and how many transactions each owns.
    pub async fn list_nodes(&self, _: &Caller, _: ListNodesRequest) -> Result<ListNodesResponse> {
        let nodes = self.engine.membership().list_nodes().await?.into_iter().map(|node| Node {
            id: node.id,
            name: node.info.name,
            status: node.info.status.to_string(),
            release: node.info.release,
            config: node.info.config_digest,
            started_at: node.info.started_at.map(|time| time.to_string()).unwrap_or_default(),
            owns: node.owned_count,
        });
        Ok(ListNodesResponse { nodes: nodes.collect() })
    }

    /// Lists each participant's adapter versions, and how many transactions each has pinned.
    pub async fn list_adapters(
        &self,
        _: &Caller,
        _: ListAdaptersRequest,
    ) -> Result<ListAdaptersResponse> {
        let versions =
            self.engine.registry().list_versions().await?.into_iter().map(|version| Version {
                participant: version.participant,
                version: version.version,
                digest: version.digest,
                current: version.current,
                transactions: version.transactions,
            });
        Ok(ListAdaptersResponse { versions: versions.collect() })
    }

    /// Audits the request, reloads this node's config, and returns the changes to participants.
    pub async fn reload(&self, caller: &Caller, _: ReloadRequest) -> Result<ReloadResponse> {
        let node = json!({ "node": self.engine.node().name() });
        self.store.audit().append_record(&caller.name, "reload_asked", node).await?;
        // A separate task, so that a caller that disconnects does not cancel the reload midway.
        let reloader = self.reloader.clone();
        let engine = self.engine.clone();
        let reload = tokio::spawn(async move { reloader.reload(engine.registry()).await });
        let changes = reload.await.map_err(|_| Error::Stopping)??.into_iter();
        let changes =
            changes.map(|entry| Change { participant: entry.participant, change: entry.change });
        Ok(ReloadResponse { changes: changes.collect() })
    }

    /// Pauses calls to `request.participant` on every node. Returns all paused participants.
    pub async fn pause_participant(
        &self,
        caller: &Caller,
        request: PauseRequest,
    ) -> Result<PauseResponse> {
        self.engine
            .pauses()
            .set_participant_paused(caller, &request.participant, true, &request.reason)
            .await?;
        Ok(PauseResponse {
            paused: self.engine.cluster_settings().current().paused_participants.clone(),
        })
    }

    /// Resumes calls to `request.participant` on every node. Returns those that are still paused.
    pub async fn resume_participant(
        &self,
        caller: &Caller,
        request: PauseRequest,
    ) -> Result<PauseResponse> {
        self.engine
            .pauses()
            .set_participant_paused(caller, &request.participant, false, &request.reason)
            .await?;
        Ok(PauseResponse {
            paused: self.engine.cluster_settings().current().paused_participants.clone(),
        })
    }
}
