//! The black-box test harness: runs the real binary, provides mock participants that keep their
//! own ledgers, and polls for conditions with a timeout.

pub mod accounts;
mod api_client;
pub mod backups;
mod bank;
pub mod chaos;
pub mod databases;
pub mod issuer;
mod server;
pub mod services;
pub mod sockets;
pub mod sql_proxy;
pub mod stub;
pub mod tcp_proxy;

use std::{path::PathBuf, time::Duration};

pub use serde_json::{Value, json};

pub use self::{
    api_client::ApiClient,
    bank::{MockAction, MockBank, RecordedRequest},
    server::{
        ADMIN_TOKEN, CommandOutput, SERVE_ARGUMENTS, Server, TestDirectory, start_nodes,
        start_nodes_for_store,
    },
};

/// The path of the fixture adapter that misbehaves as each call requests.
pub const FAULTY_ADAPTER_PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/adapters/fixtures/faulty.wasm");
/// Timeout for each wait and command. Only a failing test reaches it.
const TEST_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls `check` until it returns a value. Panics with `description` after `TEST_TIMEOUT`.
pub async fn wait_for_value<T>(description: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(15)).await;
    }
}

/// Polls `check` until it returns `true`. Panics with `description` after `TEST_TIMEOUT`.
pub async fn wait_until(description: &str, mut check: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || check().await.then_some(())).await;
}

/// Reads the file at `path`, relative to the repository root.
pub fn read_project_file(path: &str) -> String {
    std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Builds the JSON of a step on `participant`. `name` is also the name of its operation.
pub fn build_step(name: &str, participant: &str, mode: &str) -> Value {
    json!({ "name": name, "participant": participant, "mode": mode, "operation": name })
}

/// Returns the object `base` with the top-level members of `overrides` added or replaced.
pub fn merge_json(mut base: Value, overrides: Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}

/// Returns the TOML of participant `name` on the faulty adapter, followed by `extra_toml`.
pub fn format_faulty_participant(name: &str, extra_toml: &str) -> String {
    format!("[participants.{name}]\nadapter = '{FAULTY_ADAPTER_PATH}'\n{extra_toml}\n")
}

/// Returns the path of `name`, a non-Rust component or program that `.ci/run` has built.
pub fn get_foreign_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("ASSENT_TEST_FOREIGN").expect("ASSENT_TEST_FOREIGN")).join(name)
}

/// Starts the non-Rust program `name`, which must print its address first. Returns the process,
/// which is killed on drop, and its URL.
pub async fn start_foreign_server(
    name: &str,
    arguments: &[&str],
) -> (tokio::process::Child, String) {
    use tokio::io::AsyncBufReadExt;
    let mut command = tokio::process::Command::new(get_foreign_path(name));
    command.args(arguments).stdout(std::process::Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().unwrap();
    let mut address = String::new();
    tokio::io::BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut address)
        .await
        .unwrap();
    assert!(!address.is_empty(), "{name} did not start");
    (child, format!("http://{}", address.trim().trim_start_matches("http://")))
}

/// Asserts that `text` contains `expected`.
#[track_caller]
pub fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}
