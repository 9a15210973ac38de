//! `assent adapter test` passes correct adapters, and names the defect of each incorrect one.

use crate::harness::*;

/// Runs `assent adapter test` on participant `p`, observing its effects through `bank`.
async fn run_adapter_test(
    directory: &TestDirectory,
    bank: &MockBank,
    extra_arguments: &[&str],
) -> CommandOutput {
    let totals_url = format!("{}/totals", bank.url);
    let base_arguments = [
        "adapter",
        "test",
        "p",
        "--observe",
        &totals_url,
        "--call-timeout",
        "1s",
        "--settle",
        "1s",
    ];
    directory.run_command(&[&base_arguments[..], extra_arguments].concat()).await
}

/// Runs `assent adapter test` in `mode` on `builtin:http` with `settings`, against `bank`.
async fn run_http_adapter_test(bank: &MockBank, settings: &str, mode: &str) -> CommandOutput {
    run_adapter_test(
        &TestDirectory::new(&bank.format_participant_with_settings("p", settings, "")),
        bank,
        &["--mode", mode],
    )
    .await
}

#[tokio::test]
async fn inspect_shows_the_refinements() {
    let output = TestDirectory::new("")
        .run_command(&[
            "adapter",
            "inspect",
            "builtin:flowable",
            "--settings",
            r#"{"url": "http://127.0.0.1:9001"}"#,
        ])
        .await;
    output.assert_exit(0, &["minimum settle", "computed for each step"]);
}

#[tokio::test]
async fn accurate_declarations_pass() {
    let idempotent_bank = MockBank::start(true).await;
    let non_idempotent_bank = MockBank::start(false).await;
    let (a, b) = tokio::join!(
        run_http_adapter_test(&idempotent_bank, "idempotent = true", "two-phase"),
        run_http_adapter_test(&non_idempotent_bank, "idempotent = false", "saga")
    );
    for output in [a, b] {
        output.assert_exit(
            0,
            &[
                "ok    compensate, request 1, it is lost",
                "the rollback overtakes it",
                "Nothing that it declares",
            ],
        );
    }
}

#[tokio::test]
async fn false_idempotence_declaration_fails() {
    run_http_adapter_test(&MockBank::start(false).await, "idempotent = true", "saga")
        .await
        .assert_exit(
            3,
            &[
                "commit is declared idempotent, but the participant does not deduplicate a repeated request",
                "compensate is declared idempotent",
            ],
        );
}

#[tokio::test]
async fn compensation_without_barrier_fails() {
    let bank = MockBank::start(true).await;
    let shared_bank = bank.clone();
    bank.set_script(move |request| {
        match request.phase == "compensate"
            && shared_bank.list_effects(&request.transaction, &request.step).is_empty()
        {
            true => MockAction::from_status(200),
            false => MockAction::Normal,
        }
    });
    run_http_adapter_test(&bank, "idempotent = true", "saga")
        .await
        .assert_exit(3, &["block the late action", "1 of the checks"]);
}

#[tokio::test]
async fn incorrect_resolve_fails() {
    let test_constant_answer = async |applied: bool| {
        let bank = MockBank::start(false).await;
        bank.set_script(move |request| {
            if request.is_status {
                MockAction::Respond(200, json!({ "applied": applied }).to_string())
            } else {
                MockAction::Normal
            }
        });
        run_http_adapter_test(&bank, "idempotent = false", "deferred").await
    };
    let (yes, no) = tokio::join!(test_constant_answer(true), test_constant_answer(false));
    yes.assert_exit(3, &["`resolve` said that commit had happened, and it had not"]);
    no.assert_exit(3, &["`resolve` said that commit had not happened, and it had"]);
}

#[tokio::test]
async fn incorrect_resolve_of_idempotent_phase_fails() {
    let test_constant_answer = async |applied: bool| {
        let bank = MockBank::start(true).await;
        bank.set_action(
            "/commit/status",
            MockAction::Respond(200, json!({ "applied": applied }).to_string()),
        );
        run_http_adapter_test(&bank, "idempotent = true", "deferred").await
    };
    let (yes, no) = tokio::join!(test_constant_answer(true), test_constant_answer(false));
    yes.assert_exit(3, &["answered `applied` for a commit that was never sent", "1 of the checks"]);
    no.assert_exit(3, &["answered `not-applied` for a commit that was applied", "1 of the checks"]);
}

#[tokio::test]
async fn faulty_adapter_code_fails() {
    let test_faulty_adapter = async |idempotent, settings, operation, mode| {
        let bank = MockBank::start(idempotent).await;
        let directory = TestDirectory::new(&format_faulty_participant(
            "p",
            &format!("allow = ['{}']\nsettings = {{ {settings} }}", bank.url),
        ));
        let input = json!({ "url": bank.url, "method": "POST", "headers": { "idempotency-key": "{{id}}/s/commit" } });
        run_adapter_test(
            &directory,
            &bank,
            &["--operation", operation, "--mode", mode, "--input", &input.to_string()],
        )
        .await
    };
    let (unsafe_retry, stateful, no_compensation, no_effect) = tokio::join!(
        test_faulty_adapter(false, "idempotent = false", "fetch-careless", "deferred"),
        test_faulty_adapter(true, "reusable = true", "fetch-counting", "deferred"),
        test_faulty_adapter(true, "", "fetch", "saga"),
        test_faulty_adapter(true, "", "echo", "saga"),
    );
    unsafe_retry.assert_exit(3, &["answered `retry`, which claims no effect", "parks commit"]);
    stateful.assert_exit(3, &["declared reusable, but an earlier call changes"]);
    no_compensation.assert_exit(3, &["compensate answered applied, but the effect stayed"]);
    no_effect.assert_exit(1, &["a commit changed nothing"]);
}

#[tokio::test]
async fn recording_redacts_secrets_and_replays_offline() {
    const SECRET: &str = "s3cr3t/+value";
    let bank = MockBank::start(true).await;
    bank.set_script(|request| match request.path.as_str() {
        "/token" => MockAction::Respond(
            200,
            json!({ "access_token": "issued-t0ken", "token_type": "Bearer" }).to_string(),
        ),
        _ => MockAction::Normal,
    });
    let auth = format!(
        "token_url = '{}/token', client_id = 'a', secret = 'key', credentials_in_body = true",
        bank.url
    );
    let config = bank.format_participant_with_settings(
        "p",
        &format!("idempotent = true, auth.oauth2 = {{ {auth} }}"),
        "cache = true\nsecrets.key.env = 'KEY'",
    );
    let mut directory = TestDirectory::new(&config);
    directory.env.insert("KEY", SECRET.into());
    run_adapter_test(&directory, &bank, &["--record", "tape.json"])
        .await
        .assert_exit(0, &["request 2"]);
    let recording = std::fs::read_to_string(directory.path("tape.json")).unwrap();
    assert!(
        recording.contains("REDACTED")
            && !recording.contains("s3cr3t")
            && !recording.contains("issued-t0ken"),
        "{recording}"
    );

    directory.env.remove("KEY");
    let request_count_before = bank.request_count();
    let replay = ["adapter", "test", "p", "--replay", "tape.json"];
    directory.run_command(&replay).await.assert_exit(0, &["Nothing that it declares"]);
    directory
        .run_command(&[&replay[..], &["--input", "[1]"]].concat())
        .await
        .assert_exit(1, &["the recording has no POST"]);
    assert_eq!(bank.request_count(), request_count_before);
}
