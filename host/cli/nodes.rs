//! `assent nodes`: lists the nodes of the cluster.

use anyhow::Result;
use assent_api::operator::ListNodesResponse;

use super::{
    client::{self, Client},
    terminal,
};

/// Prints a table of the live nodes, and a warning if their configs differ.
pub async fn run(options: &client::Options) -> Result<()> {
    let client = Client::new(options)?;
    let ListNodesResponse { nodes } = client.fetch_json(client.get("nodes")).await?;
    if options.json {
        return Ok(());
    }
    let configs_differ = nodes.iter().any(|node| node.config != nodes[0].config);
    let header =
        ["NODE", "NAME", "STATUS", "OWNS", "CONFIG", "RELEASE", "STARTED"].map(String::from);
    let rows = nodes.into_iter().map(|node| {
        [
            node.id,
            node.name,
            node.status,
            node.owns.to_string(),
            node.config,
            node.release,
            node.started_at,
        ]
    });
    terminal::print_table([header].into_iter().chain(rows));
    if configs_differ {
        print_line!("The nodes do not all run the same config and components.");
    }
    Ok(())
}
