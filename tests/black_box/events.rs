//! Event delivery: to sinks, to the dead-letter queue and to watch streams.

use std::{collections::BTreeMap, time::Duration};

use assent_api::proto::{
    WatchTransactionsRequest, transaction_service_client::TransactionServiceClient,
};
use async_nats::jetstream;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use rskafka::client::partition::{OffsetAt, UnknownTopicHandling};

use crate::{
    grpc::{build_authorized_request, create_channel},
    harness::{
        chaos::ChaosWorkload,
        databases::{DatabaseKind, TestDatabase, test_on_databases},
        services::{ExternalService, get_installed_path},
        *,
    },
};

/// Builds a request with the saga steps `a` and `b`.
fn build_saga(id: &str) -> Value {
    json!({ "id": id, "steps": [build_step("a", "bank", "saga"), build_step("b", "bank", "saga")] })
}

/// Maps the id of each of `events` to its type and step. Asserts that duplicates agree.
fn summarize_events(events: &[Value]) -> BTreeMap<String, String> {
    let mut summaries = BTreeMap::new();
    for event in events {
        let kind = format!(
            "{} {}",
            event["event_type"].as_str().unwrap(),
            event["details"]["step"].as_str().unwrap_or("")
        );
        let earlier = summaries.insert(event["id"].as_str().unwrap().to_owned(), kind.clone());
        assert!(earlier.is_none_or(|earlier| earlier == kind), "two events have the id of {event}");
    }
    summaries
}

/// Returns what `summarize_events` should give, derived from every transaction's history.
async fn derive_expected_events(api: &ApiClient) -> BTreeMap<String, String> {
    let mut summaries = BTreeMap::new();
    for id in api.list_transaction_ids("").await {
        let transaction = api.get_transaction(&id).await;
        let is_refused = |name: &str| {
            transaction["steps"]
                .as_array()
                .unwrap()
                .iter()
                .any(|step| step["name"] == name && step["state"] == "refused")
        };
        let changes = transaction["history"].as_array().unwrap().iter().filter_map(|entry| {
            let [event, detail, phase, step] =
                ["event", "detail", "phase", "step"].map(|key| entry[key].as_str().unwrap_or(""));
            let kind = match (event, detail, phase) {
                ("prepared", ..) => "transaction_prepared",
                ("decided_commit", ..) => "transaction_committing",
                ("decided_abort", ..) => "transaction_rolling_back",
                ("finished", "committed", _) => "transaction_committed",
                ("finished", ..) => "transaction_rolled_back",
                ("answered", "applied", "prepare") => "participant_prepared",
                ("answered", "applied", "commit") => "participant_committed",
                ("answered", "applied", _) => "participant_compensated",
                ("parked", ..) => "participant_parked",
                ("dropped", ..) if is_refused(step) => "participant_refused",
                _ => return None,
            };
            Some(format!("{kind} {step}"))
        });
        let changes = ["transaction_started ".into()].into_iter().chain(changes);
        summaries.extend(
            (1..).zip(changes).map(|(sequence, change)| (format!("{id}/{sequence}"), change)),
        );
    }
    summaries
}

/// Waits until the outbox has no events for any of `sinks`.
async fn wait_until_outbox_empty(api: &ApiClient, sinks: &[&str]) {
    for sink in sinks {
        let series = format!("assent_outbox_events{{sink=\"{sink}\"}}");
        wait_until("the outbox is empty", async || api.get_metric(&series).await == Some(0.0))
            .await;
    }
}

