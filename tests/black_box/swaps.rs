//! Tests hot-swapping of participants, and the versions that open transactions stay pinned to.

use std::{fs, sync::Arc};

use assent_capabilities::compute_digest;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

const HTTP_ADAPTER_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/adapters/shipped/http.wasm");

/// Formats the config of participant `p`, whose adapter `p.wasm` includes `tag` in its output.
fn format_tagged_config(tag: impl std::fmt::Display) -> String {
    format!(
        "[participants.p]\nadapter = 'p.wasm'\nsettings = {{ tag = '{tag}' }}\nbackoff = '5ms'\n"
    )
}

/// Starts a server whose participant `p` runs the faulty test adapter with `tag`.
async fn serve_with_tag(tag: &str) -> Server {
    let directory = TestDirectory::new(&format_tagged_config(tag));
    fs::copy(FAULTY_ADAPTER_PATH, directory.path("p.wasm")).unwrap();
    directory.start_server().await
}

/// Builds a request with one `echo` step on participant `p`.
fn build_echo_request(mode: &str) -> Value {
    json!({ "steps": [build_step("echo", "p", mode)] })
}

/// Runs a new transaction, and returns the tag of the version that served it.
async fn get_current_tag(server: &Server) -> Value {
    server.run_transaction(build_echo_request("saga")).await["steps"][0]["output"]["tag"].take()
}

/// Returns the participant versions that `/v1/adapters` lists.
async fn list_versions(server: &Server) -> Vec<Value> {
    server.get("/v1/adapters").await.expect_ok()["versions"].as_array().unwrap().clone()
}

#[tokio::test]
async fn open_transaction_finishes_on_pinned_version_after_file_is_deleted() {
    let bank = MockBank::start(true).await;
    let mut server = serve_with_tag("old").await;
    server.run_transaction(merge_json(build_echo_request("two-phase"), json!({ "id": "t" }))).await;
    server.reload_config(&bank.format_participant("p", "")).await;
    fs::remove_file(server.directory.path("p.wasm")).unwrap();
    server.restart().await;

    server
        .directory
        .run_command(&["adapter", "list"])
        .await
        .assert_exit(0, &["current  0", "retired  1"]);
    assert_eq!(
        server.send_decision("t", "commit").await.expect_ok()["steps"][0]["commit_output"]["tag"],
        "old"
    );
    assert_eq!(bank.list_paths(), [""; 0]);
    wait_until("the old version is dropped", async || list_versions(&server).await.len() == 1)
        .await;
}

#[tokio::test]
async fn open_transaction_uses_current_grants_and_parks_if_participant_is_removed() {
    let old_bank = MockBank::start(true).await;
    let new_bank = MockBank::start(true).await;
    let server = Server::start(&old_bank.format_participant("p", "")).await;
    server.run_transaction(merge_json(build_echo_request("two-phase"), json!({ "id": "t" }))).await;
    server.reload_config("# nobody").await;
    assert_eq!(
        server.send_decision("t", "commit").await.expect_ok()["steps"][0]["parked_reason"],
        "PARTICIPANT_REMOVED"
    );

    server.reload_config(&new_bank.format_participant("p", "")).await;
    server
        .wait_for_transaction("t", |view| {
            view["steps"][0]["last_error"].to_string().contains("is not granted")
        })
        .await;
    server
        .reload_config(
            &new_bank
                .format_participant("p", "")
                .replace("allow = [", &format!("allow = ['{}', ", old_bank.url)),
        )
        .await;
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
    assert_eq!((old_bank.request_count(), new_bank.request_count()), (2, 0));
}

#[tokio::test]
async fn edit_rename_symlink_swap_and_sighup_each_trigger_reload() {
    let server = serve_with_tag("first").await;
    let directory = &server.directory;
    fs::write(directory.path("assent.toml"), format_tagged_config("edited")).unwrap();
    wait_until("the edit is loaded", async || get_current_tag(&server).await == "edited").await;
    directory.write_file("assent.toml", format_tagged_config("signalled"));
    server.send_signal(rustix::process::Signal::HUP);
    wait_until("SIGHUP has reloaded the config", async || {
        get_current_tag(&server).await == "signalled"
    })
    .await;

    // An empty custom section changes the digest and nothing else.
    let build_variant =
        |name: u8| [fs::read(FAULTY_ADAPTER_PATH).unwrap(), vec![0, 2, 1, name]].concat();
    let is_current_version =
        async |wasm: &[u8]| list_versions(&server).await[0]["digest"] == compute_digest(wasm);
    directory.write_file("p.wasm", build_variant(b'a'));
    wait_until("the renamed file is loaded", async || {
        is_current_version(&build_variant(b'a')).await
    })
    .await;
    directory.write_file("b.wasm", build_variant(b'b'));
    std::os::unix::fs::symlink("b.wasm", directory.path("link")).unwrap();
    fs::rename(directory.path("link"), directory.path("p.wasm")).unwrap();
    wait_until("the link is followed", async || is_current_version(&build_variant(b'b')).await)
        .await;
    directory.run_command(&["reload"]).await.assert_exit(0, &["Changes to participants: none"]);
}

