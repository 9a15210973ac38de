//! The command line, and the error messages for invalid configs.

use crate::harness::*;

#[tokio::test]
async fn demo_pays_once_despite_lost_reply() {
    let output = TestDirectory::new("").run_command(&["demo"]).await;
    output.assert_exit(
        0,
        &["transfer-2 is rolled_back", "did commit happen?", "Alice has 40 and Bob has 60"],
    );
}

#[tokio::test]
async fn init_writes_valid_config_and_does_not_overwrite() {
    let directory = TestDirectory::new("# mine");
    directory.run_command(&["init"]).await.assert_exit(1, &["cannot create assent.toml"]);
    directory.run_command(&["init", "--config", "new.toml"]).await.assert_exit(0, &[]);
    directory
        .run_command(&["check", "--config", "new.toml"])
        .await
        .assert_exit(0, &["ready to serve", "bank"]);

    let initial_config = std::fs::read_to_string(directory.path("new.toml")).unwrap();
    directory
        .write_file("assent.toml", format!("\u{feff}\r\n{}", initial_config.replace('\n', "\r\n")));
    directory.run_command(&["check"]).await.assert_exit(0, &["bank"]);
    directory.write_file("assent.toml", b"\xff\xfe[\0");
    directory.run_command(&["check"]).await.assert_exit(1, &["not UTF-8"]);
}

/// Each config in `bad_configs` has its expected message in a `.txt` file. `BLESS=1` rewrites them.
#[tokio::test]
async fn invalid_config_error_matches_snapshot() {
    let entries =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bad_configs")).unwrap();
    let configs: Vec<_> = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == "toml")
        .collect();
    assert!(!configs.is_empty());
    for config in configs {
        let output = TestDirectory::new(&std::fs::read_to_string(&config).unwrap())
            .run_command(&["check"])
            .await;
        if std::env::var_os("BLESS").is_some() {
            std::fs::write(config.with_extension("txt"), &output.text).unwrap();
        }
        let expected = std::fs::read_to_string(config.with_extension("txt")).unwrap();
        assert_eq!((output.code, output.text), (Some(1), expected), "{config:?}");
    }
}

#[tokio::test]
async fn inline_secret_in_config_is_rejected_and_not_printed() {
    let participant = "[participants.p]\nadapter = 'builtin:http'";
    let digest = "0".repeat(64);
    let nats = "[sinks]\nbus.nats = { subject = 's', servers";
    for (config, remedy) in [
        (format!("{participant}\nregistry_login = 'ops:hunter2'"), "give a secret as"),
        (format!("{participant}\nsecrets.other = 'hunter2'"), "give a secret as"),
        (format!("{participant}\npassword = 'hunter2'"), "unknown field"),
        (format!("{participant}\nAPI_Key = \"hunter2"), "string"),
        (
            format!("[participants.p]\nadapter = 'oci://ops:hunter2@h/a@sha256:{digest}'"),
            "`registry_login`",
        ),
        (format!("{nats} = ['nats://hunter2@h'] }}"), "take the login out"),
        (format!("{nats} = ['h:99999'], user = 'a@b' }}"), "HOST:PORT"),
        ("[callers.shop]\ntoken = 'hunter2'".into(), "give a secret as"),
        ("[callers.shop]\ntoken = hunter2".into(), "quoted"),
        ("[callers.shop]\ntoken = '''hunter2\n".into(), "string"),
        ("[callers]\nshop = 'hunter2'".into(), "invalid type: string"),
        ("[databases]\nshop = 'mysql://u:hunter2@h'".into(), "invalid type: string"),
        (format!("{participant}\nsecrets = {{\nbank = hunter2"), ""),
        (format!("{participant}\nsettings = {{ a = b, Authorization = 'hunter2' }}"), "quoted"),
        ("[participants.p.secrets]\nbank = 'hunter2".into(), "string"),
        (
            format!("{participant}\ntls = {{ certificate = '-----BEGIN hunter2', key = 'k' }}"),
            "PEM",
        ),
    ] {
        let output = TestDirectory::new(&config).run_command(&["check"]).await;
        output.assert_exit(1, &[remedy, &format!("assent.toml:{}:", config.lines().count())]);
        assert!(!output.text.contains("hunter2"), "{}", output.text);
    }
}

