//! The expense approval of `examples/expense`, verified against the three systems' own records.

#[path = "../../examples/expense/systems.rs"]
mod systems;

use std::time::Duration;

use assent_simulators::{EcologyCall, Fault, RandomFaults, SapCall};
use futures_util::{StreamExt, stream};

use self::systems::{Claim, ExpenseSystems};
use crate::harness::{
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    *,
};

/// Starts the example's systems on `db`, and a server whose config has passed `edit_config`.
async fn start_systems(
    db: &TestDatabase,
    edit_config: impl Fn(String) -> String,
) -> (ExpenseSystems, Server) {
    let systems = ExpenseSystems::start(&db.url).await.unwrap();
    let mut directory = TestDirectory::new(&edit_config(systems.format_config()));
    directory.env.extend(systems.environment());
    (systems, directory.start_server().await)
}

/// Builds the request `id` that approves `round` of `claim`, counted from 1.
fn build_approval(claim: &Claim, round: usize, id: String) -> Value {
    let input = json!({ "claim": claim.id, "round": round });
    let reviewer = claim.reviewers[round - 1].to_string();
    json!({ "id": id, "flow": "approve-claim", "input": input, "context": reviewer, "wait_seconds": 5 })
}

/// Asserts that the three systems agree on `claims`. Returns how many are finished.
async fn assert_agreement(systems: &ExpenseSystems, claims: &[Claim]) -> usize {
    let records = systems.read_records(claims).await.unwrap();
    for (claim, records) in claims.iter().zip(&records) {
        assert!(records.is_consistent(claim), "claim {}: {:?}", claim.id, records.format_columns());
    }
    let finished = records.iter().filter(|record| record.bpm.archived).count();
    assert_eq!(systems.sap.documents().len(), finished);
    finished
}

/// Approves each round of `claim` until BPM refuses one. A timed-out round is retried under a new
/// id.
async fn approve_by_api(api: &ApiClient, claim: &Claim) {
    let mut round = 1;
    let mut timeouts = 0;
    while round <= claim.reviewers.len() {
        let request =
            build_approval(claim, round, format!("claim-{}-{round}-{timeouts}", claim.id));
        match api.try_post("/v1/transactions", &request).await.map(|reply| reply.expect_ok()) {
            Some(transaction) if transaction["state"] == "committed" => round += 1,
            Some(transaction) if transaction["state"] == "timeout" => timeouts += 1,
            Some(transaction) if transaction["state"] == "rolled_back" => {
                return assert_eq!(
                    transaction["abort_reason"], "approve was refused",
                    "{transaction}"
                );
            }
            _ => tokio::time::sleep(Duration::from_millis(300)).await,
        }
    }
}

/// Approves many claims despite random faults and SIGKILL, and asserts that the systems agree.
/// With `by_jobs`, approvals are job rows instead of API requests.
async fn run_many_claims(db: &TestDatabase, by_jobs: bool) {
    const REFUSAL_COUNT: usize = 10;
    const KILL_COUNT: usize = 8;
    let count = if db.kind == DatabaseKind::Sqlite { 60 } else { 1000 };
    // A lookup takes three calls, so with these faults 1 in 50,000 steps fails 10 in a row.
    let raise_limit = |config: String| config.replace("\nsettle =", "\npark_after = 20\nsettle =");
    let (systems, mut server) = start_systems(db, raise_limit).await;
    // A third of the claims have one reviewer for every round, so a duplicate call approves twice.
    let reviewers = |id: i64| {
        (0..1 + id as u64 % 3).map(|round| 11 + round * (id as u64 / 3 % 3)).collect::<Vec<_>>()
    };
    let file_claim = async |id| systems.file_claim(id, &reviewers(id)).await.unwrap();
    let claims: Vec<_> = stream::iter(1..=count).map(file_claim).buffered(8).collect().await;
    let faults = |seed| RandomFaults {
        seed,
        fail: 0.06,
        stall: 0.07,
        lose_reply: 0.07,
        max_stall: Duration::from_secs(1),
    };
    systems.bpm.faults().set_random(faults(1));
    systems.sap.faults().set_random(faults(2));
    let refuse = |count| systems.bpm.faults().enqueue(count, EcologyCall::Submit, Fault::Refuse);
    refuse(REFUSAL_COUNT - KILL_COUNT);

    let api = server.api.clone();
    let approve = async |claim: &Claim| match by_jobs {
        false => approve_by_api(&api, claim).await,
        true => {
            for round in 1..=claim.reviewers.len() {
                systems.insert_job(claim, round).await.unwrap();
                api.try_post("/v1/jobs/expenses/kick", "").await;
            }
        }
    };
    let load = stream::iter(&claims).for_each_concurrent(if by_jobs { 4 } else { 300 }, approve);
    // Kills follow progress instead of time, so that they happen under load on any machine.
    let kills = async {
        for kill in 1..=KILL_COUNT {
            let is_due = async || {
                systems.bpm.faults().call_count(EcologyCall::Submit) >= kill * claims.len() / 6
            };
            wait_until("it is time to kill the host", is_due).await;
            server.restart().await;
            // One refusal per kill, since a kill can lose the replies to all concurrent refusals.
            refuse(1);
        }
    };
    tokio::join!(load, kills);
    for _ in 0..600 {
        if systems.count_unfinished_jobs().await.unwrap() > 0 {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
    server.wait_until_none_open().await;
    let finished = assert_agreement(&systems, &claims).await;
    let injected = systems.bpm.faults().injected_count() + systems.sap.faults().injected_count();
    println!("{finished} of {count} claims finished, through {injected} faults");
    assert!(
        (claims.len() - REFUSAL_COUNT..claims.len()).contains(&finished) && injected > claims.len()
    );
}

test_on_databases!(many_claims_by_api_stay_consistent_despite_faults_and_kills, Sqlite);
async fn many_claims_by_api_stay_consistent_despite_faults_and_kills(db: &TestDatabase) {
    run_many_claims(db, false).await;
}

test_on_databases!(many_claims_by_job_rows_stay_consistent_despite_faults_and_kills, Sqlite);
async fn many_claims_by_job_rows_stay_consistent_despite_faults_and_kills(db: &TestDatabase) {
    run_many_claims(db, true).await;
}

#[tokio::test]
async fn duplicate_approval_applies_once_when_one_user_reviews_both_rounds() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let (systems, server) = start_systems(&db, |config| config).await;
    let claims = [systems.file_claim(1, &[11, 11]).await.unwrap()];
    let submit_approval = |id: &str| {
        server.run_transaction(merge_json(
            build_approval(&claims[0], 1, id.into()),
            json!({ "wait_seconds": 60 }),
        ))
    };
    tokio::join!(submit_approval("a"), submit_approval("b"));
    assert_eq!(assert_agreement(&systems, &claims).await, 0);
    assert_eq!(systems.read_records(&claims).await.unwrap()[0].approvals, 1);
}

#[tokio::test]
async fn early_approval_resolved_after_the_last_posts_no_voucher() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let (systems, mut server) = start_systems(&db, |config| config).await;
    let claim = systems.file_claim(1, &[11, 12]).await.unwrap();
    systems.bpm.faults().enqueue(1, EcologyCall::Submit, Fault::Stall(Duration::from_secs(1)));
    server
        .begin_transaction(merge_json(
            build_approval(&claim, 1, "t".into()),
            json!({ "wait_seconds": 0 }),
        ))
        .await;
    wait_until("BPM has the call", async || {
        systems.bpm.faults().call_count(EcologyCall::Submit) == 1
    })
    .await;
    server.kill();
    let request = db.query("SELECT request_id FROM example_claim").await[0].parse().unwrap();
    wait_until("the last reviewer has approved", async || {
        systems.bpm.apply_action(request, 12, assent_simulators::Action::Approve, "")
    })
    .await;
    server.restart().await;
    assert_eq!(server.wait_until_finished("t").await["steps"][1]["output"]["finished"], false);
    assert_eq!(systems.sap.faults().call_count(SapCall::Post), 0);
}

