//! Tests of connection reuse and closing, against a server that each test scripts.

use std::{sync::Arc, time::Duration};

use assent_common::{lease::SendDeadline, tls::TlsMaterial};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep, timeout},
};

use crate::{
    Request, SendError,
    connection_pool::{ConnectionPool, Resolver},
};

const OK_RESPONSE: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
const RESPONSE_LIMIT: usize = 1 << 20;
const TEST_TIMEOUT: Duration = Duration::from_secs(20);

/// A request in flight, which resolves to the reply's body.
type ResponseTask = tokio::task::JoinHandle<Result<Vec<u8>, SendError>>;

/// A connection pool, and the loopback listener that it sends to.
struct Fixture {
    pool: Arc<ConnectionPool>,
    listener: TcpListener,
}

impl Fixture {
    async fn new() -> Self {
        let resolver = tower::service_fn(async |_| Ok(Vec::new().into_iter()));
        let tls = TlsMaterial::with_empty_trust_store().build_client_config().unwrap();
        let pool = ConnectionPool::new(
            Default::default(),
            Resolver::new(resolver),
            tls,
            false,
            TEST_TIMEOUT,
        )
        .into();
        Self { pool, listener: TcpListener::bind("127.0.0.1:0").await.unwrap() }
    }

    /// Spawns the POST request that `serve_request` expects.
    fn send_request(&self) -> ResponseTask {
        self.send_body("10.50".into())
    }

    /// Spawns a POST request with `body`.
    fn send_body(&self, body: Vec<u8>) -> ResponseTask {
        let url = format!("http://{}/pay?to=1", self.listener.local_addr().unwrap());
        let request: Request = http::Request::post(url).body(body.into()).unwrap();
        let pool = self.pool.clone();
        tokio::spawn(async move {
            Ok(pool.send(request, RESPONSE_LIMIT, None).await?.message.into_body().into())
        })
    }

    async fn accept_connection(&self) -> TcpStream {
        timeout(TEST_TIMEOUT, self.listener.accept()).await.unwrap().unwrap().0
    }

    /// Completes one request with `reply` on a new connection, and returns the server's end.
    async fn open_used_connection(&self, reply: &str) -> TcpStream {
        let response = self.send_request();
        let mut stream = self.accept_connection().await;
        serve_request(&mut stream, reply).await;
        assert_eq!(response.await.unwrap().unwrap(), b"ok");
        stream
    }
}

/// Asserts that the request of `Fixture::send_request` arrives on `stream`, and writes `reply`.
async fn serve_request(stream: &mut TcpStream, reply: &str) {
    let host = stream.local_addr().unwrap();
    let expected =
        format!("POST /pay?to=1 HTTP/1.1\r\nhost: {host}\r\ncontent-length: 5\r\n\r\n10.50");
    let mut request = vec![0; expected.len()];
    timeout(TEST_TIMEOUT, stream.read_exact(&mut request)).await.unwrap().unwrap();
    assert_eq!(String::from_utf8(request).unwrap(), expected);
    stream.write_all(reply.as_bytes()).await.unwrap();
}

/// Whether the client closes `stream` within `TEST_TIMEOUT`.
async fn is_closed(stream: &mut TcpStream) -> bool {
    matches!(timeout(TEST_TIMEOUT, stream.read(&mut [0])).await, Ok(Ok(0) | Err(_)))
}

