//! The composition root of the server. [`Server::start`] creates the store, the sandbox, the engine,
//! the relay and the API, in that order, and [`Server::stop`] shuts them down.

mod admin_token;
mod listener;
mod storage;

use std::{fs::File, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use assent_api::{Certificate, Service};
use assent_engine::{Deployer, Engine, Registry, Reloader};
use assent_store::{Address, DataDir, Keyring, Store};
use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;

pub use self::listener::resolve_listen_address;
use self::{
    admin_token::{check_admin_token, load_or_create_token},
    listener::open_listener,
    storage::open_store,
};
use crate::paths::{self, DEFAULT_LISTEN, Installation};

/// How long requests in flight may continue before the engine halts.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for calls in flight. It is within Kubernetes' default grace period of 30 s.
const HALT_TIMEOUT: Duration = Duration::from_secs(20);

/// The settings from flags and the environment. `None` selects the config's value or the default.
pub struct ServerOptions {
    pub installation: Installation,
    /// The address of the API.
    pub listen: Option<String>,
    pub store: Option<Address>,
    /// The data keys.
    pub key: Option<Keyring>,
    /// The admin token.
    pub token: Option<String>,
    /// Serve reads only: call no participant and reject every change.
    pub paused: bool,
    /// Whether a proxy in front terminates TLS, which allows plain text on any address.
    pub proxy_ends_tls: bool,
}

/// A running server.
pub struct Server {
    pub address: SocketAddr,
    /// The admin token.
    pub token: String,
    store: Arc<Store>,
    engine: Arc<Engine>,
    reloader: Arc<Reloader>,
    stop_serving: CancellationToken,
    server_task: JoinHandle<()>,
    /// The lock on the data directory.
    _lock: File,
}

impl Server {
    /// Locks the data directory, opens the store, loads the config and starts serving.
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { installation, listen, store, key, token, paused, proxy_ends_tls } =
            options;
        let config = installation.file.load_or_default()?;
        let certificate = config.server.tls.clone().map(Certificate::new).transpose();
        let certificate =
            certificate.map_err(|error| config.document.create_error(&["server", "tls"], error))?;
        token.iter().try_for_each(|token| check_admin_token(token, "ASSENT_TOKEN"))?;

        let data = installation.resolve_data_dir(&config);
        let lock = data.lock()?;
        let listen = listen.or(config.server.listen.clone()).unwrap_or(DEFAULT_LISTEN.into());
        let listener = open_listener(&listen, &config, proxy_ends_tls).await?;
        let address = listener.local_addr()?;
        let store = Arc::new(open_store(store, key, &data, &config).await?);
        let token = token.map_or_else(|| load_or_create_token(&data), Ok)?;

        let deployer = Deployer {
            sandbox: paths::create_sandbox(Some(data.path("cache")))?,
            http_interceptor: None,
        };
        let registry = Registry::new(deployer, store.clone());
        let file = &installation.file;
        let reloader = Arc::new(Reloader::new(
            file.path().into(),
            file.config.is_none(),
            token.clone(),
            &config,
        ));
        reloader.reload(&registry).await?;
        let name = format!("{}:{}", get_host_name(), address.port());
        let engine = Engine::start(store.clone(), registry, &config, name, paused).await?;
        spawn_background_tasks(&engine, store.clone(), reloader.clone());

        let scheme = if certificate.is_some() { "https://" } else { "" };
        let stop_serving = CancellationToken::new();
        let service = Service::new(
            engine.clone(),
            store.clone(),
            reloader.clone(),
            token.clone(),
            certificate,
        );
        let server_task = tokio::spawn(assent_api::serve(listener, service, stop_serving.clone()));
        data.write_file(DataDir::ADDRESS, &format!("{scheme}{address}"))?;
        Ok(Self { address, token, store, engine, reloader, stop_serving, server_task, _lock: lock })
    }

    /// Reloads the config in a new task, which logs the result.
    pub fn spawn_reload(&self) {
        let reloader = self.reloader.clone();
        let engine = self.engine.clone();
        tokio::spawn(async move { reloader.reload_and_log(engine.registry()).await });
    }

    /// Waits until the API's accept loop has ended by itself, which only a panic causes.
    pub async fn wait_for_failure(&mut self) -> anyhow::Error {
        let _ = (&mut self.server_task).await;
        anyhow::anyhow!("the API's accept loop panicked; start the node again, and report this")
    }

    /// Stops accepting connections, drains requests and calls with timeouts, and closes the store.
    pub async fn stop(mut self) -> Result<()> {
        self.stop_serving.cancel();
        let is_drained = timeout(DRAIN_TIMEOUT, &mut self.server_task).await.is_ok();
        if timeout(HALT_TIMEOUT, self.engine.drain_drivers()).await.is_err() {
            tracing::warn!(
                "some calls are still in flight; another node or the next start will resolve them"
            );
        }
        let _ = timeout(DRAIN_TIMEOUT, self.engine.stop()).await;
        if !is_drained {
            let _ = timeout(DRAIN_TIMEOUT, self.server_task).await;
        }
        self.store.close().await;
        Ok(())
    }
}

/// Starts the supervised tasks that a server runs besides those of `engine` itself.
fn spawn_background_tasks(engine: &Arc<Engine>, store: Arc<Store>, reloader: Arc<Reloader>) {
    engine.spawn_task("relay", move |engine| assent_relay::run_relays(engine, store.clone()));
    engine.spawn_task("config-reload", move |engine| {
        reloader.clone().watch_files(engine.registry().clone(), engine.node().clone())
    });
    engine.spawn_task("database-maintenance", |engine| engine.database_maintenance().clone().run());
}

/// Returns the machine's host name, from `uname`.
pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
