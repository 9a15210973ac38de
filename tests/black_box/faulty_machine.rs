//! Tests disk faults and clock skew, which `harness/faulty_machine.rs` injects into the server.

use std::fs;

use crate::harness::{
    chaos::{ChaosWorkload, hash_to_range},
    databases::{TestDatabase, test_on_databases},
    *,
};

/// Compiles the fault injection library and sets `LD_PRELOAD` so that the server loads it.
fn preload_fault_injector(mut directory: TestDirectory) -> TestDirectory {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/black_box/harness/faulty_machine.rs");
    let library = directory.path("faults.so");
    let mut rustc = std::process::Command::new("rustc");
    rustc.args([source, "--edition=2024", "--crate-type=cdylib", "-o"]).arg(&library);
    assert!(rustc.status().unwrap().success());
    fs::create_dir(directory.path("flushed")).unwrap();
    directory.env.insert("LD_PRELOAD", library.display().to_string());
    directory
}

/// Kills `server`, reverts its store files to their last flushed contents, and restarts it.
async fn simulate_power_loss(server: &mut Server) {
    server.kill();
    for name in ["assent.db", "assent.db-wal", "assent.db-shm"] {
        let file = server.directory.path("assent-data").join(name);
        fs::remove_file(&file).unwrap();
        let _never_flushed = fs::copy(server.directory.path("flushed").join(name), file);
    }
    server.restart().await;
}

/// Builds a request for a one-step saga on `bank`.
fn build_saga(id: &str) -> Value {
    json!({ "id": id, "steps": [build_step("a", "bank", "saga")] })
}

#[tokio::test]
async fn simulated_power_loss_drops_only_unflushed_writes() {
    let bank = MockBank::start(true).await;
    let mut server =
        preload_fault_injector(TestDirectory::new(&bank.format_participant("bank", "")))
            .start_server()
            .await;
    server.run_transaction(build_saga("flushed")).await;
    server.directory.write_file("flushes-do-nothing", "");
    server.run_transaction(build_saga("lied-about")).await;
    simulate_power_loss(&mut server).await;
    assert_eq!(server.list_transaction_ids("state=committed").await, ["flushed"]);
}

/// Runs load while cycling through power loss, a full disk and failing flushes.
#[tokio::test(flavor = "multi_thread")]
async fn store_survives_everything_in_disk_fault_cycle() {
    let (mut workload, config) = ChaosWorkload::start_participants("2s").await;
    let mut server = preload_fault_injector(TestDirectory::new(&config)).start_server().await;
    workload.start_clients(std::slice::from_ref(&server.api), 12);
    for (round, fault) in
        ["", "disk-is-full", "", "flushes-fail"].iter().cycle().take(20).enumerate()
    {
        workload.run_for(200 + hash_to_range(round, 500)).await;
        if !fault.is_empty() {
            server.directory.write_file(fault, "");
            wait_until("the server is not ready", async || {
                server.get("/ready").await.status == 503
            })
            .await;
            // In half of the rounds, power is lost before the disk recovers.
            if round % 8 < 4 {
                server.kill();
            }
            fs::remove_file(server.directory.path(fault)).unwrap();
        }
        if fault.is_empty() || round % 8 < 4 {
            simulate_power_loss(&mut server).await;
        }
        wait_until("the server is ready", async || server.get("/ready").await.status == 200).await;
    }
    workload.stop_and_verify(&server).await;
}

test_on_databases!(deadlines_leases_and_retry_delays_use_database_clock);
async fn deadlines_leases_and_retry_delays_use_database_clock(db: &TestDatabase) {
    let bank = MockBank::start(true).await;
    bank.set_action(
        "/later/commit",
        MockAction::RespondWithHeader(429, "retry-after", "120".into()),
    );
    let time_zone_option = match db.kind {
        databases::DatabaseKind::Postgres => "options=-c%20TimeZone%3DAsia/Shanghai",
        _ => "timezone=%2B08:00",
    };
    let start_node = async |offset: &str| {
        let directory = preload_fault_injector(
            TestDirectory::new(&bank.format_participant("bank", ""))
                .with_store(&format!("{}?{time_zone_option}", db.url)),
        );
        directory.write_file("clock-offset", offset);
        directory.start_server().await
    };
    let (lagging_node, leading_node) = tokio::join!(start_node("-150"), start_node("150"));
    let build_two_phase_request = |id, seconds| json!({ "id": id, "timeout_seconds": seconds, "steps": [build_step("a", "bank", "two-phase")] });
    let created_at: jiff::Timestamp =
        lagging_node.run_transaction(build_two_phase_request("patient", 100)).await["created_at"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
    assert!(jiff::Timestamp::now().duration_since(created_at).abs().as_secs() < 60);
    lagging_node
        .begin_transaction(
            json!({ "id": "put-off", "steps": [build_step("later", "bank", "deferred")] }),
        )
        .await;
    assert_eq!(
        lagging_node
            .run_transaction(merge_json(build_saga("done"), json!({ "timeout_seconds": 4 })))
            .await["state"],
        "committed"
    );
    leading_node.run_transaction(build_two_phase_request("hasty", 5)).await;
    leading_node.directory.write_file("clock-offset", "-3600");
    lagging_node.directory.write_file("clock-offset", "3600");

    assert_eq!(lagging_node.wait_until_finished("hasty").await["state"], "timeout");
    assert_eq!(
        leading_node.send_decision("patient", "commit").await.expect_ok()["state"],
        "committed"
    );
    assert_eq!(bank.list_effects("done", "a"), ["commit"]);
    assert_eq!(bank.list_requests().iter().filter(|request| request.step == "later").count(), 1);
    assert_eq!(
        leading_node.directory.run_command_line("nodes").await.text.matches("serving").count(),
        2
    );
    assert_eq!(
        leading_node.list_transaction_ids("").await,
        ["hasty", "done", "put-off", "patient"]
    );
}

#[tokio::test]
async fn generated_ids_stay_unique_and_ordered_when_clock_steps_back() {
    let bank = MockBank::start(true).await;
    let mut server =
        preload_fault_injector(TestDirectory::new(&bank.format_participant("bank", "")))
            .start_server()
            .await;
    let mut ids = Vec::new();
    for (offset, should_restart) in [("0", false), ("-300", false), ("-600", true)] {
        server.directory.write_file("clock-offset", offset);
        if should_restart {
            server.restart().await;
        }
        for _ in 0..10 {
            let transaction =
                server.run_transaction(json!({ "steps": [build_step("a", "bank", "saga")] })).await;
            ids.insert(0, transaction["id"].as_str().unwrap().to_owned());
        }
    }
    assert_eq!(server.list_transaction_ids("state=committed").await, ids);
    assert!(ids.iter().all(|id| bank.list_effects(id, "a") == ["commit"]));
}
