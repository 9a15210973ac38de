//! Tests that a config change is either applied or reported, and that no error reveals its values.

use tokio::net::TcpListener;

use crate::harness::{
    databases::{DatabaseKind, TestDatabase},
    tcp_proxy::TcpProxy,
    *,
};

const SHOP_CONFIG: &str = "[callers.shop]\ntoken.env = 'SHOP'\nparticipants = ['bank']\n";
const SHOP_TOKEN: &str = "the-token-of-the-shop";

#[tokio::test]
async fn rejected_config_values_are_redacted_everywhere() {
    const VALUE: &str = "sk_live_Zq7Xw2";
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let format_with_key = |line: &str| bank.format_participant("bank", line);
    let format_with_setting = |setting: &str| {
        bank.format_participant_with_settings("bank", &format!("idempotent = true, {setting}"), "")
    };
    let format_with_step = |line: &str| {
        format_with_key(&format!("[[flows.f.steps]]\nparticipant = 'bank'\nmode = 'saga'\n{line}"))
    };
    let cases = [
        (format_with_key("auth = 'Bearer @'"), ":6:1: participants.bank.auth: unknown field"),
        (format_with_key("pwd = '@'"), ":6:1: participants.bank.pwd: unknown field"),
        (format_with_key("pwd = @"), ":6:7: string values must be quoted"),
        (format_with_key("@"), ":6:15: key with no value"),
        (format_with_key("@=="), ":6:16: "),
        (
            format_with_key("cache = '@'"),
            "participants.bank.cache: invalid type: string \"<value>\"",
        ),
        (format_with_key("settle = 5 # @"), "participants.bank.settle: invalid type: integer"),
        (format_with_key("secrets.a.env = '@'"), "participants.bank.secrets: a: the variable"),
        (format_with_key("secrets.a.file = '@'"), "cannot read the secret's `file`: No such file"),
        (format_with_key("tls.ca = '@'"), "participants.bank.tls: cannot read the `ca` file"),
        (format_with_key("databases = ['@']"), "participants.bank.databases: none is named"),
        (
            format_with_key("").replace("builtin:http", "builtin:@"),
            "participants.bank.adapter: no adapter",
        ),
        (
            format_with_key("").replace("builtin:http", "@"),
            "participants.bank.adapter: the component file cannot be read",
        ),
        (
            format_with_setting("auth = 'Bearer @'"),
            "settings: auth: unknown variant `<settings.auth>`",
        ),
        (
            format_with_setting("auth.bearer.secret = '@'"),
            "the secret \"<settings.auth.bearer.secret>\"",
        ),
        (format_with_setting("modes = ['@']"), "settings: modes[0]: unknown variant"),
        (
            format_with_key("").replace("url = 'http", "url = 'https://H.test:443/@?a=http"),
            "is not granted",
        ),
        (
            format_faulty_participant("p", "settings.problem = '@'"),
            "participants.p.settings: <settings.problem>",
        ),
        (format_with_step("endpoint_url = 'https://h.test/@'"), "flows.f.steps.0.endpoint_url: "),
        (format_with_step("after = ['@']"), "flows.f.steps.0.after: no step is named"),
        ("callers.shop = { role = '@' }".into(), "callers.shop.role: unknown variant"),
        ("server.listen = '@'".into(), "server.listen: write it as HOST:PORT"),
        ("sinks.s.kafka = { topic = 't', brokers = ['@'] }".into(), "sinks.s: write each of"),
    ];
    let mut failures = Vec::new();
    for (config, expected) in cases {
        server.directory.write_file("assent.toml", config.replace('@', VALUE));
        // A reload by SIGHUP logs its error, whereas a reload through the API does not.
        server.send_signal(rustix::process::Signal::HUP);
        let reply = server.post("/v1/reload", "").await;
        let outputs = [
            reply.json["error"]["message"].as_str().unwrap_or_default().to_owned(),
            server.get("/health").await.json["config"].as_str().unwrap().to_owned(),
            server.directory.run_command_line("status").await.text,
            server.directory.run_command_line("check").await.text,
        ];
        let is_correct = |output: &String| {
            output.contains(expected) && output.contains("assent.toml:") && !output.contains("Zq7X")
        };
        failures.extend(outputs.into_iter().find(|output| !is_correct(output)));
    }
    assert!(failures.is_empty(), "{failures:#?}");
    wait_until("a refusal is logged", async || {
        server.directory.read_log().contains("old config keeps")
    })
    .await;
    assert!(!(server.directory.read_log() + &server.get("/v1/audit").await.text).contains("Zq7X"));
}

#[tokio::test]
async fn failing_jwks_url_is_redacted() {
    let provider = MockBank::start(true).await;
    provider.set_action("/jwks", MockAction::Disconnect);
    let config = format!("{}jwks = '{}/jwks?api_key=Zq7Xw2'", issuer::JWT_CONFIG, provider.url);
    let server = Server::start(&config).await;
    server.wait_until_health_contains("JWT_KEYS_FAILED").await;
    assert!(!(server.directory.read_log() + &server.get("/health").await.text).contains("Zq7X"));
}