#[tokio::test]
async fn request_applied_after_40_seconds_is_not_repeated_with_default_settle() {
    // Longer than the host's default `settle` of 30 s plus twice the `call_timeout`.
    const DELAY: Duration = Duration::from_secs(40);
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let (systems, server) =
        start_systems(&db, |config| config.replace("settle = '2s'\n", "")).await;
    let claims = [
        systems.file_claim(1, &[11]).await.unwrap(),
        systems.file_claim(2, &[11, 11]).await.unwrap(),
    ];
    let begin_approval = async |claim: &Claim| {
        let request = build_approval(claim, 1, format!("claim-{}", claim.id));
        server.begin_transaction(merge_json(request, json!({ "wait_seconds": 0 }))).await;
    };
    systems.sap.faults().enqueue(1, SapCall::Post, Fault::DisconnectAndActAfter(DELAY));
    begin_approval(&claims[0]).await;
    wait_until("SAP has the call", async || systems.sap.faults().call_count(SapCall::Post) == 1)
        .await;
    systems.bpm.faults().enqueue(1, EcologyCall::Submit, Fault::DisconnectAndActAfter(DELAY));
    begin_approval(&claims[1]).await;
    wait_until("BPM has the call", async || {
        systems.bpm.faults().call_count(EcologyCall::Submit) == 2
    })
    .await;

    tokio::time::sleep(DELAY + Duration::from_secs(1)).await;
    let records = systems.read_records(&claims).await.unwrap();
    assert_eq!((records[0].sap.len(), records[1].bpm.approvals()), (1, vec![11]));
}

#[tokio::test]
#[ignore = "needs Java, Go, Python and MySQL: .ci/run sets ASSENT_TEST_FOREIGN and ASSENT_TEST_MYSQL_URL"]
async fn python_go_and_java_clients_each_approve_a_round() {
    let db = TestDatabase::create(DatabaseKind::MySql).await;
    let (systems, server) = start_systems(&db, |config| {
        config.replace("[jobs.expenses]", "[jobs.expenses]\nscan = '1h'")
    })
    .await;
    let claims = [systems.file_claim(1, &[11, 12, 13]).await.unwrap()];
    let url = url::Url::parse(&db.url).unwrap();
    let host_and_path = &url[url::Position::BeforeHost..];
    let user = url.username();
    let password = url.password().unwrap();
    for (round, client) in (1..).zip(["approve-python", "approve-go", "approve-java"]) {
        let mut command =
            tokio::process::Command::from(server.directory.build_command(get_foreign_path(client)));
        command.env("ASSENT_URL", format!("http://{}", server.address()));
        command.env(
            "JDBC_URL",
            format!("jdbc:mysql://{host_and_path}?user={user}&password={password}"),
        );
        let output = command
            .args([1, round, 10 + round].map(|number| number.to_string()))
            .output()
            .await
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{client}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    wait_until("the job has run", async || systems.count_unfinished_jobs().await.unwrap() == 0)
        .await;
    assert_eq!(assert_agreement(&systems, &claims).await, 1);
    drop((systems, server));
    db.remove().await;
}
