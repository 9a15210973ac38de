//! `builtin:flowable` against the real engine, verified against the engine's open tasks.

use std::time::Duration;

use crate::harness::*;

/// A Flowable engine and a mock, and a server that has them as participants `bpm` and `bank`.
struct Systems {
    _engine: tokio::process::Child,
    url: String,
    client: reqwest::Client,
    bank: MockBank,
    server: Server,
}

impl Systems {
    async fn start() -> Self {
        let (engine, url) = start_foreign_server("flowable", &[]).await;
        let bank = MockBank::start(true).await;
        let config = format!(
            "[participants.bpm]\nadapter = 'builtin:flowable'\nallow = ['{url}']\n\
             settings.url = '{url}'\nsettle = '100ms'\n{}",
            bank.format_participant("bank", "")
        );
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { _engine: engine, url, client, bank, server: Server::start(&config).await }
    }

    /// Starts an instance of the process definition `key` with `approvers`, and returns its id.
    async fn start_process(&self, key: &str, approvers: &[&str]) -> String {
        let variables = json!([{ "name": "approvers", "type": "json", "value": approvers }]);
        let body = json!({ "processDefinitionKey": key, "variables": variables });
        let request = self.client.post(format!("{}/runtime/process-instances", self.url));
        let request = request.header("content-type", "application/json").body(body.to_string());
        ApiClient::try_send(request).await.unwrap().json["id"].as_str().unwrap().to_owned()
    }

    async fn list_open_task_ids(&self, instance_id: &str) -> Vec<Value> {
        let url = format!("{}/runtime/tasks?processInstanceId={instance_id}", self.url);
        let page = ApiClient::try_send(self.client.get(url)).await.unwrap().expect_ok();
        page["data"].as_array().unwrap().iter().map(|task| task["id"].clone()).collect()
    }
}

/// Builds a request with one pivot step that approves as `user`.
fn build_approval(user: &str, input: Value) -> Value {
    let steps = [merge_json(build_step("approve", "bpm", "pivot"), json!({ "input": input }))];
    json!({ "context": user, "steps": steps })
}

#[tokio::test]
#[ignore = "needs Java: .ci/run builds the engine and sets ASSENT_TEST_FOREIGN"]
async fn one_approval_completes_at_most_one_task_whatever_the_engine_records() {
    let systems = Systems::start().await;

    // This field makes the engine ignore `scope`, as Flowable 6.5 and older do.
    let instance_id = systems.start_process("approval", &["ann", "ann"]).await;
    let input = json!({ "request_id": instance_id, "fields": { "ignoreScope": true } });
    for open_task_count in [1, 0] {
        let transaction =
            systems.server.run_transaction(build_approval("ann", input.clone())).await;
        assert_eq!(systems.list_open_task_ids(&instance_id).await.len(), open_task_count);
        assert_eq!(
            transaction["steps"][0]["output"]["finished"],
            open_task_count == 0,
            "{transaction}"
        );
    }

    let instance_id = systems.start_process("unrecorded", &["ann", "ann"]).await;
    let task_ids = systems.list_open_task_ids(&instance_id).await;
    let request = build_approval("ann", json!({ "request_id": instance_id }));
    systems.server.begin_transaction(merge_json(request, json!({ "id": "unrecorded" }))).await;
    let has_failed_on_history =
        |transaction: &Value| transaction["steps"][0]["last_error"].to_string().contains("history");
    let shown = systems.server.wait_for_transaction("unrecorded", has_failed_on_history).await;
    assert_eq!(systems.list_open_task_ids(&instance_id).await, task_ids);
    assert_contains(&shown, "history level");
}

#[tokio::test]
#[ignore = "needs Java: .ci/run builds the engine and sets ASSENT_TEST_FOREIGN"]
async fn parallel_approvals_are_serialized_and_exactly_one_is_finished() {
    let systems = Systems::start().await;
    let Systems { server, bank, .. } = &systems;
    let users = ["ann", "bob", "cy", "dee"];
    let instance_id = systems.start_process("countersign", &users).await;
    let build_request = |user: &str| {
        merge_json(
            build_approval(user, json!({ "request_id": instance_id })),
            json!({ "id": user }),
        )
    };

    // The bank keeps the first transaction open after its approval.
    bank.set_script(|_| MockAction::Block);
    let mut first = build_request(users[0]);
    first["steps"].as_array_mut().unwrap().push(build_step("notify", "bank", "deferred"));
    server.begin_transaction(first).await;
    wait_until("the first approval is done", async || bank.request_count() > 0).await;
    for user in &users[1..] {
        server.begin_transaction(build_request(user)).await;
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(systems.list_open_task_ids(&instance_id).await.len(), 3);

    bank.release();
    let mut finished_count = 0;
    for user in users {
        let transaction = server.wait_until_finished(user).await;
        assert_eq!(transaction["state"], "committed", "{transaction}");
        finished_count += usize::from(transaction["steps"][0]["output"]["finished"] == true);
    }
    assert_eq!(finished_count, 1);
    assert!(systems.list_open_task_ids(&instance_id).await.is_empty());
}
