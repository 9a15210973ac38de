//! One participant's outbound HTTP: its allow-list and its connection pools. Redirects are not
//! followed.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use assent_common::{
    fair_pool::Holder,
    lease::SendDeadline,
    tls::{TlsMaterial, USER_AGENT},
};
use assent_protocol::{CallKind, Phase};
use futures_util::future::BoxFuture;
use http::{HeaderValue, Version, header};
use hyper_util::client::legacy::connect::dns::Name;
use quick_cache::sync::Cache;

use crate::{
    AllowList, Request, Response, SendError,
    allow_list::MatchKind,
    connection_pool::{ConnectionPool, Resolver},
    decompress::decompress_response,
    response_memory::BodyLimit,
};

const MAX_CACHED_URLS: usize = 128;
const MAX_CACHED_URL_BYTES: usize = 256;

/// The call that a request belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallTag {
    pub kind: CallKind,
    pub phase: Phase,
    pub attempt: u32,
}

/// Intercepts an adapter's HTTP requests, to record them or to inject faults.
pub trait HttpInterceptor: Send + Sync {
    /// Returns the response to `request`, which it may forward over `network`.
    fn intercept_request(
        &self,
        call: CallTag,
        request: Request,
        network: Network,
    ) -> BoxFuture<'_, Result<Response, SendError>>;

    /// Reports that the adapter holds the secret `value`, which must not be shown or recorded.
    fn register_secret(&self, value: &str);
}

/// The connections for a request that has passed the allow-list.
#[derive(Clone)]
pub struct Network(Arc<ConnectionPools>);

struct ConnectionPools {
    any_version: ConnectionPool,
    http2: ConnectionPool,
    response_limit: BodyLimit,
}

/// Checks one participant's requests against its allow-list, and sends them.
#[derive(Clone)]
pub struct Egress {
    allow_list: Arc<AllowList>,
    /// The results of the allow-list check for recently allowed URLs.
    route_cache: Arc<Cache<String, (http::Uri, MatchKind)>>,
    /// For URLs that an exact rule matches. It connects to any address.
    exact: Network,
    /// For URLs that only a wildcard matches. Its resolver filters out private addresses.
    wildcard: Network,
    interceptor: Option<Arc<dyn HttpInterceptor>>,
}

impl Egress {
    /// Creates the connection pools of `participant`. `response_limit` is in bytes of a reply's
    /// body. An error means that `tls` is invalid.
    pub fn new(
        participant: Holder,
        allow_list: AllowList,
        tls: &TlsMaterial,
        call_timeout: Duration,
        response_limit: usize,
        interceptor: Option<Arc<dyn HttpInterceptor>>,
    ) -> anyhow::Result<Self> {
        let allow_list = Arc::new(allow_list);
        let tls = tls.build_client_config()?;
        let create_network = |match_kind| {
            let create_pool = |http2_only| {
                ConnectionPool::new(
                    participant,
                    build_resolver(allow_list.clone(), match_kind),
                    tls.clone(),
                    http2_only,
                    call_timeout,
                )
            };
            let any_version = create_pool(false);
            let http2 = create_pool(true);
            let response_limit = BodyLimit { bytes: response_limit, participant };
            Network(Arc::new(ConnectionPools { any_version, http2, response_limit }))
        };
        Ok(Self {
            exact: create_network(MatchKind::Exact),
            wildcard: create_network(MatchKind::Wildcard),
            allow_list,
            route_cache: Cache::new(MAX_CACHED_URLS).into(),
            interceptor,
        })
    }

    /// Checks `url` against the allow-list. The error tells how to grant it to `participant`.
    pub fn check_url(&self, url: &str, participant: &str) -> Result<(), String> {
        self.allow_list.check_url(url, participant).map(drop)
    }

    /// Checks `url` against the allow-list, and returns it normalized, with the network to use.
    pub fn route_url(&self, url: &str, participant: &str) -> Result<(http::Uri, &Network), String> {
        let check_uncached = || {
            let (url, match_kind) = self.allow_list.check_url(url, participant)?;
            let uri = String::from(url)
                .try_into()
                .map_err(|error| format!("the address is not a URL: {error}"))?;
            Ok::<_, String>((uri, match_kind))
        };
        let is_cacheable = url.len() <= MAX_CACHED_URL_BYTES && !url.contains('?');
        let (uri, match_kind) = match self.route_cache.get(url) {
            Some(cached) => cached,
            None if is_cacheable => check_uncached()
                .inspect(|checked| self.route_cache.insert(url.into(), checked.clone()))?,
            None => check_uncached()?,
        };
        Ok((uri, if match_kind == MatchKind::Exact { &self.exact } else { &self.wildcard }))
    }

    /// Sends `request` over `network` before `send_by`, or passes it to the interceptor if there
    /// is one.
    pub async fn send(
        &self,
        call: CallTag,
        request: Request,
        network: &Network,
        send_by: &SendDeadline,
    ) -> Result<Response, SendError> {
        match &self.interceptor {
            Some(interceptor) => {
                interceptor.intercept_request(call, request, network.clone()).await
            }
            None => network.send_with_deadline(request, Some(send_by)).await,
        }
    }

    /// Reports the secret `value` to the interceptor, if there is one.
    pub fn register_secret(&self, value: &str) {
        self.interceptor.iter().for_each(|interceptor| interceptor.register_secret(value));
    }
}

/// Builds a DNS resolver that, for a wildcard match, returns only addresses that `allow_list`
/// permits. The checked addresses are the ones connected to, which prevents DNS rebinding.
fn build_resolver(allow_list: Arc<AllowList>, match_kind: MatchKind) -> Resolver {
    Resolver::new(tower::service_fn(move |name: Name| {
        let allow_list = allow_list.clone();
        async move {
            let resolved = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let is_allowed = |address: &SocketAddr| {
                match_kind == MatchKind::Exact
                    || allow_list.is_wildcard_address_allowed(address.ip())
            };
            match resolved.filter(is_allowed).collect::<Vec<_>>() {
                addresses if addresses.is_empty() => Err(io::Error::other(format!(
                    "{name} has only private addresses, which a wildcard does not reach; \
                     add the exact host or its range to `allow`"
                ))),
                addresses => Ok(addresses.into_iter()),
            }
        }
    }))
}

impl Network {
    /// Sends `request` with no send deadline, and returns the decompressed response.
    pub fn send(&self, request: Request) -> BoxFuture<'_, Result<Response, SendError>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(self.send_with_deadline(request, None))
    }

    /// Sends `request` unless `send_by` passes while connecting, and decompresses the response.
    async fn send_with_deadline(
        &self,
        mut request: Request,
        send_by: Option<&SendDeadline>,
    ) -> Result<Response, SendError> {
        let ConnectionPools { any_version, http2, response_limit } = &*self.0;
        let pool = if request.version() == Version::HTTP_2 { http2 } else { any_version };
        // The entry is an error only if the header map is full.
        if let Ok(header::Entry::Vacant(entry)) =
            request.headers_mut().try_entry(header::USER_AGENT)
        {
            let _ = entry.try_insert(const { HeaderValue::from_static(USER_AGENT) });
        }
        let response = pool.send(request, response_limit.bytes, send_by).await?;
        decompress_response(response, *response_limit).await
    }
}
