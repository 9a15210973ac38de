//! Pools a participant's HTTP connections by origin.
//!
//! A request is sent at most once. It is retried on another connection only if no byte of it was
//! written.

use std::{
    collections::HashMap,
    error::Error,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use assent_common::{
    fair_pool::{Holder, Reservation},
    lease::SendDeadline,
};
use http::{
    HeaderMap, HeaderName, Uri,
    uri::{Authority, Scheme},
};
use http_body_util::{Full, LengthLimitError};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::{Connection, HttpConnector, dns::Name};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use crate::{
    Request, Response, SendError,
    connection::{ExchangeError, HttpConnection},
    response_memory::BodyLimit,
    shared_resources::IDLE_CONNECTIONS,
};

/// The longest that a connection stays idle in the pool.
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// For HTTP/1 without a `Keep-Alive` header. A request that races the server's own close has an
/// unknown outcome, and Gunicorn closes after 2 s without announcing it.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_millis(1500);
/// Subtracted from a server's `Keep-Alive` timeout, for network delay and coarse timers.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_secs(1);
const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// A DNS resolver, which may filter the addresses that it returns.
pub(crate) type Resolver = BoxCloneSyncService<Name, std::vec::IntoIter<SocketAddr>, io::Error>;
type Origins = Mutex<HashMap<(Option<Scheme>, Option<Authority>), Arc<Origin>>>;

/// One participant's connections for one resolver and choice of HTTP versions.
pub(crate) struct ConnectionPool {
    participant: Holder,
    connector: HttpsConnector<HttpConnector<Resolver>>,
    http2_only: bool,
    call_timeout: Duration,
    origins: Arc<Origins>,
}

/// The pooled connections to one scheme, host and port.
#[derive(Default)]
struct Origin {
    /// Each with the time at which it expires, the most recently used last.
    idle_connections: Mutex<Vec<(Instant, HttpConnection, Reservation)>>,
    /// Held while an HTTP/2-only pool connects, so that concurrent requests share one connection.
    connecting: tokio::sync::Mutex<()>,
}

impl ConnectionPool {
    /// Creates an empty pool. Its connect and TCP timeouts are derived from `call_timeout`.
    pub fn new(
        participant: Holder,
        resolver: Resolver,
        tls: rustls::ClientConfig,
        http2_only: bool,
        call_timeout: Duration,
    ) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(resolver);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(call_timeout / 3));
        // Otherwise the kernel would keep delivering a request long after its call timed out.
        tcp.set_linger(Some(Duration::ZERO));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(call_timeout.min(Duration::from_hours(24))));
        let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let connector = match http2_only {
            true => https.enable_http2().wrap_connector(tcp),
            false => https.enable_all_versions().wrap_connector(tcp),
        };
        Self { participant, connector, http2_only, call_timeout, origins: Arc::default() }
    }

    /// Sends `request` at most once, and reads a response body of up to `limit` bytes. `send_by` is
    /// checked after a new connection is made.
    pub async fn send(
        &self,
        request: Request,
        limit: usize,
        send_by: Option<&SendDeadline>,
    ) -> Result<Response, SendError> {
        let origin = self.get_or_create_origin(request.uri());
        let mut request = request.map(Full::new);
        loop {
            let (mut connection, is_reused) = match origin.take_connection() {
                Some(connection) => (connection, true),
                None => (Box::pin(self.connect(&origin, request.uri())).await?, false),
            };
            if !is_reused && send_by.is_some_and(SendDeadline::has_passed) {
                return Err(SendError::NotSent(SendDeadline::EXPIRED_MESSAGE.into()));
            }
            match connection
                .exchange(request, BodyLimit { bytes: limit, participant: self.participant })
                .await
            {
                Ok(response) => {
                    if connection.prepare_for_reuse() {
                        self.keep_idle(
                            &origin,
                            connection,
                            compute_idle_timeout(response.headers()),
                        );
                    } else if response.status().is_success() {
                        connection.finish_writing(self.call_timeout);
                    }
                    let (head, (body, trailers)) = response.into_parts();
                    let message = http::Response::from_parts(head, body);
                    return Ok(Response { message, trailers });
                }
                Err(ExchangeError { unsent_request: Some(unsent), .. }) if is_reused => {
                    request = *unsent
                }
                Err(exchange_error) => return Err(classify_exchange_error(exchange_error, limit)),
            }
        }
    }

    /// Keeps `connection` for `idle_timeout`, or closes it if the participant's share is in use.
    fn keep_idle(&self, origin: &Origin, connection: HttpConnection, idle_timeout: Duration) {
        // An HTTP/2 connection is not counted: it is the only one to its origin, and calls use it.
        match IDLE_CONNECTIONS
            .try_reserve(self.participant, matches!(connection, HttpConnection::Http1(_)).into())
        {
            Some(slot) => origin.idle_connections.lock().push((
                Instant::now() + idle_timeout,
                connection,
                slot,
            )),
            None => connection.close(),
        }
    }

    /// Returns the entry for the origin of `uri`. The first entry starts the cleanup task.
    fn get_or_create_origin(&self, uri: &Uri) -> Arc<Origin> {
        let mut origins = self.origins.lock();
        if origins.is_empty() {
            tokio::spawn(close_idle_connections(Arc::downgrade(&self.origins)));
        }
        origins.entry((uri.scheme().cloned(), uri.authority().cloned())).or_default().clone()
    }

    /// Connects to `uri` within half of `call_timeout`. An error is always `NotSent`.
    async fn connect(&self, origin: &Origin, uri: &Uri) -> Result<HttpConnection, SendError> {
        let connect = async {
            // If all requests will share one connection, only the first request opens it.
            let _connect_guard =
                if self.http2_only { Some(origin.connecting.lock().await) } else { None };
            if self.http2_only
                && let Some(connection) = origin.take_connection()
            {
                return Ok(connection);
            }
            let stream = self.connector.clone().oneshot(uri.clone()).await?;
            let connection = if self.http2_only || stream.connected().is_negotiated_h2() {
                HttpConnection::handshake_http2(stream, self.call_timeout).await?
            } else {
                HttpConnection::handshake_http1(stream, uri).await?
            };
            connection
                .try_share()
                .into_iter()
                .for_each(|shared| self.keep_idle(origin, shared, MAX_IDLE_TIMEOUT));
            Ok::<_, BoxError>(connection)
        };
        // An early timeout, which covers DNS and TLS, reports "not sent" instead of "in doubt".
        let connection = timeout(self.call_timeout / 2, connect).await;
        let connection = connection.unwrap_or_else(|_| {
            Err(format!("no connection was made in {:?}", self.call_timeout / 2).into())
        });
        connection.map_err(|error| SendError::NotSent(format_error_chain(&*error)))
    }
}

