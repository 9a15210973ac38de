//! Tests the gRPC services, which share a port with the JSON API.

use assent_api::{
    operator::{operator_service_client::OperatorServiceClient, *},
    proto::{transaction_service_client::TransactionServiceClient, *},
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tonic::Code;

use crate::harness::*;

/// Returns an HTTP/2 client and the origin of `server`, for a generated client's `with_origin`.
pub fn create_channel(server: &Server) -> (Client<HttpConnector, tonic::body::Body>, http::Uri) {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build(connector);
    (client, format!("http://{}", server.address()).parse().unwrap())
}

/// Wraps `message` in a gRPC request that carries the admin bearer token.
pub fn build_authorized_request<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request
        .metadata_mut()
        .insert("authorization", format!("Bearer {ADMIN_TOKEN}").parse().unwrap());
    request
}

/// Builds a saga step called `name` on the participant `bank`.
fn build_saga_step(name: &str) -> TransactionParticipant {
    let name = name.into();
    let service_name = "bank".into();
    let mode = StepMode::ModeSaga.into();
    TransactionParticipant { name, service_name, mode, ..Default::default() }
}

/// Builds a request that creates transaction `t` from `participants` and waits up to 60 s.
fn build_create_request(participants: Vec<TransactionParticipant>) -> CreateTransactionRequest {
    CreateTransactionRequest {
        transaction_id: "t".into(),
        participants,
        wait_seconds: 60.0,
        ..Default::default()
    }
}

#[tokio::test]
async fn grpc_and_json_apis_are_equivalent() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let (http, origin) = create_channel(&server);
    let mut client = TransactionServiceClient::with_origin(http.clone(), origin.clone());

    let first =
        TransactionParticipant { input_json: r#"{"sum": 10.50}"#.into(), ..build_saga_step("a") };
    let bind = [("/total".into(), "/steps/a/output/sum".into())].into();
    let request =
        build_create_request(vec![first, TransactionParticipant { bind, ..build_saga_step("b") }]);
    let request = CreateTransactionRequest { commit: CommitBy::Manual.into(), ..request };
    let status = client
        .create_transaction(build_authorized_request(request))
        .await
        .unwrap()
        .into_inner()
        .status
        .unwrap();
    assert_eq!(status.state(), TransactionState::StatePrepared);
    assert_eq!(status.participants[1].output_json, r#"{"total":10.50}"#);

    let json_request = r#"{"id": "t", "commit": "manual", "steps": [
        {"name": "a", "participant": "bank", "mode": "saga", "input": {"sum":10.50}},
        {"name": "b", "participant": "bank", "mode": "saga", "bind": {"/total": "/steps/a/output/sum"}}]}"#;
    assert_eq!(
        server.post("/v1/transactions", json_request).await.expect_ok()["state"],
        "prepared"
    );

    let commit = CommitTransactionRequest { transaction_id: "t".into(), wait_seconds: None };
    let status =
        client.commit_transaction(build_authorized_request(commit)).await.unwrap().into_inner();
    assert_eq!(status.participants[0].state(), ParticipantState::ParticipantCommitSuccess);
    let rollback = RollbackTransactionRequest { transaction_id: "t".into(), wait_seconds: None };
    let error = client.rollback_transaction(build_authorized_request(rollback)).await.unwrap_err();
    assert_eq!(error.code(), Code::FailedPrecondition);
    assert_eq!(error.metadata().get("assent-error").unwrap(), "DECISION_CONFLICT");

    let status_request = GetTransactionStatusRequest {
        transaction_id: "t".into(),
        history: true,
        wait_seconds: 0.0,
    };
    let history = client
        .get_transaction_status(build_authorized_request(status_request.clone()))
        .await
        .unwrap()
        .into_inner()
        .history;
    assert_eq!(history.last().unwrap().detail, "committed");
    assert_eq!(
        client.get_transaction_status(status_request).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    for (state, count) in
        [(TransactionState::StateCommitted, 1), (TransactionState::StateTimeout, 0)]
    {
        let list = ListTransactionsRequest { state: state.into(), ..Default::default() };
        assert_eq!(
            client
                .list_transactions(build_authorized_request(list))
                .await
                .unwrap()
                .into_inner()
                .transactions
                .len(),
            count
        );
    }

    let mut operator = OperatorServiceClient::with_origin(http, origin);
    assert!(
        operator
            .reload(build_authorized_request(ReloadRequest {}))
            .await
            .unwrap()
            .into_inner()
            .changes
            .is_empty()
    );
    let versions = operator
        .list_adapters(build_authorized_request(ListAdaptersRequest {}))
        .await
        .unwrap()
        .into_inner()
        .versions;
    assert_eq!(versions[0].participant, "bank");
}

#[tokio::test]
async fn invalid_message_returns_invalid_argument_with_field_name() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let (http, origin) = create_channel(&server);
    let mut client = TransactionServiceClient::with_origin(http, origin);
    let cases = [
        (
            vec![TransactionParticipant { service_name: "x".into(), ..build_saga_step("a") }],
            "participants[0].service_name",
        ),
        (
            vec![TransactionParticipant { phase: 2, ..build_saga_step("a") }],
            "participants[0].phase",
        ),
        (vec![TransactionParticipant { mode: 9, ..build_saga_step("a") }], "participants[0].mode"),
        (
            vec![TransactionParticipant { input_json: "{".into(), ..build_saga_step("a") }],
            "participants[0].input_json",
        ),
        (
            vec![TransactionParticipant::default(); 257],
            "participants: a transaction has at most 256",
        ),
    ];
    for (participants, field) in cases {
        let error = client
            .create_transaction(build_authorized_request(build_create_request(participants)))
            .await
            .unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert_contains(error.message(), field);
    }
    for malformed_frame in [&b"\0\0\0\0\x02\x0a\xff"[..], b"\0\0\0\0\x09\x0a", b"\x07", b""] {
        let request = server.build_request(
            reqwest::Method::POST,
            "/transaction.v1.TransactionService/CreateTransaction",
        );
        let reply = ApiClient::try_send(
            request.header("content-type", "application/grpc").body(malformed_frame),
        )
        .await;
        assert_eq!(reply.unwrap().headers["grpc-status"], "3", "{malformed_frame:?}");
    }
    assert_eq!(server.get("/v1/transactions").await.expect_ok()["transactions"], json!([]));
}

#[tokio::test]
#[ignore = "needs Python's grpcio: .ci/run installs it and sets ASSENT_TEST_FOREIGN"]
async fn client_generated_from_original_proto_is_compatible() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let mut client = tokio::process::Command::new(get_foreign_path("original-client"));
    let output = client.args([&server.address(), ADMIN_TOKEN]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let count_requests =
        |path| bank.list_paths().iter().filter(|received| *received == path).count();
    assert_eq!(
        (count_requests("/prepare"), count_requests("/commit"), count_requests("/compensate")),
        (4, 2, 2)
    );
}