test_on_databases!(webhook_receives_signed_events_despite_outages_and_rejections, Sqlite);
async fn webhook_receives_signed_events_despite_outages_and_rejections(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let hook = MockBank::start(true).await;
    bank.set_script(|request| {
        if request.transaction == "undone" && request.step == "b" {
            MockAction::from_status(409)
        } else {
            MockAction::Normal
        }
    });
    hook.set_script(|_| MockAction::from_status(503));
    let config = bank.format_participant("bank", "") + &hook.format_webhook_sink("hook");
    let mut nodes =
        start_nodes_for_store(db, || TestDirectory::new(&config).with_store(&db.url)).await;
    for (id, node) in ["first", "poison", "undone"].into_iter().zip(nodes.iter().cycle()) {
        node.run_transaction(build_saga(id)).await;
    }
    nodes[0].wait_until_health_contains("SINK_DOWN").await;
    nodes[0].restart().await;

    let receiver = MockBank::start(true).await;
    receiver.set_script(|request| {
        if request.body.contains("poison/2") {
            MockAction::from_status(422)
        } else {
            MockAction::Normal
        }
    });
    for node in &nodes {
        node.reload_config(&config.replace(&hook.url, &receiver.url)).await;
    }
    wait_until_outbox_empty(&nodes[0], &["hook"]).await;
    let directory = &nodes[0].directory;
    let bodies = receiver.list_requests().into_iter().map(|request| request.body);
    let (rejected, accepted): (Vec<_>, Vec<_>) = bodies.partition(|body| body.contains("poison/2"));
    assert!(rejected.iter().filter(|body| body.matches("event_type").count() == 1).count() >= 3);
    let mut events: Vec<Value> =
        accepted.iter().flat_map(|body| serde_json::from_str::<Vec<_>>(body).unwrap()).collect();
    let mut expected = derive_expected_events(&nodes[0]).await;
    expected.remove("poison/2").unwrap();
    assert_eq!(summarize_events(&events), expected);
    events.retain(|event| event["event_type"] == "transaction_rolled_back");
    assert_eq!(events[0]["details"], json!({ "caller": "admin", "compensation_required": true }));
    for RecordedRequest { headers, body, .. } in receiver.list_requests() {
        let header = |name: &str| headers[format!("webhook-{name}")].to_str().unwrap();
        let key = hmac::Key::new(hmac::HMAC_SHA256, &b"abc".repeat(8));
        let content = format!("{}.{}.{body}", header("id"), header("timestamp"));
        assert_eq!(
            header("signature"),
            format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&key, content.as_bytes())))
        );
    }

    directory.run_command_line("events dead hook").await.assert_exit(0, &["poison/2", "422"]);
    directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["DEAD_LETTERS hook", "assent events replay hook"]);
    receiver.set_script(|_| MockAction::Normal);
    let event_count_before = receiver.list_events().len();
    directory
        .run_command_line("events replay hook --reason fixed")
        .await
        .assert_exit(0, &["events will be sent again"]);
    wait_until_outbox_empty(&nodes[0], &["hook"]).await;
    assert_eq!(receiver.list_events()[event_count_before]["id"], "poison/2");

    receiver.set_script(|_| MockAction::Disconnect);
    nodes[0].run_transaction(build_saga("late")).await;
    for node in &nodes {
        node.reload_config(&bank.format_participant("bank", "")).await;
    }
    nodes[0].wait_until_health_contains("SINK_REMOVED").await;
    directory
        .run_command_line("events discard hook --reason gone")
        .await
        .assert_exit(0, &["6 events were deleted"]);
    assert_eq!(db.query("SELECT sink FROM assent_outbox").await, [""; 0]);
}

