//! Tests that a faulty adapter is stopped with an error code and reaches only its grants.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::harness::*;

/// Runs `operation` as a one-step saga until it finishes or parks, and returns the step's view.
async fn run_single_step(
    server: &Server,
    participant: &str,
    operation: &str,
    input: Value,
) -> Value {
    let single_step =
        merge_json(build_step(operation, participant, "saga"), json!({ "input": input }));
    server.run_transaction(json!({ "steps": [single_step] })).await["steps"][0].take()
}

#[tokio::test]
async fn each_adapter_fault_is_contained_and_reports_its_error_code() {
    let single_attempt_config = "park_after = 1\nbackoff = '1h'\nbreaker = { failures = 100 }";
    let config = format_faulty_participant(
        "bad",
        &format!(
            "{single_attempt_config}\nsettings = {{ reusable = true }}\nlimits = {{ memory = '16MiB' }}"
        ),
    ) + &format_faulty_participant(
        "slow",
        &format!("{single_attempt_config}\ncall_timeout = '300ms'"),
    ) + &format_faulty_participant(
        "many",
        &format!("{single_attempt_config}\nlimits = {{ total_memory = '8MiB' }}"),
    );
    let server = Server::start(&config).await;
    let cases = [
        ("slow", "spin", "CALL_TIMEOUT", "`call_timeout` of 300ms"),
        ("bad", "hog", "MEMORY_LIMIT", "`limits.memory` of 16.0 MiB"),
        ("many", "hog", "MEMORY_LIMIT", "`limits.total_memory` of 8.0 MiB"),
        ("bad", "recurse", "TRAP", "call stack exhausted"),
        ("bad", "trap", "TRAP", "unreachable"),
        ("bad", "flood", "LOG_LIMIT", "over 1 MiB"),
        ("bad", "huge", "BAD_OUTPUT", "the limit is 1 MiB"),
        ("bad", "garbage", "BAD_OUTPUT", "not JSON"),
        ("bad", "recall", "NOT_GRANTED", "participants.bad.cache"),
    ];
    for (participant, operation, code, expected_message) in cases {
        let failed_step = run_single_step(&server, participant, operation, json!({})).await;
        assert_eq!(failed_step["last_error"]["code"], code, "{failed_step}");
        assert_contains(&failed_step["last_error"]["message"], expected_message);
        assert_eq!(failed_step["work"]["in_doubt"], true);
        if participant != "slow" {
            assert_eq!(
                run_single_step(&server, participant, "echo", json!(1)).await["output"]["input"],
                1
            );
        }
    }
    assert!(!server.directory.read_log().contains("flood flood"));
}

#[tokio::test]
async fn attempt_count_survives_restart_until_trapping_step_parks() {
    let mut server =
        Server::start(&format_faulty_participant("bad", "park_after = 5\nbackoff = '50ms'")).await;
    server
        .begin_transaction(json!({ "id": "t", "steps": [build_step("trap", "bad", "deferred")] }))
        .await;
    server
        .wait_for_transaction("t", |view| view["steps"][0]["work"]["attempts"].as_u64() >= Some(2))
        .await;
    server.restart().await;
    let parked = server.wait_for_transaction("t", |view| view["parked"] == true).await;
    let events_before_parking =
        parked["history"].as_array().unwrap().iter().take_while(|event| event["event"] != "parked");
    assert_eq!(events_before_parking.filter(|event| event["reason"]["code"] == "TRAP").count(), 5);
}

#[tokio::test]
async fn instance_is_reused_only_if_declared_reusable_and_for_same_participant() {
    let reusable = "settings = { reusable = true }";
    let server = Server::start(
        &(format_faulty_participant("fresh", "")
            + &format_faulty_participant("a", reusable)
            + &format_faulty_participant("b", reusable)),
    )
    .await;
    let mut call_counts = Vec::new();
    for participant in ["fresh", "fresh", "a", "a", "b"] {
        call_counts.push(
            run_single_step(&server, participant, "echo", json!({})).await["output"]["calls"]
                .take(),
        );
    }
    assert_eq!(call_counts, [1, 1, 1, 2, 1]);
}

