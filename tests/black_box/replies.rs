//! Tests that a reply is decoded as its headers declare, and that a failure body is not a success.

use std::{io::Read, sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use flate2::{Compression, bufread::GzEncoder};
use http::{StatusCode, request::Parts};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    time::{Instant, sleep},
};

use crate::harness::{issuer::JWT_CONFIG, stub::StubService, *};

const SIGN_ON_PAGE: &str = r#"<!DOCTYPE html><title>Sign in</title><input type="password">"#;
const SOAP_FAULT: &str = r#"<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/">
    <s:Body><s:Fault><faultstring>no stock</faultstring></s:Fault></s:Body></s:Envelope>"#;
const ORDER_ROUTES: &str = "idempotent = false\ncommit.path = '/orders/{operation}'\n\
    compensate = { method = 'DELETE', path = '/orders/{output/id}' }";

fn encode_gzip(body: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    GzEncoder::new(body, Compression::fast()).read_to_end(&mut encoded).unwrap();
    encoded
}

/// Returns the last segment of the request path in `head`.
fn get_last_segment(head: &Parts) -> &str {
    head.uri.path().rsplit('/').next().unwrap()
}

#[tokio::test]
async fn status_200_with_failure_body_does_not_commit() {
    const FAILURES: [&str; 5] = [
        r#"{"error": ["UserError"]}"#,
        r#"{"success": false}"#,
        r#"{"code": 50001, "msg": "out of stock"}"#,
        SOAP_FAULT,
        SIGN_ON_PAGE,
    ];
    let shop = StubService::start(|head, ledger| match get_last_segment(head) {
        "status" => StatusCode::NOT_FOUND.into_response(),
        operation @ ("ordinary" | "mapped") => {
            ledger.push(operation.into());
            let error = (operation == "mapped").then_some("the text of a stored log line");
            json!({ "code": 0, "msg": "", "error": error }).to_string().into_response()
        }
        index => FAILURES[index.parse::<usize>().unwrap()].into_response(),
    })
    .await;
    let settings = format!("{ORDER_ROUTES}\noperations.mapped.commit.statuses.200 = 'applied'");
    let server = Server::start(&shop.format_participant("shop", &settings)).await;

    for operation in ["ordinary", "mapped"] {
        let transaction = server
            .run_transaction(json!({ "steps": [build_step(operation, "shop", "saga")] }))
            .await;
        assert_eq!(transaction["state"], "committed", "{transaction}");
    }
    for (index, body) in FAILURES.iter().enumerate() {
        let id = index.to_string();
        let transaction = server
            .run_transaction(json!({ "id": id, "steps": [build_step(&id, "shop", "saga")] }))
            .await;
        assert_eq!(
            transaction["steps"][0]["parked_reason"], "CANNOT_TELL",
            "{body}: {transaction}"
        );
        let history = server.get_transaction(&id).await["history"].take();
        assert_contains(history, &format!("operations.{id}.commit.statuses.200"));
    }
    assert_eq!(shop.list_records(), ["ordinary", "mapped"]);
}

#[tokio::test]
async fn compensation_identical_to_action_is_rejected() {
    let shop = StubService::start(|_, _| ().into_response()).await;
    let settings = "idempotent = false\n\
        operations.order = { commit.path = '/orders', compensate.path = '/orders' }";
    let directory = TestDirectory::new(&shop.format_participant("shop", settings));
    let expected = ["operations.order.compensate", "same method, path and body"];
    directory.run_command(&["check"]).await.assert_exit(1, &expected);
    directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &expected);
}

