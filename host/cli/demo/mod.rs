//! `assent demo`: runs the real server with two in-memory banks and a temporary data directory.

mod bank;

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use assent_api::view::TransactionView;
use assent_protocol::State;
use serde_json::{Value, json};

use self::bank::Bank;
use super::{client::Client, serve, timeline};
use crate::{
    paths::{ConfigFile, Installation},
    server::{Server, ServerOptions},
};

/// The options of `assent demo`.
#[derive(clap::Args)]
pub struct Options {
    /// Where to serve JSON and gRPC
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
}

/// Runs and prints three transfers. On a terminal, then keeps serving until it is interrupted.
pub async fn run(Options { listen }: Options) -> Result<()> {
    let north = Bank::new(true, "alice", 100);
    let south = Bank::new(false, "bob", 0);
    let directory = tempfile::tempdir()?;
    let config = directory.path().join("assent.toml");
    let data = directory.path().join("data");
    let participants = [
        format_participant_config("north", north.clone().start_server().await?, true),
        format_participant_config("south", south.clone().start_server().await?, false),
    ];
    std::fs::write(&config, participants.concat())?;
    let installation = Installation { file: ConfigFile { config: Some(config) }, data: Some(data) };
    let server_options = ServerOptions {
        installation,
        listen: Some(listen),
        store: None,
        key: None,
        token: None,
        paused: false,
        proxy_ends_tls: false,
    };
    let server = Server::start(server_options).await?;
    let client =
        Client::from_url(&server.address.to_string(), server.token.clone(), &Default::default())?;

    print_line!("Alice has 100 at North Bank, which deduplicates repeated requests.");
    print_line!("Bob has 0 at South Bank, which pays again each time it is asked.");
    let scenarios = [
        ("1. A commit: Alice pays Bob 30.", "bob", false, State::Committed, (70, 30)),
        (
            "2. A rollback: South has no account for Carol.",
            "carol",
            false,
            State::RolledBack,
            (70, 30),
        ),
        (
            "3. A lost reply: South pays Bob and disconnects. Assent asks, and does not pay twice.",
            "bob",
            true,
            State::Committed,
            (40, 60),
        ),
    ];
    for (index, (title, payee, lose_reply, expected_state, expected_balances)) in
        scenarios.into_iter().enumerate()
    {
        print_line!("\n{title}\n");
        let id = format!("transfer-{}", index + 1);
        let credit = json!({ "account": payee, "amount": 30, "lose_reply": lose_reply });
        let create = client.post("transactions").header("idempotency-key", &id);
        client
            .fetch_json::<TransactionView>(create.body(build_transfer_request(credit).to_string()))
            .await?;
        let view: TransactionView =
            client.fetch_json(client.get(&format!("transactions/{id}?history=true"))).await?;
        timeline::print_history(view.created_at, view.history.as_deref().unwrap_or_default());
        let actual_balances = (north.balance("alice"), south.balance("bob"));
        print_line!(
            "\n  {id} is {}. Alice has {} and Bob has {}.",
            view.state,
            actual_balances.0,
            actual_balances.1
        );
        ensure!(
            (view.state, actual_balances) == (expected_state, expected_balances),
            "{id} should be {expected_state} with the balances {expected_balances:?}; please report this as a bug"
        );
    }

    if std::io::stdout().is_terminal() {
        let mut wait_for_stop_signal = serve::listen_for_stop_signals()?;
        let url = format!("http://{}/v1", server.address);
        let header = format!("Authorization: Bearer {}", server.token);
        let body = build_transfer_request(json!({ "account": "bob", "amount": 5 }));
        print_line!("\nStill serving, until Ctrl-C. In another terminal, try:\n");
        print_line!("  curl {url}/transactions -H '{header}' -d '{body}'\n");
        print_line!("  curl {url}/transactions -H '{header}'\n");
        print_line!("  curl '{url}/transactions/transfer-3?history=true' -H '{header}'");
        wait_for_stop_signal().await;
    }
    server.stop().await
}

/// Returns the TOML that configures the bank at `address` as participant `name`.
fn format_participant_config(
    name: &str,
    address: std::net::SocketAddr,
    idempotent: bool,
) -> String {
    format!(
        "[participants.{name}]\nadapter = 'builtin:http'\nallow = ['http://{address}']\n\
         settings = {{ url = 'http://{address}', idempotent = {idempotent} }}\n"
    )
}

/// Returns a saga that debits Alice at North Bank and sends `credit` to South Bank.
fn build_transfer_request(credit: Value) -> Value {
    let debit = json!({ "account": "alice", "amount": credit["amount"] });
    json!({ "wait_seconds": 30, "steps": [
        { "name": "debit", "participant": "north", "mode": "saga", "operation": "debit", "input": debit },
        { "name": "credit", "participant": "south", "mode": "saga", "operation": "credit", "input": credit },
    ]})
}
