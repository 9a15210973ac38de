//! The API's listening socket, and the rule that plain text stays on loopback.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use assent_config::Config;
use tokio::net::{TcpListener, TcpSocket};

/// Listens on `listen`, which [`resolve_listen_address`] checks against `config` and
/// `proxy_ends_tls`.
pub async fn open_listener(
    listen: &str,
    config: &Config,
    proxy_ends_tls: bool,
) -> Result<TcpListener> {
    let address = resolve_listen_address(listen, config, proxy_ends_tls).await?;
    bind_listener(address).with_context(|| format_listen_error(listen))
}

/// Resolves `listen` to a socket address. Fails if it is not loopback, unless `config` enables TLS
/// or either `config` or `proxy_ends_tls` declares a proxy that terminates it.
pub async fn resolve_listen_address(
    listen: &str,
    config: &Config,
    proxy_ends_tls: bool,
) -> Result<SocketAddr> {
    let mut addresses =
        tokio::net::lookup_host(listen).await.with_context(|| format_listen_error(listen))?;
    let address = addresses.next().with_context(|| format_listen_error(listen))?;
    let is_private = config.server.tls.is_some() || proxy_ends_tls || config.server.proxy_ends_tls;
    ensure!(
        is_private || address.ip().is_loopback(),
        "on {listen}, tokens and payloads would cross the network in plain text; \
         set `server.tls`, or pass --proxy-ends-tls if a proxy in front does that"
    );
    Ok(address)
}

/// Returns the error message for a failure to listen on `listen`.
fn format_listen_error(listen: &str) -> String {
    format!("cannot listen on {listen}; choose another with --listen")
}

/// Binds a listening socket to `address`.
fn bind_listener(address: SocketAddr) -> Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // The default backlog of 128 drops connections when a thousand callers arrive at once.
    Ok(socket.listen(4096)?)
}