/// Starts a server on the store at `store_url`, with the caller `shop` configured.
async fn serve_with_shop(bank: &MockBank, store_url: &str) -> Server {
    let mut directory = TestDirectory::new(&(bank.format_participant("bank", "") + SHOP_CONFIG))
        .with_store(store_url);
    directory.env.insert("SHOP", SHOP_TOKEN.into());
    directory.start_server().await
}

/// Writes a config without the caller `shop`, and waits for the reload to fail. The config also
/// changes the participant's settings, so that the reload must write a new version to the store.
async fn remove_shop_and_wait_for_reload_failure(server: &Server, bank: &MockBank) {
    server.directory.write_file(
        "assent.toml",
        bank.format_participant_with_settings("bank", "idempotent = false", ""),
    );
    wait_until("the reload fails", async || server.directory.read_log().contains("CONFIG_REFUSED"))
        .await;
}

/// Asserts that the token of `shop` is rejected as soon as `server` is ready again.
async fn assert_shop_is_removed(server: &Server, bank: &MockBank) {
    wait_until("the server is ready", async || server.get("/ready").await.status == 200).await;
    let request = json!({ "wait_seconds": 60, "steps": [build_step("a", "bank", "saga")] });
    let reply = server.with_token(SHOP_TOKEN).post("/v1/transactions", request).await;
    assert_eq!((bank.request_count(), reply.status), (0, 401));
    wait_until("the config is applied", async || {
        server.get("/health").await.json["config"] == "ok"
    })
    .await;
}

#[tokio::test]
async fn reload_is_retried_after_store_write_failure() {
    let bank = MockBank::start(true).await;
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let server = serve_with_shop(&bank, &db.url).await;
    db.query(
        "CREATE TRIGGER fail BEFORE INSERT ON assent_versions BEGIN SELECT RAISE(FAIL, 'full'); END",
    )
    .await;
    remove_shop_and_wait_for_reload_failure(&server, &bank).await;
    db.query("DROP TRIGGER fail").await;
    assert_shop_is_removed(&server, &bank).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn caller_removed_during_store_outage_is_rejected_after_recovery() {
    let bank = MockBank::start(true).await;
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    let proxy = TcpProxy::start(&db.url).await;
    let server = serve_with_shop(&bank, &proxy.url).await;
    let dead_store = TcpListener::bind("127.0.0.1:0").await.unwrap();
    proxy.redirect_to(&format!("postgres://{}", dead_store.local_addr().unwrap()));
    tokio::spawn(async move { while dead_store.accept().await.is_ok() {} });
    remove_shop_and_wait_for_reload_failure(&server, &bank).await;
    proxy.redirect_to(&db.url);
    assert_shop_is_removed(&server, &bank).await;
    drop(server);
    db.remove().await;
}

#[tokio::test]
async fn config_is_applied_once_missing_sink_secret_exists() {
    let bank = MockBank::start(true).await;
    let webhook = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let sink = webhook
        .format_webhook_sink("hook")
        .replace("secret.env = 'HOOK'", "secret.file = 'hook.secret'");
    server.directory.write_file("assent.toml", bank.format_participant("bank", &sink));
    server.wait_until_health_contains("CONFIG_REFUSED").await;
    server.directory.write_file("hook.secret", &server.directory.env["HOOK"]);
    wait_until("the config is applied", async || {
        server.get("/health").await.json["config"] == "ok"
    })
    .await;
    server.run_transaction(json!({ "steps": [build_step("a", "bank", "saga")] })).await;
    webhook.wait_for_request("/hook").await;
}

#[tokio::test]
async fn change_requiring_restart_is_reported() {
    let mut server = Server::start("retention.tombstones = '1d'").await;
    server.reload_config("retention.tombstones = '3650d'").await;
    server
        .directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["RESTART_REQUIRED", "[retention]"]);
    server.restart().await;
    server.directory.run_command_line("status").await.assert_exit(0, &[]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn node_without_sink_config_still_writes_events() {
    let bank = MockBank::start(true).await;
    let webhook = MockBank::start(true).await;
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    let with_sink =
        TestDirectory::new(&bank.format_participant("bank", &webhook.format_webhook_sink("hook")))
            .with_store(&db.url);
    let with_sink = with_sink.start_server().await;
    let mut without_sink = TestDirectory::new(&bank.format_participant("bank", ""))
        .with_store(&db.url)
        .start_server()
        .await;
    without_sink
        .run_transaction(json!({ "id": "t", "steps": [build_step("a", "bank", "saga")] }))
        .await;
    without_sink.send_signal(rustix::process::Signal::TERM);
    without_sink.wait_for_exit().await;
    wait_until("the commit event is delivered", async || {
        webhook.list_events().iter().any(|event| event["event_type"] == "transaction_committed")
    })
    .await;
    drop(with_sink);
    db.remove().await;
}
