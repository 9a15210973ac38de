//! Tests a cluster whose private database server is killed, replaced or misconfigured.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::{
    chaos::ChaosWorkload,
    databases::{DatabaseKind, PrivateServers},
    tcp_proxy::TcpProxy,
    *,
};

/// Long enough for the lease of a frozen or partitioned node to expire.
const LEASE_EXPIRY_DELAY: Duration = Duration::from_millis(4500);

/// Runs load on three nodes while killing, freezing and partitioning them and crashing the `kind`
/// database, or failing it over on PostgreSQL. Then verifies the participants' ledgers.
async fn run_cluster_fault_scenario(kind: DatabaseKind) {
    let servers = PrivateServers::new();
    let db = servers.start(kind).await;
    let standby =
        if kind == DatabaseKind::Postgres { Some(servers.add_standby().await) } else { None };
    // `settle` must exceed the time for which a node is frozen.
    let (mut workload, config) = ChaosWorkload::start_participants("8s").await;
    // `reply_timeout` defaults to ten times `call_timeout`. Each of the many kills would block a
    // step and its locks for that long.
    let config = config.replace("\nsettle =", "\nreply_timeout = '1s'\nsettle =");
    let proxies = join_all((0..3).map(|_| TcpProxy::start(&db.url))).await;
    let mut nodes = join_all(
        proxies
            .iter()
            .map(|proxy| TestDirectory::new(&config).with_store(&proxy.url).start_server()),
    )
    .await;
    workload.start_clients(&nodes.iter().map(|node| node.api.clone()).collect::<Vec<_>>(), 18);
    let wait_until_all_ready = async |nodes: &[Server]| {
        for node in nodes {
            wait_until("the node is ready", async || node.get("/ready").await.status == 200).await;
        }
        sleep(Duration::from_secs(1)).await;
    };

    for round in 0..2 {
        for node_index in (0..6).map(|kill_index| kill_index % 3) {
            workload.run_for(400).await;
            nodes[node_index].restart().await;
        }
        nodes[round].send_signal(Signal::STOP);
        proxies[2].partition();
        sleep(LEASE_EXPIRY_DELAY).await;
        nodes[2].get("/ready").await.assert_error(503, "STORE_UNAVAILABLE");
        nodes[round].send_signal(Signal::CONT);
        proxies[2].redirect_to(&db.url);
        wait_until_all_ready(&nodes).await;

        match standby.as_ref().filter(|_| round == 1) {
            Some(standby) => {
                servers.fail_over().await;
                proxies.iter().for_each(|proxy| proxy.redirect_to(standby));
            }
            None => servers.crash_and_restart(kind).await,
        }
        wait_until_all_ready(&nodes).await;
    }
    workload.stop_and_verify(&nodes[0]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn postgres_cluster_survives_everything_including_failover() {
    run_cluster_fault_scenario(DatabaseKind::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MySQL installed, as .ci/run does"]
async fn mysql_cluster_survives_everything() {
    run_cluster_fault_scenario(DatabaseKind::MySql).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MariaDB installed, as .ci/run does"]
async fn mariadb_cluster_survives_everything() {
    run_cluster_fault_scenario(DatabaseKind::MariaDb).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and MariaDB installed, as .ci/run does"]
async fn database_without_durable_commits_is_rejected() {
    let servers = PrivateServers::new();
    for (kind, disable_durability_sql, remedy) in [
        (
            DatabaseKind::Postgres,
            "ALTER ROLE assent SET synchronous_commit = off",
            "synchronous_commit = on",
        ),
        (
            DatabaseKind::MariaDb,
            "SET GLOBAL innodb_flush_log_at_trx_commit = 2",
            "at_trx_commit = 1",
        ),
    ] {
        let db = servers.start(kind).await;
        db.query(disable_durability_sql).await;
        let output = TestDirectory::new("").with_store(&db.url).run_command(&SERVE_ARGUMENTS).await;
        output.assert_exit(1, &["has not flushed", remedy]);
        assert!(!output.text.contains("assent-test"), "the output contains the database password");

        // The relay checks durability too, because a lost claim would run its job twice.
        let mut directory = TestDirectory::new(
            "databases.app.url.env = 'APP'\njobs.work = { database = 'app', flows = [] }",
        );
        directory.env.insert("APP", db.url.clone());
        let server = directory.start_server().await;
        let expected = if kind == DatabaseKind::Postgres { "assent jobs schema" } else { remedy };
        wait_until("/health reports the relay's error", async || {
            server.get("/health").await.text.contains(expected)
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and MySQL installed, as .ci/run does"]
async fn database_certificate_is_verified_and_can_be_renewed() {
    let servers = PrivateServers::new();
    let generate_certificate = || rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let first_certificate = generate_certificate();
    let second_certificate = generate_certificate();
    for (kind, options) in [
        (DatabaseKind::Postgres, "sslmode=verify-full&sslrootcert=ca.pem"),
        (DatabaseKind::MySql, "ssl-mode=verify_identity&ssl-ca=ca.pem"),
    ] {
        servers.install_certificate(
            kind,
            &(first_certificate.cert.pem() + &first_certificate.signing_key.serialize_pem()),
        );
        let db = servers.start(kind).await;
        let directory = TestDirectory::new("").with_store(&format!("{}?{options}", db.url));
        directory.write_file("ca.pem", second_certificate.cert.pem());
        directory.run_command(&SERVE_ARGUMENTS).await.assert_exit(1, &["certificate"]);
        directory.write_file("ca.pem", first_certificate.cert.pem());
        let server = directory.start_server().await;
        server.get("/ready").await.expect_ok();

        servers.install_certificate(
            kind,
            &(second_certificate.cert.pem() + &second_certificate.signing_key.serialize_pem()),
        );
        server.directory.write_file("ca.pem", second_certificate.cert.pem());
        servers.crash_and_restart(kind).await;
        let can_list_transactions = async || server.get("/v1/transactions").await.status == 200;
        wait_until("the server trusts the renewed certificate", can_list_transactions).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn reads_during_failover_return_correct_state_or_503() {
    let servers = PrivateServers::new();
    let bank = MockBank::start(true).await;
    let db = servers.start(DatabaseKind::Postgres).await;
    let standby = servers.add_standby().await;
    let proxy = TcpProxy::start(&db.url).await;
    let config = bank.format_participant("bank", "");
    let nodes =
        join_all((0..3).map(|_| TestDirectory::new(&config).with_store(&proxy.url).start_server()))
            .await;
    let steps = [build_step("a", "bank", "two-phase")];
    nodes[0].run_transaction(json!({ "id": "t", "timeout_seconds": 600, "steps": steps })).await;

    let can_read_state = async |node_index: usize| {
        let reply = nodes[node_index].get("/v1/transactions/t").await;
        match reply.status {
            200 => assert_eq!(reply.json["state"], "prepared"),
            _ => reply.assert_error(503, "STORE_UNAVAILABLE"),
        }
        reply.status == 200
    };
    let is_promoted = std::cell::Cell::new(false);
    let poll_until_promoted = async |node_index: usize| {
        wait_until("the node answers from the standby", async || {
            is_promoted.get() & can_read_state(node_index).await
        })
        .await;
    };
    let fail_over = async {
        servers.fail_over().await;
        assert!(!can_read_state(1).await, "node 1 returned a state while the database was down");
        proxy.redirect_to(&standby);
        is_promoted.set(true);
    };
    tokio::join!(join_all((0..3).map(poll_until_promoted)), fail_over);
    wait_until("the transaction commits", async || {
        nodes[2].send_decision("t", "commit").await.json["state"] == "committed"
    })
    .await;
    assert_eq!(bank.list_effects("t", "a"), ["prepare", "commit"]);
}
