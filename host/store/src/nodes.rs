//! The nodes and their leases.

use std::time::Duration;

use assent_common::{clock::Clock, lease::NodeId};
use assent_protocol::Timestamp;
use assent_sql::raw::unescape_text;
use serde::de::IgnoredAny;
use tokio::time::Instant;

use crate::{
    error::Result,
    pool::{Pool, Pools},
};

const TABLE: &str = "assent_nodes";

/// The operations on `assent_nodes`, from [`Store::nodes`](crate::Store::nodes).
#[derive(Clone, Copy)]
pub struct Nodes<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) clock: &'a Clock,
}

/// A row of `assent_nodes`.
pub struct NodeRow {
    pub id: NodeId,
    /// Whether its lease is unexpired, by the database's clock.
    pub is_alive: bool,
    pub remaining_lease: Duration,
    /// The `profile` column: the node's `NodeInfo`, as JSON.
    pub node_info: String,
}

/// The result of [`Nodes::renew_lease`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseRenewal {
    Renewed,
    /// Another node has deleted the row, so the node must register under a new id.
    Evicted,
}

impl Nodes<'_> {
    /// Inserts the row of `node`, with `node_info` and a lease that lasts for `lease`.
    pub async fn register(self, node: NodeId, node_info: &str, lease: Duration) -> Result<()> {
        let sql = format!(
            "INSERT INTO assent_nodes (id, profile, lease_until) VALUES (?, ?, {} + ?)",
            self.pools.time_expression()
        );
        let args = [node.0.into(), node_info.into(), (lease.as_millis() as i64).into()];
        Ok(self.pools.lease.execute(&sql, &args).await.map(drop)?)
    }

    /// Extends the lease of `node` to `lease` from now, even if it has expired, and stores
    /// `node_info`.
    pub async fn renew_lease(
        self,
        node: NodeId,
        node_info: &str,
        lease: Duration,
    ) -> Result<LeaseRenewal> {
        let sql = format!(
            "UPDATE assent_nodes SET profile = ?, lease_until = {} + ? WHERE id = ?",
            self.pools.time_expression()
        );
        let args = [node_info.into(), (lease.as_millis() as i64).into(), node.0.into()];
        let row_count = self.pools.lease.execute(&sql, &args).await?;
        Ok(if row_count == 1 { LeaseRenewal::Renewed } else { LeaseRenewal::Evicted })
    }

    /// Deletes the row of `node`, regardless of its lease.
    pub async fn deregister(self, node: NodeId) -> Result<()> {
        self.pools.lease.execute("DELETE FROM assent_nodes WHERE id = ?", &[node.0.into()]).await?;
        Ok(())
    }

    /// Lists all nodes by id. On a shared store this also synchronizes the clock.
    pub async fn list(self) -> Result<Vec<NodeRow>> {
        self.query_nodes(&self.pools.readers).await
    }

    /// Like [`Self::list`], but on the lease connection, which requests cannot occupy.
    pub async fn list_for_heartbeat(self) -> Result<Vec<NodeRow>> {
        self.query_nodes(&self.pools.lease).await
    }

    /// Reads `assent_nodes` through `pool`, synchronizes the clock and logs damaged rows.
    async fn query_nodes(self, pool: &Pool) -> Result<Vec<NodeRow>> {
        let sql = format!(
            "SELECT id, profile, lease_until, {} FROM assent_nodes ORDER BY id",
            self.pools.time_expression()
        );
        let mut connection = pool.get().await?;
        let queried_at = Instant::now();
        let rows: Vec<(i64, String, i64, i64)> = connection.query_rows(&sql, &[]).await?;
        self.pools.synchronize_clock(self.clock, rows.first().map(|row| row.3), queried_at);
        for (id, node_info, ..) in &rows {
            if serde_json::from_str::<IgnoredAny>(node_info).is_err()
                || unescape_text(node_info).is_some()
            {
                self.pools.damage_log.log_row(
                    TABLE,
                    &id.to_string(),
                    "the row's `profile` is damaged, until the node rewrites it",
                );
            }
        }
        let to_node_row = |(id, node_info, lease_until, now)| NodeRow {
            id: NodeId(id),
            node_info,
            is_alive: lease_until >= now,
            remaining_lease: Timestamp(lease_until).duration_since(Timestamp(now)),
        };
        Ok(rows.into_iter().map(to_node_row).collect())
    }

    /// Caps the stored lease of `node` at `lease` from now. No valid lease of that node is longer.
    pub async fn shorten_lease(self, node: NodeId, lease: Duration) -> Result<()> {
        let sql = format!(
            "UPDATE assent_nodes SET lease_until = {0} + ? WHERE id = ? AND lease_until > {0} + ?",
            self.pools.time_expression()
        );
        let millis = lease.as_millis() as i64;
        let args = [millis.into(), node.0.into(), millis.into()];
        if self.pools.lease.execute(&sql, &args).await? == 1 {
            let consequence =
                "the row's `lease_until` was damaged or the clock stepped back; it is reset";
            self.pools.damage_log.log_row(TABLE, &node.0.to_string(), consequence);
        }
        Ok(())
    }

    /// Deletes the row of `node` if its `lease_until` has passed. Returns `true` if it did.
    pub async fn try_evict(self, node: NodeId) -> Result<bool> {
        let sql = format!(
            "DELETE FROM assent_nodes WHERE id = ? AND lease_until < {}",
            self.pools.time_expression()
        );
        Ok(self.pools.lease.execute(&sql, &[node.0.into()]).await? == 1)
    }
}
