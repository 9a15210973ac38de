//! A client of a coordinator, on a persistent connection.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use assent_api::proto::transaction_service_client::TransactionServiceClient;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::sync::oneshot;

use super::{
    connection::Connection,
    participant::Participant,
    peer,
    workload::{CREATES_PER_READ, Transport, Workload},
};

/// The server evicts unauthenticated connections once it has slightly more than this many.
const MAX_UNAUTHENTICATED_CONNECTIONS: usize = 1000;

/// Sends the transactions of one workload, one at a time.
pub struct Client {
    workload: Workload,
    participant: Arc<Participant>,
    coordinator: Connection,
    grpc: TransactionServiceClient<legacy::Client<HttpConnector, tonic::body::Body>>,
    /// For the try calls of a peer's TCC, which the client makes itself.
    participant_connection: Option<Connection>,
    /// The last `CREATES_PER_READ` ids created, oldest first.
    recent_ids: VecDeque<String>,
}

#[derive(serde::Deserialize)]
struct Reply<'a> {
    id: &'a str,
    state: &'a str,
}

impl Client {
    /// Connects `count` clients across `nodes`. For gRPC they share one connection, as is usual.
    pub async fn connect_all(
        count: usize,
        workload: Workload,
        nodes: &[SocketAddr],
        participant: &Arc<Participant>,
    ) -> Result<Vec<Self>> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let http2 = legacy::Client::builder(TokioExecutor::new()).http2_only(true).build(tcp);
        let grpc =
            TransactionServiceClient::with_origin(http2, format!("http://{}", nodes[0]).parse()?);
        let mut clients = Vec::new();
        for node in nodes.iter().cycle().take(count) {
            let sends_try_calls =
                matches!(workload.transport, Transport::Peer(_)) && workload.is_two_phase();
            let participant_connection = if sends_try_calls {
                Some(Connection::connect(participant.address).await?)
            } else {
                None
            };
            let mut coordinator = Connection::connect_with_bearer(*node, workload.bearer).await?;
            if count > MAX_UNAUTHENTICATED_CONNECTIONS && workload.transport == Transport::Json {
                coordinator.get("/v1/transactions?limit=1").await?;
            }
            clients.push(Self {
                workload,
                participant: participant.clone(),
                coordinator,
                grpc: grpc.clone(),
                participant_connection,
                recent_ids: VecDeque::new(),
            });
        }
        Ok(clients)
    }

    /// Creates a transaction. The result resolves once the participant has received every call.
    pub async fn create_transaction(&mut self) -> Result<oneshot::Receiver<()>> {
        let Self { workload, participant, coordinator, .. } = self;
        let id = workload.generate_id();
        let completion =
            participant.expect_calls(&id, if workload.in_sql { 0 } else { workload.call_count() });
        match (workload.transport, &mut self.participant_connection) {
            (Transport::Json, _) => {
                let request = workload.build_json_request(&id).into();
                let reply = coordinator.send("POST", "/v1/transactions", request).await?;
                if workload.waits {
                    let Reply { state, .. } = serde_json::from_slice(&reply)?;
                    ensure!(state == "committed", "a wait ended with the state {state}");
                }
            }
            (Transport::Grpc, _) => {
                let mut request = tonic::Request::new(workload.build_grpc_request(&id));
                request.metadata_mut().insert("authorization", workload.bearer.parse()?);
                self.grpc.create_transaction(request).await?;
            }
            (Transport::Peer(_), Some(try_connection)) => {
                peer::run_tcc(coordinator, try_connection, workload, &id).await?
            }
            (Transport::Peer(kind), None) => {
                kind.submit_saga(coordinator, participant.address, workload, &id).await?;
            }
        }
        if self.recent_ids.len() == CREATES_PER_READ {
            self.recent_ids.pop_front();
        }
        self.recent_ids.push_back(id);
        Ok(completion)
    }

    /// Reads the oldest recent transaction, which has probably finished and left memory.
    pub async fn read_status(&mut self) -> Result<()> {
        let id =
            self.recent_ids.front().context("the client has created no transaction to read")?;
        let path = format!("/v1/transactions/{id}");
        let reply = self.coordinator.get(&path).await?;
        ensure!(
            serde_json::from_slice::<Reply>(&reply)?.id == id,
            "{path} returned a different transaction"
        );
        Ok(())
    }
}