#[tokio::test]
async fn compressed_or_non_utf8_output_is_decoded_for_compensation_path() {
    let shop = StubService::start(|head, ledger| {
        let segment = percent_encoding::percent_decode_str(get_last_segment(head));
        let segment = segment.decode_utf8_lossy();
        if head.method == "DELETE" {
            ledger.retain(|id| *id != segment);
            return StatusCode::NO_CONTENT.into_response();
        }
        let utf16 = "\u{feff}{\"id\": \"é\"}".encode_utf16().flat_map(u16::to_le_bytes);
        let (id, header, body) = match &*segment {
            "gzip" => ("731", ("content-encoding", "gzip"), encode_gzip(br#"{"id": 731}"#)),
            "gbk" => (
                "单",
                ("content-type", "application/json; charset=GBK"),
                b"{\"id\": \"\xb5\xa5\"}".to_vec(),
            ),
            _ => ("é", ("content-type", "application/json"), utf16.collect()),
        };
        ledger.push(id.into());
        ([header], body).into_response()
    })
    .await;
    let server = Server::start(&shop.format_participant("shop", ORDER_ROUTES)).await;
    for id in ["gzip", "gbk", "utf16"] {
        server
            .run_transaction(
                json!({ "id": id, "commit": "manual", "steps": [build_step(id, "shop", "saga")] }),
            )
            .await;
        assert_eq!(shop.list_records().len(), 1);
        let transaction = server.send_decision(id, "rollback").await.json;
        assert_eq!(shop.list_records(), [""; 0], "{transaction}");
        assert_eq!(transaction["state"], "rolled_back");
    }
}

#[tokio::test]
async fn reply_exceeding_size_limit_after_decompression_is_unknown() {
    let body = encode_gzip(&vec![b' '; 5 << 20]);
    let shop = StubService::start(move |head, _| match get_last_segment(head) {
        "status" => StatusCode::NOT_FOUND.into_response(),
        _ => ([("content-encoding", "gzip")], body.clone()).into_response(),
    })
    .await;
    let server = Server::start(&shop.format_participant("shop", ORDER_ROUTES)).await;
    let transaction = server
        .run_transaction(json!({ "id": "t", "steps": [build_step("a", "shop", "saga")] }))
        .await;
    assert_eq!(transaction["steps"][0]["parked_reason"], "CANNOT_TELL", "{transaction}");
    assert_contains(&server.get_transaction("t").await["history"], "limits.response");
}

/// Simulates a slow network, on which the participant's close is still in transit when the next
/// request is written: the stub discards a request on a connection that was idle for 2 s.
#[tokio::test]
async fn connection_is_not_reused_after_keep_alive_timeout() {
    const SERVER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
    let run_two_steps = async |keep_alive: &'static str| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ledger = Arc::<Mutex<Vec<String>>>::default();
        let shared_ledger = ledger.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let ledger = shared_ledger.clone();
                tokio::spawn(async move {
                    let mut lines = BufReader::new(stream).lines();
                    let mut replied_at = None;
                    while let Some(request_line) = lines.next_line().await? {
                        while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
                        if replied_at
                            .is_some_and(|instant: Instant| instant.elapsed() > SERVER_IDLE_TIMEOUT)
                        {
                            break;
                        }
                        let is_action = request_line.starts_with("POST");
                        ledger.lock().extend(is_action.then_some(request_line));
                        let status = if is_action { 200 } else { 404 };
                        let reply =
                            format!("HTTP/1.1 {status} \r\n{keep_alive}content-length: 0\r\n\r\n");
                        lines.get_mut().write_all(reply.as_bytes()).await?;
                        replied_at = Some(Instant::now());
                    }
                    anyhow::Ok(())
                });
            }
        });
        let server = Server::start(&format!(
            "[participants.shop]\nadapter = 'builtin:http'\nallow = ['{url}']\n\
             settings = {{ url = '{url}', idempotent = false, commit.body = 'none' }}"
        ))
        .await;
        let request = json!({ "steps": [build_step("a", "shop", "saga")] });
        server.run_transaction(request.clone()).await;
        sleep(SERVER_IDLE_TIMEOUT + Duration::from_millis(300)).await;
        let transaction = server.run_transaction(request).await;
        assert_eq!(ledger.lock().len(), 2, "{keep_alive}: {transaction}");
        assert_eq!(transaction["state"], "committed");
    };
    tokio::join!(run_two_steps("Keep-Alive: timeout=2, max=100\r\n"), run_two_steps(""));
}

#[tokio::test]
async fn every_outbound_request_has_user_agent() {
    let firewall = StubService::start(|head, ledger| {
        let Some(user_agent) = head.headers.get("user-agent") else {
            return StatusCode::FORBIDDEN.into_response();
        };
        let first_segment = head.uri.path().split('/').nth(1).unwrap();
        ledger.push(format!("{first_segment} {}", user_agent.to_str().unwrap()));
        json!({ "access_token": "token", "keys": [] }).to_string().into_response()
    })
    .await;
    let url = &firewall.url;
    let config = format!(
        "[participants.shop]\nadapter = 'builtin:http'\nallow = ['{url}']\ncache = true\n\
         secrets.key.env = 'HOOK'\n[participants.shop.settings]\nurl = '{url}'\nidempotent = true\n\
         auth.oauth2 = {{ token_url = '{url}/token', client_id = 'a', secret = 'key' }}\n\
         {}[sinks.hook.webhook]\nurl = '{url}/hook'\nsecret.env = 'HOOK'\n{JWT_CONFIG}jwks = '{url}/jwks'\n",
        firewall.format_participant("own", "idempotent = true\nheaders.User-Agent = 'shop/7'"),
    );
    let server = Server::start(&config).await;
    let steps = [build_step("order", "shop", "saga"), build_step("custom", "own", "saga")];
    let transaction =
        server.run_transaction(json!({ "timeout_seconds": 20, "steps": steps })).await;
    assert_eq!(transaction["state"], "committed", "{transaction}");

    let image = format!("oci://{}/bank@sha256:{}", &url["http://".len()..], "0".repeat(64));
    TestDirectory::new("").run_command(&["adapter", "inspect", &image]).await.assert_exit(1, &[]);
    let default_user_agent = concat!("assent/", env!("CARGO_PKG_VERSION"));
    let expected =
        ["token", "order", "hook", "jwks", "v2"].map(|path| format!("{path} {default_user_agent}"));
    for record in expected.into_iter().chain(["custom shop/7".into()]) {
        wait_until(&record, async || firewall.list_records().contains(&record)).await;
    }
}

