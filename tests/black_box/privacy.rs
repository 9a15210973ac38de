//! Puts a marker in every private field, and checks that no output or stored file reveals it.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;

use crate::harness::{
    databases::{DatabaseKind, PrivateServers},
    *,
};

const MARKER: &str = "MARKER-4417-PRIVATE";
/// A positive control: ids are not private, so the search must find this one.
const PUBLIC_ID: &str = "public-transaction-id";

/// Returns the files under `path` that contain any of `texts`, ignoring case, one per line.
fn find_files_containing(path: &Path, texts: &[String]) -> String {
    let mut grep = std::process::Command::new("grep");
    grep.env("LC_ALL", "C").args([
        "-r",
        "-l",
        "-a",
        "-i",
        "-F",
        "-D",
        "skip",
        "-e",
        &texts.join("\n"),
    ]);
    String::from_utf8(grep.arg(path).output().unwrap().stdout).unwrap()
}

/// Checks the store, archive, log, events, traces and metrics for `MARKER` in several encodings.
/// `store` is the URL and data directory of a shared database; `None` uses SQLite.
async fn assert_marker_is_not_leaked(store: Option<(&str, &Path)>) {
    let [bank, webhook, collector] =
        [MockBank::start(false).await, MockBank::start(true).await, MockBank::start(true).await];
    bank.set_script(|received| match (&*received.step, received.repeat_count) {
        ("flaky", 0) => MockAction::Respond(429, MARKER.into()),
        ("refuses" | "amended", 0) if received.phase == "commit" => {
            MockAction::Respond(409, MARKER.into())
        }
        ("marked", _) => MockAction::Respond(422, MARKER.into()),
        _ => MockAction::Normal,
    });
    webhook.set_script(|received| {
        if received.body.contains("parked") {
            MockAction::Respond(400, MARKER.into())
        } else {
            MockAction::Normal
        }
    });
    let config = [
        bank.format_participant_with_settings(
            "bank",
            "idempotent = false, auth.bearer.secret = 'key'",
            "secrets.key.env = 'SECRET'",
        ),
        format_faulty_participant("talker", &format!("settings = {{ tag = '{MARKER}' }}")),
        webhook.format_webhook_sink("hook"),
        format!(
            "[traces]\nendpoint = '{}/v1/traces'\n[retention]\narchive = 'old'\nfailed = '1ms'",
            collector.url
        ),
    ];
    let mut directory = TestDirectory::new(&config.concat());
    directory.env.extend([("ASSENT_LOG", "trace".into()), ("SECRET", MARKER.into())]);
    if let Some((url, _)) = store {
        directory = directory.with_store(url);
    }
    let mut server = directory.start_server().await;
    let build_marked_step = |name, participant, mode, repeat_count| {
        merge_json(
            build_step(name, participant, mode),
            json!({ "input": { "text": MARKER.repeat(repeat_count) }, "resource_id": MARKER }),
        )
    };
    let build_request = |id, steps| json!({ "id": id, "description": MARKER, "context": MARKER, "locks": [MARKER], "steps": steps });
    let steps = [
        build_marked_step("flaky", "bank", "saga", 1000),
        build_marked_step("log", "talker", "saga", 1),
        build_marked_step("refuses", "bank", "saga", 1),
    ];
    assert_eq!(
        server.run_transaction(build_request("failed", json!(steps))).await["state"],
        "rolled_back"
    );
    assert_eq!(
        server.get_transaction("failed").await["history"].to_string().matches(MARKER).count(),
        4
    );
    server
        .run_transaction(build_request(
            PUBLIC_ID,
            json!([
                build_marked_step("amended", "bank", "deferred", 1),
                build_marked_step("marked", "bank", "deferred", 1)
            ]),
        ))
        .await;
    for (step, action_fields) in [
        ("amended", json!({ "action": "amend", "input": MARKER })),
        ("marked", json!({ "action": "mark_applied", "output": MARKER })),
    ] {
        let repair = merge_json(
            action_fields,
            json!({ "transaction_id": PUBLIC_ID, "step": step, "reason": MARKER }),
        );
        wait_until("the step is repaired", async || {
            server.post("/v1/repairs", &repair).await.status == 200
        })
        .await;
    }
    server
        .post("/v1/transactions", json!({ "steps": MARKER }))
        .await
        .assert_error(400, "INVALID_REQUEST");
    server
        .with_token(MARKER)
        .get(&format!("/v1/transactions/{MARKER}"))
        .await
        .assert_error(401, "UNAUTHENTICATED");
    wait_until("the failed transaction is archived", async || {
        server.list_transaction_ids("").await == [PUBLIC_ID]
    })
    .await;
    wait_until("the commit event is delivered", async || {
        webhook.list_events().iter().any(|event| event["event_type"] == "transaction_committed")
    })
    .await;
    server.wait_until_health_contains("DEAD_LETTERS").await;
    server.directory.write_file("assent.toml", format!("callers.shop.token = '{MARKER}'"));
    wait_until("the config is rejected", async || {
        server.directory.read_log().contains("CONFIG_REFUSED")
    })
    .await;
    let metrics = server.get("/metrics").await.text + &server.get("/health").await.text;
    server.send_signal(Signal::TERM);
    server.wait_for_exit().await;

    let directory = &server.directory;
    let concat_request_bodies = |receiver: &MockBank| {
        receiver
            .list_requests()
            .iter()
            .flat_map(|received| received.bytes.to_vec())
            .collect::<Vec<_>>()
    };
    directory.write_file("metrics", metrics);
    directory.write_file("events", concat_request_bodies(&webhook));
    directory.write_file("traces", concat_request_bodies(&collector));
    std::fs::remove_file(directory.path("assent.toml")).unwrap();
    let database = store.map_or(directory.path("assent-data"), |(_, files)| files.into());
    for path in
        [&database, &directory.path("log"), &directory.path("events"), &directory.path("traces")]
    {
        assert_ne!(find_files_containing(path, &[PUBLIC_ID.into()]), "", "{path:?}");
    }
    assert_eq!(directory.read_files("old").len(), 1);
    let base64 = (0..3).map(|shift| BASE64_STANDARD.encode(&MARKER[shift..shift + 15]));
    let as_numbers = MARKER.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>();
    let encodings =
        [MARKER.into(), hex::encode(MARKER), as_numbers.join(","), as_numbers.join(", ")];
    let encodings: Vec<_> = base64.chain(encodings).collect();
    assert_eq!(
        find_files_containing(&directory.path(""), &encodings)
            + &find_files_containing(&database, &encodings),
        ""
    );
}

#[tokio::test]
async fn private_data_is_not_leaked_on_sqlite() {
    assert_marker_is_not_leaked(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and MySQL installed, as .ci/run does"]
async fn private_data_is_not_leaked_on_shared_stores() {
    for kind in [DatabaseKind::Postgres, DatabaseKind::MySql] {
        let servers = PrivateServers::new();
        assert_marker_is_not_leaked(Some((&servers.start(kind).await.url, servers.path()))).await;
    }
}