#[tokio::test]
async fn secrets_and_caches_are_isolated_per_participant() {
    let directory = TestDirectory::new(
        &(format_faulty_participant("a", "cache = true\nsecrets = { key = { file = 'key' } }")
            + &format_faulty_participant("b", "cache = true")),
    );
    directory.write_file("key", "first\n");
    let server = directory.start_server().await;
    let read_secret = async |participant| {
        run_single_step(&server, participant, "secret", json!({ "name": "key" })).await
    };
    assert_eq!(read_secret("a").await["output"]["value"], "first");
    assert_contains(
        &read_secret("b").await["last_error"],
        "not granted; add it to participants.b.secrets",
    );

    // An invalid config must not block the rotation of a secret.
    server.directory.write_file("assent.toml", "[broken");
    server.directory.write_file("key", "second\n");
    wait_until("the new secret is read", async || {
        read_secret("a").await["output"]["value"] == "second"
    })
    .await;

    run_single_step(&server, "a", "remember", json!({ "key": "k", "value": "mine" })).await;
    for (participant, value) in [("a", json!("mine")), ("b", json!(null))] {
        assert_eq!(
            run_single_step(&server, participant, "recall", json!({ "key": "k" })).await["output"],
            json!({ "value": value })
        );
    }
}

#[tokio::test]
async fn outbound_requests_are_restricted_to_allow_list() {
    let granted = MockBank::start(true).await;
    let other = MockBank::start(true).await;
    let localhost_url = granted.url.replace("127.0.0.1", "localhost");
    let wildcard_url = granted.url.replace("127.0.0.1", "*");
    let config = format_faulty_participant(
        "exact",
        &format!(
            "allow = ['{}/api']\nlimits = {{ response = '1KiB' }}\npark_after = 1",
            granted.url
        ),
    ) + &format_faulty_participant("named", &format!("allow = ['{localhost_url}']"))
        + &format_faulty_participant("wild", &format!("allow = ['{wildcard_url}']"))
        + &format_faulty_participant(
            "ranged",
            &format!("allow = ['{wildcard_url}', '127.0.0.0/8']"),
        );
    let server = Server::start(&config).await;
    let fetch =
        async |participant, input| run_single_step(&server, participant, "fetch", input).await;
    let api_url = format!("{}/api", granted.url);

    let denied_cases = [
        ("exact", json!({ "url": format!("{}/api", other.url) }), "participants.exact.allow"),
        ("exact", json!({ "url": format!("{api_url}/../admin") }), "/admin is not granted"),
        (
            "exact",
            json!({ "url": api_url, "headers": { "Host": "other" } }),
            "only the host may set",
        ),
        ("exact", json!({ "url": api_url, "headers": { "a": "b\r\nc: d" } }), "control character"),
        ("exact", json!({ "url": api_url, "method": "CONNECT" }), "not allowed"),
        ("wild", json!({ "url": granted.url }), "not granted"),
        ("wild", json!({ "url": localhost_url }), "only private addresses"),
    ];
    for (participant, input, expected_message) in denied_cases {
        assert_contains(&fetch(participant, input).await["last_error"], expected_message);
    }
    assert_eq!((granted.request_count(), other.request_count()), (0, 0));

    for (participant, url) in [
        ("exact", &api_url),
        ("named", &localhost_url),
        ("ranged", &localhost_url),
        ("ranged", &api_url),
    ] {
        assert_eq!(
            fetch(participant, json!({ "url": url })).await["output"]["status"],
            200,
            "{participant}"
        );
    }
    let echoed = fetch("exact", json!({ "url": api_url, "body": "x".repeat(2000) })).await;
    assert_contains(&echoed["last_error"], "`limits.response` of 1024 bytes");
}

#[tokio::test]
async fn no_request_is_sent_after_send_deadline() {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| match request.path.as_str() {
        "/blocker" => MockAction::Delay(std::time::Duration::from_millis(1600)),
        "/slow" => MockAction::Delay(std::time::Duration::from_millis(3200)),
        _ => MockAction::Normal,
    });
    let participant_config = format!(
        "allow = ['{}']\ncall_timeout = '4s'\nlimits = {{ concurrency = 1 }}\npark_after = 1",
        bank.url
    );
    let server = Server::start(&format_faulty_participant("late", &participant_config)).await;
    let format_url = |path| format!("{}/{path}", bank.url);
    // Queuing for the only slot makes the call pass its send deadline without timing out.
    server.begin_transaction(json!({ "steps": [merge_json(build_step("fetch", "late", "saga"), json!({ "input": { "url": format_url("blocker") } }))] })).await;
    bank.wait_for_request("/blocker").await;
    let failed_step = run_single_step(
        &server,
        "late",
        "fetch-twice",
        json!({ "first": format_url("slow"), "second": format_url("second") }),
    )
    .await;
    assert_contains(&failed_step["last_error"], "time to send has passed");
    assert_eq!(bank.list_paths(), ["/blocker", "/slow"]);
}

