//! Simulated nodes: each is a real store, registry and engine in a simulated process.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use assent_engine::{Deployer, Engine, Registry};
use assent_store::{HighWaterMark, MarkStorage, Store};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    adapter::ScriptedLoader,
    database::Network,
    environment::Environment,
    participants,
    process::Process,
    rng::{choose_random, random_millis},
};

/// The simulated nodes.
pub struct Cluster {
    environment: Arc<Environment>,
    /// `None` where a node is down.
    nodes: Mutex<Vec<Option<Node>>>,
    /// One for each node. A mark outlives the node's processes, as its data directory would.
    pub marks: Vec<InMemoryMark>,
    /// The generation of the participants' settings, which each redeployment increments.
    pub generation: AtomicU32,
}

/// A node's high-water mark, kept in memory instead of in a file.
#[derive(Clone, Default)]
pub struct InMemoryMark(pub Arc<Mutex<HighWaterMark>>);

/// One process's access to its node's mark.
struct ProcessMark {
    mark: InMemoryMark,
    process: Arc<Process>,
}

impl MarkStorage for ProcessMark {
    /// Returns the latest saved mark, which is held in memory.
    fn load(&self) -> HighWaterMark {
        self.mark.0.lock().clone()
    }

    /// Stores `mark` in memory, unless the simulated process is dead.
    fn save(&self, mark: &HighWaterMark) {
        if !self.process.is_dead.load(Relaxed) {
            *self.mark.0.lock() = mark.clone();
        }
    }
}

/// A running node.
#[derive(Clone)]
pub struct Node {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
    pub process: Arc<Process>,
}

impl Cluster {
    /// Creates a cluster of `size` nodes in `environment`, all of them down.
    pub fn new(environment: Arc<Environment>, size: usize) -> Arc<Self> {
        let marks = (0..size).map(|_| InMemoryMark::default()).collect();
        Arc::new(Self { environment, nodes: vec![None; size].into(), marks, generation: 0.into() })
    }

    /// The number of nodes, running or not.
    pub fn size(&self) -> usize {
        self.nodes.lock().len()
    }

    /// The nodes that are up, including frozen and partitioned ones.
    pub fn list_running_nodes(&self) -> Vec<Node> {
        self.nodes.lock().iter().flatten().cloned().collect()
    }

    /// Removes the node at `index`, without stopping it. `None` if it is down.
    pub fn take_node(&self, index: usize) -> Option<Node> {
        self.nodes.lock()[index].take()
    }

    /// Whether no running node has a transaction in memory.
    pub fn is_idle(&self) -> bool {
        self.list_running_nodes().iter().all(|node| node.engine.driver_count() == 0)
    }

    /// Drops all nodes, at the end of a run.
    pub fn clear_nodes(&self) {
        self.nodes.lock().clear();
    }

    /// Runs `request` on a random node. `None` if no node is up, or after `request_timeout`.
    pub async fn send_request<T, F: Future<Output = T>>(
        &self,
        request_timeout: Duration,
        request: impl FnOnce(Arc<Engine>) -> F,
    ) -> Option<T> {
        self.send_node_request(request_timeout, |node| request(node.engine)).await
    }

    /// Like [`Self::send_request`], for a `request` that also needs the node's store.
    pub async fn send_node_request<T, F: Future<Output = T>>(
        &self,
        request_timeout: Duration,
        request: impl FnOnce(Node) -> F,
    ) -> Option<T> {
        let node =
            choose_random(&Some(self.list_running_nodes()).filter(|nodes| !nodes.is_empty())?);
        let process = node.process.clone();
        let exchange = async {
            process.wait_until_running().await;
            let response = request(node).await;
            process.wait_until_running().await;
            response
        };
        timeout(request_timeout, exchange).await.ok()
    }

    /// Starts the node at `index`, retrying until it is up.
    pub async fn start_node(self: Arc<Self>, index: usize) {
        loop {
            let process = Process::new(&self.environment);
            let start = async {
                let config = participants::create_config(self.generation.load(Relaxed));
                let mark =
                    ProcessMark { mark: self.marks[index].clone(), process: process.clone() };
                let store = Arc::new(process.open_store(2).await?.with_mark_storage(mark));
                let deployer = Deployer {
                    sandbox: Arc::new(ScriptedLoader(process.clone())),
                    http_interceptor: None,
                };
                let registry = Registry::new(deployer, store.clone());
                registry.deploy(&config).await?;
                let name = format!("node-{index}");
                let engine = Engine::start(store.clone(), registry, &config, name, false).await?;
                anyhow::Ok(Node { engine, store, process: process.clone() })
            };
            match timeout(Duration::from_secs(2), start).await {
                Ok(Ok(node)) => {
                    self.environment.log.append(format_args!(
                        "node {index} is up as {}",
                        node.engine.node().lease().node
                    ));
                    self.nodes.lock()[index] = Some(node);
                    return;
                }
                Ok(Err(error)) => {
                    _ = self
                        .environment
                        .log
                        .append(format_args!("node {index} did not start: {error:#}"))
                }
                Err(_) => {}
            }
            process.is_dead.store(true, Relaxed);
            sleep(random_millis(10..100)).await;
        }
    }
}

impl Node {
    /// Simulates a crash of the node's process.
    pub fn kill(self) {
        self.process.is_dead.store(true, Relaxed);
        // A dead process has no visible effects. Stopping the engine only ends its timers.
        tokio::spawn(async move { self.engine.stop().await });
    }
}
