//! `builtin:ecology` against the simulator, verified against the simulator's request log.

use std::time::Duration;

use assent_simulators::{Ecology, EcologyCall, EcologyOptions, Fault, RequestOptions, Secret};

use crate::harness::*;

/// The e-cology simulator, and a server that has it as participant `bpm`.
struct Systems {
    ecology: Ecology,
    server: Server,
}

impl Systems {
    async fn start(options: EcologyOptions) -> Self {
        let ecology = Ecology::start(options).await;
        let participant = ecology.participant_toml("bpm", Secret::Env("BPM"));
        let timing_config = "call_timeout = '3s'\nsettle = '100ms'\npark_after = 3\n";
        let mut directory = TestDirectory::new(&(participant + timing_config));
        directory.env.insert("BPM", Ecology::SECRET.into());
        Self { ecology, server: directory.start_server().await }
    }

    /// Runs one pivot step as `user`, and returns the transaction once it is final or parked.
    async fn run_step(&self, operation: &str, user: u64, input: Value) -> Value {
        let steps = [merge_json(build_step(operation, "bpm", "pivot"), json!({ "input": input }))];
        self.server.run_transaction(json!({ "context": user.to_string(), "steps": steps })).await
    }

    /// Runs `approve` on `request_id` as `user`, and returns the transaction.
    async fn approve_request(&self, request_id: u64, user: u64) -> Value {
        self.run_step("approve", user, json!({ "request_id": request_id })).await
    }
}

/// Asserts that `transaction` is committed, and returns the output of its first step.
fn get_output(transaction: &Value) -> &Value {
    assert_eq!(transaction["state"], "committed", "{transaction}");
    &transaction["steps"][0]["output"]
}

#[tokio::test]
async fn last_approval_reports_finished_although_status_names_users_node() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let request_id = systems.ecology.create_request(&[11, 12]);
    for user in [11, 12] {
        let approval = systems.approve_request(request_id, user).await;
        let request = systems.ecology.get_request_state(request_id);
        assert_eq!(request.archived, user == 12);
        assert_eq!(get_output(&approval)["finished"], request.archived);

        let lookup = systems.run_step("reviewers", 11, json!({ "request_id": request_id })).await;
        assert_eq!(get_output(&lookup)["node"], request.node.to_string());
    }
}

#[tokio::test]
async fn approval_reports_finished_when_last_node_auto_approves() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let options = RequestOptions { auto_approves: true, ..RequestOptions::default() };
    let request_id = systems.ecology.create_request_with(&[&[11], &[12], &[11]], options);
    assert_eq!(get_output(&systems.approve_request(request_id, 11).await)["finished"], false);
    let approval = systems.approve_request(request_id, 12).await;
    assert!(systems.ecology.get_request_state(request_id).archived);
    assert_eq!(get_output(&approval)["finished"], true);
}

#[tokio::test]
async fn copy_recipient_cannot_approve() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let request_id = systems.ecology.create_request(&[11]);
    let transaction = systems.approve_request(request_id, Ecology::COPY_RECIPIENT).await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    assert_eq!(systems.ecology.get_request_state(request_id).log.len(), 1);
}

#[tokio::test]
async fn approval_without_required_field_is_refused() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let options = RequestOptions { required_field: Some("account"), ..RequestOptions::default() };
    let request_id = systems.ecology.create_request_with(&[&[11]], options);
    assert_eq!(systems.approve_request(request_id, 11).await["state"], "rolled_back");
    assert!(systems.ecology.get_request_state(request_id).approvals().is_empty());

    let input = json!({ "request_id": request_id, "fields": { "account": "6100" } });
    assert_eq!(systems.run_step("approve", 11, input).await["state"], "committed");
    assert_eq!(systems.ecology.get_request_state(request_id).approvals(), [11]);
}

#[tokio::test]
async fn vetoed_approval_is_refused_and_not_resubmitted() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let options = RequestOptions { vetoes_approvals: true, ..RequestOptions::default() };
    let request_id = systems.ecology.create_request_with(&[&[11]], options);
    let transaction = systems.approve_request(request_id, 11).await;
    assert_eq!(systems.ecology.faults().call_count(EcologyCall::Submit), 1);
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    assert_contains(&transaction, "AFTER_NODE_OPERATE_EX_FAIL");
}

#[tokio::test]
async fn ad_hoc_nodes_with_negative_ids_are_approved_and_rejected_to() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let options = RequestOptions { has_ad_hoc_nodes: true, ..RequestOptions::default() };
    let request_id = systems.ecology.create_request_with(&[&[11], &[12]], options);
    let input = json!({ "request_id": request_id, "node": -101 });
    assert_eq!(get_output(&systems.run_step("approve", 11, input).await)["next_node"], "-102");
    let input = json!({ "request_id": request_id, "to_node": "-101" });
    assert_eq!(get_output(&systems.run_step("reject", 12, input).await)["next_reviewer"], "11");
    assert_eq!(systems.ecology.get_request_state(request_id).node, -101);
}

#[tokio::test]
async fn concurrent_approvals_of_one_node_do_not_approve_the_next() {
    let systems = Systems::start(EcologyOptions::default()).await;
    let request_id = systems.ecology.create_request(&[11, 11]);
    let stall = Fault::Stall(Duration::from_millis(500));
    systems.ecology.faults().enqueue(2, EcologyCall::Submit, stall);
    let approve =
        || systems.run_step("approve", 11, json!({ "request_id": request_id, "node": 101 }));
    let (first, second) = tokio::join!(approve(), approve());
    assert_eq!(systems.ecology.get_request_state(request_id).approvals(), [11]);
    let mut states = [&first, &second].map(|transaction| transaction["state"].as_str().unwrap());
    states.sort_unstable();
    assert_eq!(states, ["committed", "rolled_back"]);
}

#[tokio::test]
async fn in_doubt_approval_parks_when_log_lacks_its_marker() {
    let options = EcologyOptions { discards_remarks: true, ..EcologyOptions::default() };
    let systems = Systems::start(options).await;
    let request_id = systems.ecology.create_request(&[11, 11]);
    systems.ecology.faults().enqueue(1, EcologyCall::Submit, Fault::LoseReply);
    let parked = systems.approve_request(request_id, 11).await;
    assert_eq!(systems.ecology.get_request_state(request_id).approvals(), [11]);
    assert_eq!(parked["steps"][0]["parked_reason"], "CANNOT_TELL", "{parked}");
}
