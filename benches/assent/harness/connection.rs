//! A minimal HTTP/1.1 client connection, which leaves the CPU to the server under test.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
};
use hyper_util::rt::TokioIo;

/// The `authorization` header with the admin token of every benchmark server.
pub const BEARER: &str = "Bearer the-benchmark-token";

/// One persistent connection. Every request fails on a status other than 200.
pub struct Connection {
    pub address: SocketAddr,
    sender: SendRequest<Full<Bytes>>,
    bearer: http::HeaderValue,
}

impl Connection {
    /// Connects to `address` as the admin.
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        Self::connect_with_bearer(address, BEARER).await
    }

    /// Connects to `address`, and sends `bearer` as the `authorization` header of each request.
    pub async fn connect_with_bearer(address: SocketAddr, bearer: &'static str) -> Result<Self> {
        let stream = tokio::net::TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self { address, sender, bearer: http::HeaderValue::from_static(bearer) })
    }

    /// Gets `path`, and returns the response body.
    pub async fn get(&mut self, path: &str) -> Result<Bytes> {
        self.send("GET", path, Bytes::new()).await
    }

    /// Sends a request with the JSON `body`, and returns the whole response body.
    pub async fn send(&mut self, method: &str, path: &str, body: Bytes) -> Result<Bytes> {
        Ok(self.send_streaming(method, path, body).await?.collect().await?.to_bytes())
    }

    /// Sends a request, and returns the response body as a stream.
    pub async fn send_streaming(
        &mut self,
        method: &str,
        path: &str,
        body: Bytes,
    ) -> Result<Incoming> {
        let request = (http::Request::builder().method(method).uri(path))
            .header("host", "localhost")
            .header("authorization", &self.bearer)
            .header("content-type", "application/json");
        self.sender.ready().await?;
        let (head, body) =
            self.sender.send_request(request.body(Full::new(body))?).await?.into_parts();
        if head.status != 200 {
            let body = body.collect().await?.to_bytes();
            bail!("{path}: {} {}", head.status, String::from_utf8_lossy(&body));
        }
        Ok(body)
    }
}
