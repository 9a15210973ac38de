//! The outcome of a request when the network or the participant's server fails.

use std::time::Duration;

use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpSocket},
    time::sleep,
};

use crate::harness::*;

/// Returns the TOML of the non-idempotent participant `far` on the built-in `adapter`.
fn format_participant(adapter: &str, url: &str, call_timeout: &str) -> String {
    format!(
        "[participants.far]\nadapter = 'builtin:{adapter}'\nallow = ['{url}']\n\
         settings = {{ url = '{url}', idempotent = false }}\ncall_timeout = '{call_timeout}'\n"
    )
}

/// Starts a saga step on `far` with `input`, and returns the outcome of its first attempt.
async fn get_first_outcome(server: &Server, input: Value) -> Value {
    let steps = [merge_json(build_step("a", "far", "saga"), json!({ "input": input }))];
    server.begin_transaction(json!({ "id": "t", "steps": steps })).await;
    wait_for_value("the attempt ends", async || {
        let history = server.get_transaction("t").await["history"].take();
        let answered = history.as_array()?.iter().find(|entry| entry["event"] == "answered")?;
        Some(answered["detail"].clone())
    })
    .await
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn timed_out_request_is_not_delivered_later() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let listener = socket.listen(16).unwrap();
    let server = Server::start(&format_participant("http", &url, "2s")).await;
    assert_eq!(get_first_outcome(&server, json!("x".repeat(900_000))).await, "unknown");

    let (mut stalled, _) = listener.accept().await.unwrap();
    sleep(Duration::from_secs(3)).await;
    let mut received = Vec::new();
    let _reset = stalled.read_to_end(&mut received).await;
    assert!((1..100_000).contains(&received.len()), "{} bytes arrived", received.len());
}

#[tokio::test]
async fn stalled_tls_handshake_is_safe_to_retry() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", silent.local_addr().unwrap());
    let server = Server::start(&format_participant("http", &url, "4s")).await;
    assert_eq!(get_first_outcome(&server, json!({})).await, "retry");
}

#[tokio::test]
async fn h2_reset_is_safe_to_retry_only_for_refused_stream() {
    for (reason, outcome) in
        [(h2::Reason::REFUSED_STREAM, "retry"), (h2::Reason::CANCEL, "unknown")]
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(listener.accept().await?.0).await?;
            while let Some(request) = connection.accept().await {
                request?.1.send_reset(reason);
            }
            anyhow::Ok(())
        });
        let server = Server::start(&format_participant("grpc", &url, "60s")).await;
        assert_eq!(get_first_outcome(&server, json!({})).await, outcome);
    }
}

#[tokio::test]
async fn post_without_body_sends_content_length() {
    let bank = MockBank::start(true).await;
    let settings = "idempotent = true, operations.a.commit = { body = 'none' }";
    let server = Server::start(&bank.format_participant_with_settings("bank", settings, "")).await;
    server.run_transaction(json!({ "steps": [build_step("a", "bank", "pivot")] })).await;
    assert_eq!(bank.list_requests()[0].headers["content-length"], "0");
}