#[tokio::test]
async fn tx_commands_run_show_list_and_decide() {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| match (request.path.as_str(), request.repeat_count) {
        ("/hold/prepare", 0) => MockAction::Respond(503, "\x1b[2Jbusy\nforged".into()),
        ("/no/commit", _) => MockAction::from_status(409),
        _ => MockAction::Normal,
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let directory = &server.directory;
    directory.write_file(
        "order.json",
        format!("\u{feff}{:#}\r\n", json!({ "steps": [build_step("hold", "bank", "two-phase")] })),
    );
    directory
        .run_command(&["tx", "run", "order.json", "--id", "t"])
        .await
        .assert_exit(0, &["t  prepared", "assent tx commit t"]);

    let shown = directory.run_command(&["tx", "show", "t"]).await;
    shown.assert_exit(
        0,
        &["prepare, attempt 1", "unknown", "busy", "prepare, attempt 2", "it times out at"],
    );
    assert!(!shown.text.contains('\x1b') && !shown.text.contains("\nforged"), "{}", shown.text);

    let committed = directory.run_command(&["tx", "commit", "t", "--json"]).await;
    assert_eq!(serde_json::from_str::<Value>(&committed.text).unwrap()["state"], "committed");
    directory.run_command(&["tx", "rollback", "t"]).await.assert_exit(1, &["DECISION_CONFLICT"]);
    let refused = json!({ "id": "u", "steps": [build_step("no", "bank", "saga")] }).to_string();
    directory
        .run_command(&["tx", "run", &refused])
        .await
        .assert_exit(3, &["u  rolled_back: no was refused"]);
    let stuck = json!({ "steps": [build_step("no", "bank", "deferred")] }).to_string();
    directory
        .run_command(&["tx", "run", &stuck])
        .await
        .assert_exit(4, &["committing, parked", "a required call was refused"]);
    directory
        .run_command(&["tx", "list", "--limit", "2"])
        .await
        .assert_exit(0, &["rolled_back", "--cursor"]);
    directory
        .run_command(&["tx", "show", "missing"])
        .await
        .assert_exit(1, &["TRANSACTION_NOT_FOUND"]);
}

#[tokio::test]
async fn tx_run_without_response_explains_safe_retry() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let disconnecting_address = listener.local_addr().unwrap().to_string();
    let gateway = MockBank::start(true).await;
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    gateway.set_script(|_| MockAction::from_status(504));
    let directory = TestDirectory::new("");
    let steps = [build_step("pay", "bank", "saga")];
    for (request, advice) in [
        (json!({ "steps": steps }), "to try again safely, add `--id "),
        (json!({ "id": "mine", "steps": steps }), "it is safe to try again"),
    ] {
        for url in [&disconnecting_address, &gateway.url] {
            directory
                .run_command(&["tx", "run", &request.to_string(), "--url", url])
                .await
                .assert_exit(1, &[advice]);
        }
    }
}

#[tokio::test]
async fn tx_commit_without_decision_exits_nonzero() {
    let server = Server::start(&MockBank::start(true).await.format_participant("bank", "")).await;
    let steps = [build_step("hold", "bank", "two-phase"), build_step("pay", "bank", "pivot")];
    server.run_transaction(json!({ "id": "t", "commit": "manual", "steps": steps })).await;
    server
        .directory
        .run_command_line("participant pause bank --reason upgrade")
        .await
        .assert_exit(0, &[]);
    server
        .directory
        .run_command_line("tx commit t --wait 0.2")
        .await
        .assert_exit(4, &["t  prepared"]);
}

#[tokio::test]
async fn status_times_out_on_frozen_server() {
    let server = Server::start("").await;
    server.send_signal(rustix::process::Signal::STOP);
    server
        .directory
        .run_command_line("status")
        .await
        .assert_exit(1, &["no answer from", "timed out"]);
}

#[tokio::test]
async fn url_without_scheme_uses_https_when_ca_is_given() {
    let directory = TestDirectory::new("");
    let plain = MockBank::start(true).await;
    directory.write_file("ca.pem", rcgen::generate_simple_self_signed([]).unwrap().cert.pem());
    let address = plain.url.trim_start_matches("http://");
    directory
        .run_command_line(&format!("status --url {address} --ca ca.pem"))
        .await
        .assert_exit(1, &["https://"]);
    assert_eq!(plain.request_count(), 0);
}

#[tokio::test]
async fn invalid_config_is_reported_only_by_commands_that_need_it() {
    let mut directory = TestDirectory::new("");
    directory.env.remove("ASSENT_TOKEN");
    let server = directory.start_server().await;
    server.directory.write_file("assent.toml", "broken");
    server
        .directory
        .run_command_line("store backup copy.db --data assent-data")
        .await
        .assert_exit(0, &["Wrote"]);
    server.directory.run_command_line("nodes").await.assert_exit(0, &["serving"]);
    std::fs::remove_file(server.directory.path("assent-data/token")).unwrap();
    server.directory.run_command_line("nodes").await.assert_exit(1, &["--data", "assent.toml:1"]);
}

#[tokio::test]
async fn adapter_commands_create_inspect_and_call() {
    let bank = MockBank::start(true).await;
    let settings = "idempotent = true, auth = { bearer = { secret = 'token' } }";
    let mut directory = TestDirectory::new(&bank.format_participant_with_settings(
        "bank",
        settings,
        "secrets = { token = { env = 'BANK' } }",
    ));
    directory.env.insert("BANK", "s3cr3t-value".into());
    for (lang, file) in
        [("rust", "sdk/wit/adapter.wit"), ("python", "wit/adapter.wit"), ("js", "package.json")]
    {
        directory.run_command(&["adapter", "new", "--lang", lang, lang]).await.assert_exit(0, &[]);
        assert!(directory.path(lang).join(file).is_file());
        assert_contains(
            std::fs::read_to_string(directory.path(lang).join("assent.toml")).unwrap(),
            &format!("[participants.{lang}]"),
        );
    }
    directory
        .run_command(&["adapter", "new", "--lang", "js", "rust"])
        .await
        .assert_exit(1, &["cannot create rust"]);

    let inspected = directory.run_command(&["adapter", "inspect", "bank"]).await;
    inspected.assert_exit(
        0,
        &["sha256:", "idempotent in prepare", &bank.url, "token", "assent:adapter/http@1.1.0"],
    );
    directory
        .run_command(&["adapter", "inspect", "builtin:http"])
        .await
        .assert_exit(0, &["It refuses these settings"]);

    let called = directory
        .run_command(&[
            "adapter",
            "call",
            "bank",
            "--operation",
            "debit",
            "--input",
            r#"{"sum": 10.50}"#,
        ])
        .await;
    called.assert_exit(
        0,
        &["> POST http://", "/debit/commit", "< 200", r#"applied  {"sum": 10.50}"#, "of memory"],
    );
    assert!(!called.text.contains("s3cr3t"));
    assert_eq!(bank.list_requests()[0].headers["authorization"], "Bearer s3cr3t-value");
}