#[tokio::test]
async fn connection_is_reused_and_closed_when_idle() {
    let fixture = Fixture::new().await;
    let mut stream = fixture.open_used_connection(OK_RESPONSE).await;
    // Far more chunks than tokio lets one task read without yielding.
    let chunks = "1\r\nx\r\n".repeat(5000);
    let chunked = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
    for (reply, length) in [(&*chunked, 5000), ("HTTP/1.1 204 \r\n\r\n", 0), (OK_RESPONSE, 2)] {
        let response = fixture.send_request();
        serve_request(&mut stream, reply).await;
        assert_eq!(response.await.unwrap().unwrap().len(), length);
    }
    assert_eq!(timeout(TEST_TIMEOUT, stream.read(&mut [0])).await.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn request_body_is_completed_only_after_an_early_success_reply() {
    // More than the socket buffers hold.
    const BODY_BYTES: usize = 64 << 20;
    let fixture = Fixture::new().await;
    for (status, expects_full_body) in [("200", true), ("429", false)] {
        let response = fixture.send_body(vec![b'x'; BODY_BYTES]);
        let mut stream = fixture.accept_connection().await;
        stream.read_exact(&mut [0]).await.unwrap();
        stream.write_all(OK_RESPONSE.replace("200", status).as_bytes()).await.unwrap();
        assert_eq!(response.await.unwrap().unwrap(), b"ok");
        let rest = timeout(TEST_TIMEOUT, stream.read_exact(&mut vec![0; BODY_BYTES])).await;
        assert_eq!(rest.unwrap().is_ok(), expects_full_body);
    }
}

#[tokio::test]
async fn connection_closed_by_the_server_is_not_reused() {
    let fixture = Fixture::new().await;
    let _to_be_closed = fixture
        .open_used_connection(&OK_RESPONSE.replacen("\r\n", "\r\nconnection: close\r\n", 1))
        .await;
    drop(fixture.open_used_connection(OK_RESPONSE).await);
    sleep(Duration::from_millis(50)).await;
    let mut timed_out = fixture.open_used_connection(OK_RESPONSE).await;
    timed_out.write_all(b"HTTP/1.1 408 \r\ncontent-length: 0\r\n\r\n").await.unwrap();
    sleep(Duration::from_millis(50)).await;
    fixture.open_used_connection(OK_RESPONSE).await;
    assert!(is_closed(&mut timed_out).await);
}

#[tokio::test]
async fn written_request_is_never_resent() {
    let fixture = Fixture::new().await;
    for reply in ["", &OK_RESPONSE[..OK_RESPONSE.len() - 1]] {
        let mut stream = fixture.open_used_connection(OK_RESPONSE).await;
        let response = fixture.send_request();
        serve_request(&mut stream, reply).await;
        drop(stream);
        let failure = timeout(TEST_TIMEOUT, response).await.unwrap().unwrap();
        assert!(matches!(failure, Err(SendError::MaybeSent(_))), "{failure:?}");
    }
}

#[tokio::test]
async fn reply_delimited_by_connection_close_is_read() {
    let fixture = Fixture::new().await;
    let response = fixture.send_request();
    serve_request(&mut fixture.accept_connection().await, "HTTP/1.0 200 OK\r\n\r\nall of it").await;
    assert_eq!(response.await.unwrap().unwrap(), b"all of it");
}

#[tokio::test]
async fn cancelled_request_closes_its_connection() {
    let fixture = Fixture::new().await;
    let response = fixture.send_request();
    let mut stream = fixture.accept_connection().await;
    serve_request(&mut stream, "").await;
    response.abort();
    assert!(is_closed(&mut stream).await);
}

#[tokio::test]
async fn request_past_its_deadline_after_connecting_is_not_sent() {
    let fixture = Fixture::new().await;
    let url = format!("http://{}", fixture.listener.local_addr().unwrap());
    let request = http::Request::post(url).body("10.50".into()).unwrap();
    let send_by = SendDeadline { at: Instant::now(), lease: None };
    let response =
        timeout(TEST_TIMEOUT, fixture.pool.send(request, RESPONSE_LIMIT, Some(&send_by))).await;
    assert_eq!(
        response.unwrap().unwrap_err(),
        SendError::NotSent(SendDeadline::EXPIRED_MESSAGE.into())
    );
    assert_eq!(fixture.accept_connection().await.read(&mut [0]).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn unresponsive_http2_connection_is_replaced_and_keeps_its_pending_request() {
    const CALL_TIMEOUT: Duration = Duration::from_secs(2);
    let mut fixture = Fixture::new().await;
    let resolver = tower::service_fn(async |_| Ok(Vec::new().into_iter()));
    let tls = TlsMaterial::with_empty_trust_store().build_client_config().unwrap();
    fixture.pool =
        ConnectionPool::new(Default::default(), Resolver::new(resolver), tls, true, CALL_TIMEOUT)
            .into();

    let slow_request = fixture.send_request();
    let mut connection = h2::server::handshake(fixture.accept_connection().await).await.unwrap();
    let (_request, mut responder) = connection.accept().await.unwrap().unwrap();
    sleep(CALL_TIMEOUT).await;
    let _next_request = fixture.send_request();
    let _next_connection = fixture.accept_connection().await;

    responder.send_response(http::Response::new(()), true).unwrap();
    tokio::spawn(async move { connection.accept().await.map(drop) });
    assert_eq!(timeout(TEST_TIMEOUT, slow_request).await.unwrap().unwrap(), Ok(Vec::new()));
}
