//! Promoting a PostgreSQL standby under running nodes, with and without a loss of commits.

use futures_util::future::join_all;

use crate::harness::{
    backups::{SHORT_SETTLE_CONFIG, assert_is_held},
    databases::{DatabaseClient, DatabaseKind, PrivateServers, TestDatabase},
    tcp_proxy::TcpProxy,
    *,
};

/// Nodes that reach a replicated PostgreSQL store through a proxy.
struct Cluster {
    nodes: Vec<Server>,
    bank: MockBank,
    db: TestDatabase,
    standby_url: String,
    proxy: TcpProxy,
    servers: PrivateServers,
}

impl Cluster {
    /// Starts two nodes, as an unprivileged role, on a primary with a synchronous standby.
    async fn start() -> Self {
        let servers = PrivateServers::new();
        let bank = MockBank::start(false).await;
        let db = servers.start(DatabaseKind::Postgres).await;
        db.query(
            "CREATE ROLE plain LOGIN PASSWORD 'assent-test'; GRANT ALL ON SCHEMA public TO plain",
        )
        .await;
        let standby_url = servers.add_standby().await;
        let proxy = TcpProxy::start(&db.url.replace("//assent:", "//plain:")).await;
        let config = bank.format_participant("bank", SHORT_SETTLE_CONFIG);
        let nodes = join_all(
            (0..2).map(|_| TestDirectory::new(&config).with_store(&proxy.url).start_server()),
        )
        .await;
        Self { nodes, bank, db, standby_url, proxy, servers }
    }

    /// Kills the primary, promotes the standby and redirects the proxy to it.
    async fn fail_over(&self) {
        self.servers.fail_over().await;
        self.proxy.redirect_to(&self.standby_url);
    }

    async fn make_standby_asynchronous(&self) {
        self.db.query("ALTER SYSTEM RESET synchronous_standby_names").await;
        self.db.query("SELECT pg_reload_conf()").await;
    }

    /// Stops the standby from receiving anything more.
    async fn detach_standby(&self) {
        self.make_standby_asynchronous().await;
        let mut standby = DatabaseClient::connect(&self.standby_url).await;
        standby.query("ALTER SYSTEM SET primary_conninfo = ''").await.unwrap();
        standby.query("SELECT pg_reload_conf()").await.unwrap();
        let sql = "SELECT COUNT(*) FROM pg_stat_replication";
        wait_until("the standby is detached", async || self.db.query(sql).await == ["0"]).await;
    }
}

fn build_saga(id: &str) -> Value {
    json!({ "id": id, "wait_seconds": 30, "steps": [build_step("pay", "bank", "saga")] })
}

async fn wait_until_ready(node: &Server) {
    wait_until("the node is ready", async || node.get("/ready").await.status == 200).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn lossless_failover_needs_no_operator_even_if_a_node_crashes() {
    let mut cluster = Cluster::start().await;
    for (index, node) in cluster.nodes.iter().enumerate() {
        node.run_transaction(build_saga(&format!("before-{index}"))).await;
    }
    assert_eq!(cluster.nodes[0].get("/health").await.expect_ok()["status"], "ok");
    cluster.nodes[1].kill();
    cluster.fail_over().await;
    // Until the killed node confirms its writes, they could have been lost.
    cluster.nodes[0].wait_until_health_contains("has not confirmed its writes").await;
    cluster.nodes[1].restart().await;
    for node in &cluster.nodes {
        wait_until_ready(node).await;
    }
    let request_count = cluster.bank.request_count();
    assert_eq!(cluster.nodes[0].run_transaction(build_saga("after")).await["state"], "committed");
    assert_eq!(cluster.bank.list_paths()[request_count..], ["/pay/commit"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn failover_with_lost_commits_holds_every_node() {
    let cluster = Cluster::start().await;
    let Cluster { nodes, bank, .. } = &cluster;
    cluster.detach_standby().await;
    // The idle node has written nothing, so it cannot detect the loss by itself.
    let writer = &nodes[0];
    let idle_node = &nodes[1];
    assert_eq!(writer.run_transaction(build_saga("t")).await["state"], "committed");
    cluster.fail_over().await;

    let repeat = async || {
        let reply = idle_node.post("/v1/transactions", build_saga("t")).await;
        (reply.status == 200 || reply.json["error"]["code"] == "STORE_HELD").then_some(reply)
    };
    let reply = wait_for_value("the node has reconnected", repeat).await;
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
    reply.assert_error(503, "STORE_HELD");
    for node in nodes {
        node.wait_until_health_contains("of t, which it had acknowledged").await;
        assert_is_held(node, bank).await;
    }
    idle_node
        .directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(0, &["0 open transactions"]);
    wait_until_ready(writer).await;
    assert_eq!(writer.run_transaction(build_saga("t")).await["state"], "committed");
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL installed, as .ci/run does"]
async fn asynchronous_standby_is_reported_before_failover() {
    let cluster = Cluster::start().await;
    cluster.nodes[0].directory.run_command_line("status").await.assert_exit(0, &[]);
    cluster.make_standby_asynchronous().await;
    cluster.nodes[0].wait_until_health_contains("STANDBY_ASYNCHRONOUS").await;
}