#[tokio::test]
async fn private_ca_and_client_certificate_work_over_http1_and_http2() {
    tokio::join!(check_mutual_tls("http/1.1"), check_mutual_tls("h2"));
}

/// Calls a bank that requires a client certificate and negotiates the ALPN `protocol`. Asserts that
/// only the participant with both the CA and a certificate succeeds, and that it reuses
/// connections.
async fn check_mutual_tls(protocol: &str) {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "Test CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf =
        CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(authority.der().clone()).unwrap();
    let verifier =
        rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let tls = (rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap())
    .with_client_cert_verifier(verifier.build().unwrap())
    .with_single_cert(vec![leaf.der().clone()], key.serialize_der().try_into().unwrap());
    let mut tls = tls.unwrap();
    tls.alpn_protocols = vec![protocol.into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let connection_count = Arc::new(AtomicUsize::new(0));
    let shared_connection_count = connection_count.clone();
    let mut bank = MockBank::start_with_acceptor(true, move |stream| {
        shared_connection_count.fetch_add(1, SeqCst);
        let handshake = acceptor.accept(stream);
        async move { handshake.await.ok() }
    })
    .await;
    bank.url = bank.url.replace("http:", "https:");

    let authenticated_config = bank.format_participant(
        "known",
        "tls = { ca = 'ca.pem', certificate = 'leaf.pem', key = 'key.pem' }",
    );
    let config = authenticated_config.clone()
        + &bank.format_participant("anonymous", "tls = { ca = 'ca.pem' }\npark_after = 1")
        + &bank.format_participant("distrustful", "park_after = 1");
    let directory = TestDirectory::new(&config);
    directory.write_file("ca.pem", format!("\u{feff}{}", authority.pem().replace('\n', "\r\n")));
    directory.write_file("leaf.pem", leaf.pem());
    directory.write_file("key.pem", key.serialize_pem());
    let server = directory.start_server().await;
    assert_eq!(run_single_step(&server, "anonymous", "a", json!({})).await["parked"], true);
    assert_contains(
        &run_single_step(&server, "distrustful", "a", json!({})).await["last_error"],
        "UnknownIssuer",
    );
    // Parked steps keep retrying, so remove their participants before counting connections.
    server.reload_config(&authenticated_config).await;
    let initial_connection_count = connection_count.load(SeqCst);
    let steps = ["b", "c", "d"].map(|name| build_step(name, "known", "saga"));
    assert_eq!(server.run_transaction(json!({ "steps": steps })).await["state"], "committed");
    assert_eq!(bank.list_paths(), ["/b/commit", "/c/commit", "/d/commit"]);
    assert_eq!(bank.list_requests()[0].headers.contains_key("host"), protocol != "h2");
    assert!(
        connection_count.load(SeqCst) - initial_connection_count < 3,
        "each request made a connection"
    );
}

#[tokio::test]
async fn oauth_token_is_cached_and_renewed_after_401() {
    let bank = MockBank::start(true).await;
    let issuer = MockBank::start(true).await;
    issuer.set_script(|request| {
        MockAction::Respond(
            200,
            json!({ "access_token": format!("t{}", request.repeat_count), "token_type": "Bearer" })
                .to_string(),
        )
    });
    bank.set_script(|request| {
        if request.step == "c" && request.headers["authorization"] == "Bearer t0" {
            MockAction::from_status(401)
        } else {
            MockAction::Normal
        }
    });
    let mut directory = TestDirectory::new(&format!(
        "[participants.bank]\nadapter = 'builtin:http'\nallow = ['{0}', '{1}']\ncache = true\n\
         secrets = {{ client = {{ env = 'CLIENT' }} }}\n[participants.bank.settings]\nurl = '{0}'\nidempotent = true\n\
         auth.oauth2 = {{ token_url = '{1}/token', client_id = 'assent', secret = 'client' }}",
        bank.url, issuer.url
    ));
    directory.env.insert("CLIENT", "shh".into());
    let server = directory.start_server().await;
    let transaction = server
        .run_transaction(
            json!({ "steps": (["a", "b", "c"].map(|name| build_step(name, "bank", "saga"))) }),
        )
        .await;
    assert_eq!((transaction["state"].as_str(), issuer.request_count()), (Some("committed"), 2));
}

#[tokio::test]
async fn demo_runs_under_address_space_and_data_limits() {
    for limit in ["-v", "-d"] {
        let directory = TestDirectory::new("");
        let line = format!("ulimit {limit} 4000000 && exec \"$0\" demo");
        let mut shell = tokio::process::Command::from(directory.build_command("sh"));
        let output =
            shell.args(["-c", &line, env!("CARGO_BIN_EXE_assent")]).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
