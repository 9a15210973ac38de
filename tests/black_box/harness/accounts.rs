//! A small bank on `builtin:sql`: accounts 0 to 19 with 100 each, and a ledger with no unique key.

use super::{
    CommandOutput, Server, TestDirectory, Value, build_step, databases::TestDatabase, json,
    merge_json, wait_for_value,
};

const OPERATIONS: &str = r#"
[participants.NAME.settings.operations.add]
statements = [
  { sql = "UPDATE account SET balance = balance + :input.amount WHERE id = :input.account AND balance + :input.amount >= 0", rows = 1, refusal = "no funds" },
  "INSERT INTO ledger VALUES (:transaction, :input.amount)",
  { sql = "SELECT id, balance FROM account WHERE id = :input.account", rows = 1, returns = "account" },
]
compensate = [
  "UPDATE account SET balance = balance - :input.amount WHERE id = :output.account.id",
  "INSERT INTO ledger VALUES (:transaction, 0 - :input.amount)",
]
"#;

/// Creates the tables `account` and `ledger` in `db`, and inserts the 20 accounts.
pub async fn create_accounts(db: &TestDatabase) {
    let accounts: Vec<_> = (0..20).map(|id| format!("({id}, 100)")).collect();
    db.query(&format!(
        "CREATE TABLE account (id INT PRIMARY KEY, balance BIGINT NOT NULL, CHECK (balance < 1000000));
         CREATE TABLE ledger (tx VARCHAR(128), amount BIGINT);
         INSERT INTO account VALUES {}",
        accounts.join(", ")
    ))
    .await;
}

/// Returns the TOML of a database and a participant, both `name`. The URL is read from `name.url`.
pub fn format_config(name: &str) -> String {
    format!(
        "[databases.{name}]\nurl = {{ file = '{name}.url' }}\nlock_timeout = '1s'\nsweep_every = '300ms'\n\
         [participants.{name}]\nadapter = 'builtin:sql'\ndatabases = ['{name}']\n\
         backoff = '20ms'\npark_after = 1000\ncall_timeout = '60s'\n\
         breaker = {{ probe_within = '200ms' }}\nsettings.database = '{name}'\n{}",
        OPERATIONS.replace("NAME", name)
    )
}

/// Creates a test directory with `config_toml`, whose database `bank` is at `url`.
pub fn create_directory(config_toml: &str, url: &str) -> TestDirectory {
    let directory = TestDirectory::new(config_toml);
    directory.write_file("bank.url", url);
    directory
}

/// Builds a step that adds `amount`, which may be negative, to `account`.
pub fn build_add_step(mode: &str, account: usize, amount: i64) -> Value {
    json!({
        "name": format!("add-{account}"), "participant": "bank", "mode": mode, "operation": "add",
        "input": { "account": account, "amount": amount },
    })
}

pub async fn get_balance(db: &TestDatabase, account: usize) -> i64 {
    db.query(&format!("SELECT balance FROM account WHERE id = {account}")).await[0].parse().unwrap()
}

/// Runs one `phase` of adding 5 to `account` through `assent adapter call`, which enforces no
/// phase order. Retries while the call cannot get a connection.
pub async fn call_add_phase(
    directory: &TestDirectory,
    id: &str,
    mode: &str,
    phase: &str,
    account: usize,
) -> CommandOutput {
    let input = json!({ "account": account, "amount": 5 }).to_string();
    let line = format!(
        "adapter call bank --operation add --id {id} --mode {mode} --phase {phase} --input {input}"
    );
    wait_for_value("the call gets a connection", async || {
        let output = directory.run_command(&line.split(' ').collect::<Vec<_>>()).await;
        let is_transient_failure = ["UNREACHABLE", "POOL_BUSY", "BRANCH_ATTACHED"]
            .iter()
            .any(|code| output.text.contains(code));
        (!is_transient_failure).then_some(output)
    })
    .await
}

/// Returns a random transaction id, so that tests can share a database server.
pub fn generate_unique_id() -> String {
    format!("t{:016x}", rand::random::<u64>())
}

/// Returns the TOML of operation `name` of `bank`. Each statement is an SQL string or an object
/// with a statement's config keys.
pub fn format_operation(name: &str, statements: &[Value], compensate: &[Value]) -> String {
    let [statements, compensate] =
        [statements, compensate].map(|list| toml::Value::try_from(list).unwrap());
    format!(
        "[participants.bank.settings.operations.{name}]\nstatements = {statements}\ncompensate = {compensate}\n"
    )
}

/// Builds a step that runs `operation` of `bank` with `input`.
pub fn build_sql_step(operation: &str, mode: &str, input: Value) -> Value {
    merge_json(build_step(operation, "bank", mode), json!({ "input": input }))
}

/// Starts a server with participant `bank` on `db`, and the additional TOML in `operations`.
pub async fn serve_operations(db: &TestDatabase, operations: &str) -> Server {
    create_directory(&(format_config("bank") + operations), &db.url).start_server().await
}