impl Origin {
    /// Takes the most recently used live connection. An HTTP/2 connection also stays in the pool.
    fn take_connection(&self) -> Option<HttpConnection> {
        let mut idle_connections = self.idle_connections.lock();
        let now = Instant::now();
        let mut unexpired =
            std::iter::from_fn(|| idle_connections.pop_if(|(expiry, ..)| now < *expiry));
        let (_, connection, slot) =
            unexpired.find(|(_, connection, _)| !connection.is_unresponsive())?;
        idle_connections
            .extend(connection.try_share().map(|shared| (now + MAX_IDLE_TIMEOUT, shared, slot)));
        Some(connection)
    }
}

/// How long an HTTP/1 connection may be reused after a reply with these `headers`.
fn compute_idle_timeout(headers: &HeaderMap) -> Duration {
    let values = headers.get_all(KEEP_ALIVE).into_iter().filter_map(|value| value.to_str().ok());
    let announced = values.flat_map(|value| value.split([',', ';'])).filter_map(|parameter| {
        let (name, seconds) = parameter.split_once('=')?;
        let seconds = seconds.trim().trim_matches('"').parse().ok()?;
        name.trim().eq_ignore_ascii_case("timeout").then(|| Duration::from_secs(seconds))
    });
    announced.min().map_or(DEFAULT_IDLE_TIMEOUT, |timeout| {
        timeout.saturating_sub(KEEP_ALIVE_MARGIN).max(timeout / 2).min(MAX_IDLE_TIMEOUT)
    })
}

/// Closes expired connections periodically. Ends when `origins` is empty; a new origin restarts it.
async fn close_idle_connections(origins: Weak<Origins>) {
    loop {
        sleep(MAX_IDLE_TIMEOUT / 4).await;
        let Some(origins) = origins.upgrade() else { return };
        let mut expired = Vec::new();
        let is_empty = {
            let mut origins = origins.lock();
            origins.retain(|_, origin| {
                let mut idle_connections = origin.idle_connections.lock();
                expired.extend(
                    idle_connections.extract_if(.., |(expiry, ..)| *expiry <= Instant::now()),
                );
                !idle_connections.is_empty() || Arc::strong_count(origin) > 1
            });
            origins.is_empty()
        };
        expired.into_iter().for_each(|(_, connection, _)| connection.close());
        if is_empty {
            return;
        }
    }
}

/// Decides whether a failed request may have been processed. `limit` is quoted in the message.
fn classify_exchange_error(
    ExchangeError { error, unsent_request, has_reply_started }: ExchangeError,
    limit: usize,
) -> SendError {
    if error.is::<LengthLimitError>() {
        SendError::MaybeSent(format!("the reply exceeds the `limits.response` of {limit} bytes"))
    } else if unsent_request.is_some()
        || (!has_reply_started && list_causes(&*error).any(is_refused_stream))
    {
        SendError::NotSent(format_error_chain(&*error))
    } else {
        SendError::MaybeSent(format_error_chain(&*error))
    }
}

/// Whether `error` is `REFUSED_STREAM`, which the server has not processed (RFC 9113, section 8.7).
fn is_refused_stream(error: &(dyn Error + 'static)) -> bool {
    let reset =
        error.downcast_ref::<h2::Error>().filter(|error| error.is_remote() && error.is_reset());
    reset.and_then(h2::Error::reason) == Some(h2::Reason::REFUSED_STREAM)
}

/// Iterates over `error` and its chain of sources.
fn list_causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// Joins the messages of `error` and its sources with colons.
fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    list_causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_timeout_stays_below_the_keep_alive_timeout() {
        for (keep_alive, expected_ms) in [
            ("timeout=0", 0),
            ("timeout=1", 500),
            ("max=99, Timeout = \"2\"", 1000),
            ("timeout=5, max=100", 4000),
            ("timeout=18446744073709551615", 4000),
            ("timeout=soon", 1500),
            ("max=5", 1500),
        ] {
            let headers = HeaderMap::from_iter([(KEEP_ALIVE, keep_alive.parse().unwrap())]);
            assert_eq!(compute_idle_timeout(&headers).as_millis(), expected_ms, "{keep_alive}");
        }
    }
}
