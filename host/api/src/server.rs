//! Accepts HTTP/1.1 and HTTP/2 connections, with TLS if a certificate is configured.

use std::{sync::Arc, time::Duration};

use assent_common::budgets::BUDGETS;
use axum::Router;
use futures_util::{FutureExt, future::BoxFuture};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{
        conn::auto,
        graceful::{GracefulShutdown, Watcher},
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tower::Service as _;

use crate::{
    Service,
    json::{self, routes::Routes},
    operator_routes,
    pipeline::Peer,
};

/// Minimum age at which an unauthenticated connection may be evicted, once no permit is free.
const EVICTION_AGE: Duration = Duration::from_secs(1);
/// `TCP_USER_TIMEOUT`, for a client that has disconnected silently or stopped reading a reply.
#[cfg(target_os = "linux")]
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than the idle timeouts of common load balancers, so that they close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The state that the tasks of all connections share.
struct Server {
    api: Arc<Service>,
    router: Router,
    http: auto::Builder<TokioExecutor>,
    unauthenticated_permits: Arc<Semaphore>,
    /// Notified to close one unauthenticated connection.
    eviction_request: Notify,
    stop: CancellationToken,
}

/// Serves `service` on `listener`. Once `stop` is cancelled, accepts no more connections and
/// returns when the requests in flight are answered.
pub fn serve(
    listener: TcpListener,
    service: Service,
    stop: CancellationToken,
) -> BoxFuture<'static, ()> {
    // Boxed, so that the future's code is generated in this crate and not in each caller's.
    Box::pin(run_accept_loop(listener, service, stop))
}

/// Builds the router of `service`, and spawns a task for each connection that `listener` accepts
/// until `stop` is cancelled.
async fn run_accept_loop(listener: TcpListener, service: Service, stop: CancellationToken) {
    let api = Arc::new(service);
    let mut routes = Routes::default();
    json::monitoring::add_routes(&mut routes);
    json::transactions::add_routes(&mut routes);
    operator_routes::add_routes(&mut routes);
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(128 << 10);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_TIMEOUT)
        .max_concurrent_streams(1024);
    let server = Arc::new(Server {
        router: routes.into_router(&api),
        api: api.clone(),
        http,
        unauthenticated_permits: Semaphore::new(BUDGETS.unauthenticated_connections).into(),
        eviction_request: Notify::new(),
        stop: stop.clone(),
    });
    server.api.engine.spawn_task("certificate", move |engine| {
        let api = api.clone();
        async move {
            if let Some(certificate) = &api.certificate {
                certificate.watch_files(&engine.health().certificate_health).await;
            }
        }
    });

    // A connection holds a permit until the request pipeline has counted it against its caller.
    let graceful = GracefulShutdown::new();
    let accept = async || (listener.accept().await, server.acquire_unauthenticated_permit().await);
    while let Some((accepted, permit)) = stop.run_until_cancelled(accept()).await {
        match accepted {
            Ok((stream, peer_address)) => {
                let peer = Peer::new(peer_address.ip());
                let server = server.clone();
                let watcher = graceful.watcher();
                tokio::spawn(async move {
                    let authenticated = peer.authenticated.clone();
                    let close_signal = peer.close_signal.clone();
                    tokio::select! {
                        biased;
                        _ = server.accept_tls(stream, peer, watcher) => {}
                        () = server.wait_for_eviction(&authenticated, permit) => {}
                        () = close_signal.cancelled() => {}
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    graceful.shutdown().await;
}

impl Server {
    /// Waits for a permit for a new connection, and requests an eviction if none is free.
    async fn acquire_unauthenticated_permit(&self) -> OwnedSemaphorePermit {
        if self.unauthenticated_permits.available_permits() == 0 {
            self.eviction_request.notify_one();
        }
        let permit = self
            .unauthenticated_permits
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        // Withdraw the eviction request, in case a permit was released without one.
        self.eviction_request.notified().now_or_never();
        permit
    }

    /// Returns when this connection is to be evicted. If `authenticated` is cancelled first,
    /// releases `permit` and never returns.
    async fn wait_for_eviction(
        &self,
        authenticated: &CancellationToken,
        permit: OwnedSemaphorePermit,
    ) {
        let eviction = async {
            sleep(EVICTION_AGE).await;
            self.eviction_request.notified().await;
        };
        if authenticated.run_until_cancelled(eviction).await.is_none() {
            drop(permit);
            std::future::pending().await
        }
    }

    /// Performs the TLS handshake on `stream` if there is a certificate, and then serves it.
    /// Returns `None` if the connection failed or timed out.
    async fn accept_tls(&self, stream: TcpStream, mut peer: Peer, watcher: Watcher) -> Option<()> {
        let _ = stream.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(DELIVERY_TIMEOUT));
        let Some(certificate) = &self.api.certificate else {
            return self.serve_connection(stream, peer, watcher).await;
        };
        let handshake = timeout(HANDSHAKE_TIMEOUT, Box::pin(certificate.acceptor().accept(stream)));
        let stream = self.stop.run_until_cancelled(handshake).await?.ok()?.ok()?;
        peer.lacks_certificate = certificate.requires_client_certificate()
            && stream.get_ref().1.peer_certificates().is_none();
        Box::pin(self.serve_connection(stream, peer, watcher)).await
    }

    /// Serves HTTP on `stream` until it closes. Returns `None` on an error, or if the first request
    /// does not arrive within [`IDLE_TIMEOUT`].
    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        watcher: Watcher,
    ) -> Option<()> {
        let router = self.router.clone();
        let first_request_seen = CancellationToken::new();
        let peer = Arc::new(peer);
        let first_request_guard =
            parking_lot::Mutex::new(Some(first_request_seen.clone().drop_guard()));
        let handle = service_fn(move |mut request: http::Request<Incoming>| {
            first_request_guard.lock().take();
            request.extensions_mut().insert(peer.clone());
            router.clone().call(request)
        });
        // hyper's timeouts start only after it has detected the protocol from the first bytes.
        let idle_timeout = async {
            match timeout(IDLE_TIMEOUT, first_request_seen.cancelled()).await {
                Ok(()) => std::future::pending().await,
                Err(_) => None,
            }
        };
        tokio::select! {
            served = watcher.watch(self.http.serve_connection(TokioIo::new(stream), handle)) => served.ok(),
            none = idle_timeout => none,
        }
    }
}