#[tokio::test]
async fn sign_on_page_does_not_acknowledge_event() {
    let receiver = StubService::start(|_, ledger| {
        let is_intercepted = ledger.is_empty();
        ledger.push(if is_intercepted { "intercepted" } else { "received" }.into());
        let page = if is_intercepted { SIGN_ON_PAGE } else { "<html>Thanks</html>" };
        axum::response::Html(page).into_response()
    })
    .await;
    let bank = MockBank::start(true).await;
    let proxy = &receiver.url;
    let sink = format!("[sinks.hook.webhook]\nurl = '{proxy}'\nsecret.env = 'HOOK'\n");
    let server = Server::start(&(bank.format_participant("bank", "") + &sink)).await;
    server.run_transaction(json!({ "steps": [build_step("a", "bank", "saga")] })).await;
    wait_until("the events are sent again", async || receiver.list_records().len() > 1).await;
    assert_contains(server.directory.read_log(), "sign-on page");
}

/// Starts a DTM service without a barrier. Its action adds a ledger record and then replies with
/// `build_failure()`; its compensation clears the ledger.
async fn start_failing_dtm_service(build_failure: fn() -> Response) -> StubService {
    StubService::start(move |head, ledger| {
        if get_last_segment(head) == "compensate" {
            ledger.clear();
            return r#"{"dtm_result": "SUCCESS"}"#.into_response();
        }
        ledger.push(head.uri.query().unwrap().into());
        build_failure()
    })
    .await
}

#[tokio::test]
async fn dtm_failure_aborts_immediately_and_is_compensated() {
    let failures: [fn() -> Response; 3] = [
        || r#"{"dtm_result": "FAILURE"}"#.into_response(),
        || r#"{"result": "FAILURE"}"#.into_response(),
        || StatusCode::CONFLICT.into_response(),
    ];
    for build_failure in failures {
        let bank = start_failing_dtm_service(build_failure).await;
        let config = bank.format_participant("bank", "dialect = 'dtm'\nidempotent = true");
        let server = Server::start(&config).await;
        for mode in ["saga", "two-phase"] {
            let transaction =
                server.run_transaction(json!({ "steps": [build_step("out", "bank", mode)] })).await;
            assert_eq!(bank.list_records(), [""; 0], "{transaction}");
            assert_eq!(transaction["state"], "rolled_back", "{transaction}");
            assert_eq!(transaction["steps"][0]["state"], "compensated");
        }
    }
}

#[tokio::test]
async fn dtm_failure_in_result_field_is_not_retried() {
    let bank = MockBank::start(true).await;
    bank.set_action("/out/commit", MockAction::Respond(200, r#"{"result": "FAILURE"}"#.into()));
    let server = Server::start(&bank.format_participant_with_settings(
        "bank",
        "dialect = 'dtm', idempotent = true",
        "",
    ))
    .await;
    for mode in ["saga", "pivot"] {
        let request = json!({ "timeout_seconds": 20, "steps": [build_step("out", "bank", mode)] });
        assert_eq!(server.run_transaction(request).await["state"], "rolled_back");
    }
    assert_eq!(bank.list_paths(), ["/out/commit", "/out/compensate", "/out/commit"]);
}

#[tokio::test]
async fn failed_dtm_deferred_step_is_retried() {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| {
        if request.repeat_count == 0 { MockAction::from_status(409) } else { MockAction::Normal }
    });
    let server = Server::start(&bank.format_participant_with_settings(
        "bank",
        "dialect = 'dtm', idempotent = true",
        "",
    ))
    .await;
    let transaction = server
        .run_transaction(json!({ "id": "t", "steps": [build_step("in", "bank", "deferred")] }))
        .await;
    assert_eq!(bank.list_effects("t", "in"), ["commit"], "{transaction}");
}