test_on_databases!(watch_receives_events_from_other_nodes, Sqlite);
async fn watch_receives_events_from_other_nodes(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    let config = bank.format_participant("bank", "")
        + "[callers.shop]\ntoken.env = 'HOOK'\nparticipants = ['bank']";
    let nodes = start_nodes_for_store(db, || TestDirectory::new(&config).with_store(&db.url)).await;
    let watch_node = &nodes[0];
    let owner_node = nodes.last().unwrap();
    let shop = |node: &Server| node.with_token(&node.directory.env["HOOK"]);
    let mut caller_stream =
        shop(watch_node).build_request(reqwest::Method::GET, "/v1/events").send().await.unwrap();
    let (http, origin) = create_channel(watch_node);
    let mut client = TransactionServiceClient::with_origin(http, origin);
    let admin_stream = client
        .watch_transactions(build_authorized_request(WatchTransactionsRequest::default()))
        .await
        .unwrap();

    owner_node
        .run_transaction(json!({ "id": "secret", "steps": [build_step("a", "bank", "two-phase")] }))
        .await;
    let resumed =
        watch_node.build_request(reqwest::Method::GET, "/v1/events?transaction_id=secret");
    let resumed = resumed.header("last-event-id", "secret/2").send().await.unwrap();
    let (watched, _) = tokio::join!(
        watch_node.directory.run_command_line("tx watch secret"),
        owner_node.send_decision("secret", "commit")
    );
    watched.assert_exit(0, &["secret/1  transaction_started", "secret/6  transaction_committed"]);
    let resumed = resumed.text().await.unwrap();
    assert!(
        resumed
            .lines()
            .filter_map(|line| line.strip_prefix("id: secret/"))
            .eq(["3", "4", "5", "6"]),
        "{resumed}"
    );

    shop(owner_node).run_transaction(build_saga("mine")).await;
    let mut ids: Vec<_> =
        admin_stream.into_inner().take(12).map(|event| event.unwrap().id).collect().await;
    ids.sort();
    assert!(ids.iter().eq(derive_expected_events(watch_node).await.keys()));
    let mut text = String::new();
    while !text.contains("mine/6") {
        text += str::from_utf8(&caller_stream.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert!(text.contains("mine/1") && !text.contains("secret"));
}

#[tokio::test]
async fn published_event_schema_is_current() {
    let printed = TestDirectory::new("").run_command_line("events schema").await.text;
    assert_eq!(
        printed,
        read_project_file("docs/event.schema.json"),
        "write `assent events schema` there"
    );
}

/// Reads all of the topic `events` at `address`. Asserts that each key is in one partition.
async fn read_kafka_events(address: &str) -> Vec<Value> {
    let client = rskafka::client::ClientBuilder::new(vec![address.into()]).build().await.unwrap();
    let mut events = Vec::new();
    let mut partition_by_key = BTreeMap::new();
    for partition_index in 0..3 {
        let partition = client
            .partition_client("events", partition_index, UnknownTopicHandling::Retry)
            .await
            .unwrap();
        let mut next = 0;
        let end = partition.get_offset(OffsetAt::Latest).await.unwrap();
        while next < end {
            for fetched in partition.fetch_records(next, 1..1 << 20, 100).await.unwrap().0 {
                next = fetched.offset + 1;
                assert_eq!(
                    *partition_by_key.entry(fetched.record.key.unwrap()).or_insert(partition_index),
                    partition_index
                );
                events.push(serde_json::from_slice(&fetched.record.value.unwrap()).unwrap());
            }
        }
    }
    events
}

/// Connects to the NATS server at `address` with the test login.
async fn connect_jetstream(address: &str) -> jetstream::Context {
    let login =
        async_nats::ConnectOptions::with_user_and_password("assent".into(), "assent-test".into());
    jetstream::new(login.connect(address).await.unwrap())
}

/// Reads all of the stream `events` from the NATS server at `address`.
async fn read_nats_events(address: &str) -> Vec<Value> {
    let stream = connect_jetstream(address).await.get_stream("events").await.unwrap();
    let reader =
        stream.create_consumer(jetstream::consumer::pull::OrderedConfig::default()).await.unwrap();
    let messages =
        reader.messages().await.unwrap().take(stream.cached_info().state.messages as usize);
    messages
        .map(|message| serde_json::from_slice(&message.unwrap().payload).unwrap())
        .collect()
        .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka, NATS, Redis and PostgreSQL: .ci/run sets ASSENT_TEST_SERVICES and ASSENT_TEST_POSTGRES_URL"]
async fn outbox_survives_everything_crashing_and_delivers_exact_events() {
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (mut kafka, tls_address) =
        ExternalService::start_kafka(&(tls.signing_key.serialize_pem() + &tls.cert.pem())).await;
    let mut nats = ExternalService::start_nats().await;
    let mut redis = ExternalService::start_redis().await;
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    let client =
        rskafka::client::ClientBuilder::new(vec![kafka.address.clone()]).build().await.unwrap();
    client.controller_client().unwrap().create_topic("events", 3, 1, 30_000).await.unwrap();
    for (name, max_message_size) in [("events", -1), ("tiny", 10)] {
        let stream =
            jetstream::stream::Config { name: name.into(), max_message_size, ..Default::default() };
        connect_jetstream(&nats.address).await.create_stream(stream).await.unwrap();
    }

    let (mut workload, participants) = ChaosWorkload::start_participants("3s").await;
    let login = "user = 'assent', password.env = 'PASSWORD'";
    let format_nats_sink = |name| {
        format!(
            "[sinks.{name}]\nnats = {{ servers = ['{}'], subject = '{name}', {login} }}\n",
            nats.address
        )
    };
    let config = format!(
        "{participants}{}[sinks.kafka]
         kafka = {{ brokers = ['{tls_address}'], topic = 'events', tls.ca = 'ca.pem', sasl = 'SCRAM-SHA-512', {login} }}
         [rate_limits]
         redis.env = 'REDIS'
         each_caller.CreateTransaction.per_second = 10000\n",
        format_nats_sink("events")
    );
    let with_tiny = config.clone() + &format_nats_sink("tiny");
    let nodes = start_nodes_for_store(&db, || {
        let mut directory = TestDirectory::new(&config).with_store(&db.url);
        directory.env.extend([
            ("PASSWORD", "assent-test".into()),
            ("REDIS", format!("redis://{}", redis.address)),
        ]);
        directory.write_file("ca.pem", tls.cert.pem());
        directory
    });
    let mut nodes = nodes.await;
    workload.start_clients(&[nodes[0].api.clone(), nodes[1].api.clone()], 12);
    for broker in [&mut nats, &mut redis, &mut kafka] {
        for (round, node) in [0, 1, 0, 1].into_iter().enumerate() {
            tokio::time::sleep(Duration::from_millis(900)).await;
            if round == 2 {
                broker.kill();
            }
            nodes[node].restart().await;
        }
        broker.restart().await;
    }
    workload.stop_and_verify(&nodes[0]).await;
    wait_until_outbox_empty(&nodes[0], &["kafka", "events"]).await;

    let expected = derive_expected_events(&nodes[0]).await;
    let events = read_kafka_events(&kafka.address).await;
    println!("{} events, {} with repeats", expected.len(), events.len());
    for arrived in
        [summarize_events(&events), summarize_events(&read_nats_events(&nats.address).await)]
    {
        let mismatch =
            expected.iter().chain(&arrived).find(|(id, _)| expected.get(*id) != arrived.get(*id));
        assert_eq!(mismatch, None);
    }

    let directory = &nodes[0].directory;
    directory.write_file("events.json", json!(events).to_string());
    let check = "import json, sys, jsonschema_rs\n\
        schema = jsonschema_rs.validator_for(json.loads(sys.argv[1]), validate_formats=True)\n\
        assert not schema.is_valid({})\n\
        for event in json.load(open('events.json')): schema.validate(event)";
    let mut python = directory.build_command(get_installed_path("python/bin/python"));
    assert!(
        python
            .args(["-c", check, &read_project_file("docs/event.schema.json")])
            .status()
            .unwrap()
            .success()
    );

    for node in &nodes {
        node.reload_config(&with_tiny).await;
    }
    nodes[0]
        .begin_transaction(json!({ "id": "big", "steps": [build_step("saga0", "modern", "saga")] }))
        .await;
    wait_until("the oversized event is a dead letter", async || {
        directory.run_command_line("events dead tiny").await.text.contains("big/1")
    })
    .await;
    drop(nodes);
    db.remove().await;
}

#[tokio::test]
async fn webhook_throttling_alternate_requests_receives_whole_backlog() {
    let hook = MockBank::start(true).await;
    hook.set_script(|_| MockAction::from_status(503));
    let config = format_faulty_participant("bank", "settings.reusable = true")
        + &hook.format_webhook_sink("hook");
    let server = Server::start(&config).await;
    let echo = |index| {
        merge_json(
            build_step(&format!("s{index}"), "bank", "two-phase"),
            json!({ "operation": "echo" }),
        )
    };
    let steps: Vec<_> = (0..250).map(echo).collect();
    for _ in 0..3 {
        server.run_transaction(json!({ "commit": "auto", "steps": steps })).await;
    }

    let receiver = MockBank::start(true).await;
    receiver.set_script(|request| {
        if request.repeat_count % 2 == 0 {
            MockAction::from_status(429)
        } else {
            MockAction::Normal
        }
    });
    server.reload_config(&config.replace(&hook.url, &receiver.url)).await;
    wait_until_outbox_empty(&server, &["hook"]).await;
    assert_eq!(summarize_events(&receiver.list_events()).len(), 3 * (2 * 250 + 4));
}

#[tokio::test]
async fn webhook_with_rate_and_batch_limits_progresses_past_rejected_event() {
    let hook = MockBank::start(true).await;
    hook.set_script(|_| MockAction::from_status(503));
    let config = MockBank::start(true).await.format_participant("bank", "")
        + &hook.format_webhook_sink("hook");
    let server = Server::start(&config).await;
    for index in 0..20 {
        server.run_transaction(build_saga(&format!("t{index}"))).await;
    }

    let receiver = MockBank::start(true).await;
    receiver.set_script(|request| match request.body.matches("event_type").count() {
        70.. => MockAction::Block,
        _ if request.repeat_count % 3 == 2 => MockAction::from_status(429),
        _ if request.body.contains("t3/2") => MockAction::from_status(422),
        _ => MockAction::Normal,
    });
    server.reload_config(&config.replace(&hook.url, &receiver.url)).await;
    wait_until_outbox_empty(&server, &["hook"]).await;
    server.directory.run_command_line("events dead hook").await.assert_exit(0, &["t3/2"]);
}

#[tokio::test]
#[ignore = "needs NATS: set ASSENT_TEST_SERVICES, as .ci/run does"]
async fn two_sinks_on_one_stream_each_receive_every_event() {
    let nats = ExternalService::start_nats().await;
    let bank = MockBank::start(true).await;
    let login =
        async_nats::ConnectOptions::with_user_and_password("assent".into(), "assent-test".into());
    let name = "both".into();
    let subjects = vec!["both.>".into()];
    let stream = jetstream::stream::Config { name, subjects, ..Default::default() };
    let stream =
        jetstream::new(login.connect(&nats.address).await.unwrap()).create_stream(stream).await;
    let sink = |name| {
        format!(
            "[sinks.{name}.nats]\nservers = ['{}']\nsubject = 'both.{name}'\nuser = 'assent'\npassword.env = 'NATS'\n",
            nats.address
        )
    };
    let mut directory =
        TestDirectory::new(&(bank.format_participant("bank", "") + &sink("a") + &sink("b")));
    directory.env.insert("NATS", "assent-test".into());
    let server = directory.start_server().await;
    server.run_transaction(build_saga("t")).await;
    wait_until_outbox_empty(&server, &["a", "b"]).await;
    assert_eq!(stream.unwrap().info().await.unwrap().state.messages, 2 * 6);
}
