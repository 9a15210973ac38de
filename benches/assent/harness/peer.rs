//! Clients of other coordinators, using the fewest requests that each protocol allows.

use std::{net::SocketAddr, str::FromStr};

use anyhow::{Context, Result, bail, ensure};

use super::{
    connection::Connection,
    participant::build_payload,
    workload::{PeerKind, Workload},
};

/// A running coordinator, parsed from `--peer NAME=KIND@ADDR`.
#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub kind: PeerKind,
    pub address: SocketAddr,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    /// Parses `NAME=KIND@ADDR`, where `KIND` is `dtm` or `dtmrs`.
    fn from_str(text: &str) -> Result<Self> {
        let parts =
            text.split_once('=').and_then(|(name, rest)| Some((name, rest.split_once('@')?)));
        let (name, (kind, address)) = parts.context("write NAME=KIND@ADDR")?;
        let kind = match kind {
            "dtm" => PeerKind::Dtm,
            "dtmrs" => PeerKind::Dtmrs,
            _ => bail!("unknown peer kind {kind:?}; use `dtm` or `dtmrs`"),
        };
        Ok(Self { name: name.into(), kind, address: address.parse()? })
    }
}

impl PeerKind {
    /// Returns whether this coordinator can delay its reply until the final state.
    pub fn can_wait(self) -> bool {
        self == Self::Dtm
    }

    /// Submits saga `id` to `peer`, with the steps of `workload` on `participant`.
    pub async fn submit_saga(
        self,
        peer: &mut Connection,
        participant: SocketAddr,
        workload: &Workload,
        id: &str,
    ) -> Result<()> {
        let input = format!("{:?}", build_payload(id, workload.input_bytes));
        let (step_fields, saga_fields) = match self {
            Self::Dtm => {
                let inputs = vec![&*input; workload.step_count].join(",");
                let waits = workload.waits;
                (String::new(), format!(r#","payloads":[{inputs}],"wait_result":{waits}"#))
            }
            Self::Dtmrs => (format!(r#","payload":{input}"#), String::new()),
        };
        let step = |index| {
            format!(
                r#"{{"action":"http://{participant}/s{index}","compensate":"http://{participant}/u{index}"{step_fields}}}"#
            )
        };
        let steps = (0..workload.step_count).map(step).collect::<Vec<_>>().join(",");
        let body =
            format!(r#"{{"gid":"{id}","trans_type":"saga","steps":[{steps}]{saga_fields}}}"#);
        post_to_peer(peer, "/api/dtmsvr/submit", body).await
    }
}

/// Runs TCC transaction `id`. With both kinds of peer, the client registers and tries each branch.
pub async fn run_tcc(
    peer: &mut Connection,
    participant: &mut Connection,
    workload: &Workload,
    id: &str,
) -> Result<()> {
    let global = format!(r#""gid":"{id}","trans_type":"tcc""#);
    let input = build_payload(id, workload.input_bytes);
    post_to_peer(peer, "/api/dtmsvr/prepare", format!("{{{global}}}")).await?;
    for index in 1..=workload.step_count {
        let url = format!("http://{}/s{index}", participant.address);
        let branch = format!(
            r#"{{{global},"branch_id":"{index:02}","confirm":"{url}/confirm","cancel":"{url}/cancel","data":{input:?}}}"#
        );
        post_to_peer(peer, "/api/dtmsvr/registerBranch", branch).await?;
        participant.send("POST", &format!("/s{index}/try"), input.clone().into()).await?;
    }
    post_to_peer(peer, "/api/dtmsvr/submit", format!("{{{global}}}")).await
}

/// Posts `body` to `path`, and requires `SUCCESS` in the reply: dtmrs sends some errors with 200.
async fn post_to_peer(peer: &mut Connection, path: &str, body: String) -> Result<()> {
    let reply = peer.send("POST", path, body.into()).await?;
    let reply = str::from_utf8(&reply)?;
    ensure!(reply.contains(r#""dtm_result":"SUCCESS""#), "{path}: {reply}");
    Ok(())
}