#[tokio::test]
async fn invalid_deployment_is_rejected_and_previous_version_keeps_serving() {
    let server = serve_with_tag("good").await;
    let directory = &server.directory;
    let valid_wasm = fs::read(FAULTY_ADAPTER_PATH).unwrap();
    let assert_reload_is_rejected = async |expected_message| {
        directory
            .run_command(&["reload"])
            .await
            .assert_exit(1, &[expected_message, "The old config keeps serving"]);
        assert_eq!(get_current_tag(&server).await, "good");
        assert_contains(server.get("/health").await.text, "degraded");
    };
    let unknown_import_wasm =
        wat::parse_str(r#"(component (import "db:query/all" (instance (export "run" (func)))))"#)
            .unwrap();
    for (wasm, expected_message) in [
        (valid_wasm[..valid_wasm.len() / 2].to_vec(), "corrupt or half written"),
        (Vec::new(), "not a WebAssembly file"),
        (wat::parse_str("(module)").unwrap(), "a core module, not a component"),
        (wat::parse_str("(component)").unwrap(), "does not fit the `assent:adapter` world"),
        (unknown_import_wasm, "db:query/all"),
    ] {
        directory.write_file("p.wasm", wasm);
        assert_reload_is_rejected(expected_message).await;
    }
    fs::remove_file(directory.path("p.wasm")).unwrap();
    assert_reload_is_rejected("cannot be read").await;
    for (config, expected_message) in [
        (format_tagged_config("new") + "digest = 'sha256:00'", "deploy the right file"),
        (
            format_tagged_config("new").replace("tag =", "problem ="),
            "participants.p.settings: <settings.problem>",
        ),
        (String::new(), "as if half written"),
    ] {
        directory.write_file("assent.toml", config);
        directory.write_file("p.wasm", &valid_wasm);
        assert_reload_is_rejected(expected_message).await;
    }
    directory.write_file(
        "assent.toml",
        format_tagged_config("new") + &format!("digest = '{}'", compute_digest(&valid_wasm)),
    );
    wait_until("the fixed config is loaded", async || get_current_tag(&server).await == "new")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn swaps_under_load_fail_no_transaction_and_mix_no_versions() {
    let server = Arc::new(serve_with_tag("0").await);
    let stop = CancellationToken::new();
    let spawn_client = |_| {
        let server = server.clone();
        let stop = stop.clone();
        let steps = ["a", "b", "c"]
            .map(|name| merge_json(build_step(name, "p", "saga"), json!({ "operation": "echo" })));
        tokio::spawn(async move {
            let mut tags = std::collections::HashSet::new();
            while !stop.is_cancelled() {
                let transaction = server.run_transaction(json!({ "steps": steps })).await;
                let get_tag = |index: usize| {
                    transaction["steps"][index]["output"]["tag"]
                        .as_str()
                        .expect("the step has an output tag")
                };
                assert!(get_tag(0) == get_tag(1) && get_tag(1) == get_tag(2), "{transaction}");
                tags.insert(get_tag(0).to_owned());
            }
            tags.len()
        })
    };
    let clients: Vec<_> = (0..8).map(spawn_client).collect();
    for swap in 1..=100 {
        server.reload_config(&format_tagged_config(swap)).await;
        assert_eq!(get_current_tag(&server).await, swap.to_string());
    }
    stop.cancel();
    for client in clients {
        assert!(client.await.unwrap() > 10, "the swaps did not overlap the load");
    }
    wait_until("one version is left", async || list_versions(&server).await.len() == 1).await;
}

#[tokio::test]
async fn oci_component_is_pulled_by_digest_and_loads_after_registry_stops() {
    let bank = MockBank::start(true).await;
    let wasm = fs::read(HTTP_ADAPTER_PATH).unwrap();
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": { "mediaType": "application/vnd.wasm.config.v0+json", "digest": compute_digest(b"{}"), "size": 2 },
        "layers": [{ "mediaType": "application/wasm", "digest": compute_digest(&wasm), "size": wasm.len() }],
    });
    let manifest = manifest.to_string();
    let blob_path = format!("/v2/bank/blobs/{}", compute_digest(&wasm));
    let digest = compute_digest(manifest.as_bytes());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let reference = format!("oci://{}/bank@", listener.local_addr().unwrap());
    // The stub returns the same manifest for every digest, as a tampered registry might.
    let routes =
        axum::Router::new().fallback(async move |uri: http::Uri| match uri.path() == blob_path {
            true => wasm,
            false => manifest.into_bytes(),
        });
    let stop = CancellationToken::new();
    let registry = tokio::spawn(
        axum::serve(listener, routes)
            .with_graceful_shutdown(stop.clone().cancelled_owned())
            .into_future(),
    );

    let format_config = |digest: &str| {
        bank.format_participant("p", "").replace("builtin:http", &format!("{reference}{digest}"))
    };
    let mut directory = TestDirectory::new(&format_config(&compute_digest(b"other")));
    directory.env.remove("ASSENT_CACHE");
    directory
        .run_command(&["serve", "--listen", "127.0.0.1:0"])
        .await
        .assert_exit(1, &["participants.p.adapter", "igest"]);
    directory.write_file("assent.toml", format_config(&digest));
    let mut server = directory.start_server().await;
    stop.cancel();
    registry.await.unwrap().unwrap();
    server.restart().await;
    assert_eq!(server.run_transaction(build_echo_request("saga")).await["state"], "committed");
}

#[tokio::test]
async fn registry_401_error_names_login_setting() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let reference =
        format!("oci://{}/bank@{}", listener.local_addr().unwrap(), compute_digest(b""));
    let routes = axum::Router::new().fallback(http::StatusCode::UNAUTHORIZED);
    tokio::spawn(axum::serve(listener, routes).into_future());

    let config =
        MockBank::start(true).await.format_participant("p", "").replace("builtin:http", &reference);
    TestDirectory::new(&config)
        .run_command(&["check"])
        .await
        .assert_exit(1, &["see `registry_login`"]);
}
