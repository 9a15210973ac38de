//! The time until a cluster finishes a new saga after its synchronous standby is promoted.

use std::{
    fs::Permissions,
    io,
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use url::Url;

use crate::{
    harness::{
        connection::Connection,
        participant::Participant,
        server::{Server, wait_until},
        store::Store,
        workload::{SAGA, Workload},
    },
    options::Options,
};

const NODE_COUNT: usize = 3;

/// Prints the failover time for each of `--rounds`, on new PostgreSQL servers.
pub async fn run(options: &Options) -> Result<()> {
    println!(
        "\nSIGKILL for PostgreSQL: from the standby's promotion until each of {NODE_COUNT} nodes has finished a saga"
    );
    for _ in 0..options.rounds {
        // PostgreSQL runs as another user.
        let directory =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
        let result = measure_failover(directory.path()).await;
        run_script("kill", directory.path(), &[]).await?;
        result?;
    }
    Ok(())
}

/// Starts a primary and a standby in `directory`, fails over, and prints the recovery time.
async fn measure_failover(directory: &Path) -> Result<()> {
    let export = run_script("start", directory, &["postgres"]).await?;
    let mut url: Url = export.split_once('=').context("no URL was printed")?.1.parse()?;
    let standby_url: Url = run_script("replicate", directory, &[]).await?.parse()?;
    let upstream_port =
        Arc::new(AtomicU16::new(url.port().context("the primary's URL has no port")?));
    url.set_port(Some(start_proxy(upstream_port.clone())?))
        .ok()
        .context("the primary's URL has no host")?;

    let store = Store::create(url.as_str()).await?;
    let participant = Participant::start().await?;
    let config = participant.format_config("bank");
    let nodes =
        try_join_all((0..NODE_COUNT).map(|_| Server::start_with_store(&store, &config))).await?;
    let finish_saga = async |node: &Server| {
        let id = uuid::Uuid::now_v7().to_string();
        drop(participant.expect_calls(&id, SAGA.call_count()));
        let request = Workload { waits: true, ..SAGA }.build_json_request(&id);
        wait_until("a saga to finish", async || {
            let mut connection = Connection::connect(node.address).await?;
            let reply = connection.send("POST", "/v1/transactions", request.clone().into()).await;
            Ok(reply.is_ok() && !participant.is_pending(&id))
        })
        .await
    };
    try_join_all(nodes.iter().map(finish_saga)).await?;

    run_script("kill", directory, &["postgres"]).await?;
    run_script("promote", directory, &[]).await?;
    upstream_port.store(standby_url.port().context("the standby's URL has no port")?, Relaxed);
    let promoted_at = Instant::now();
    try_join_all(nodes.iter().map(finish_saga)).await?;
    println!("{:>10.0?}", promoted_at.elapsed());
    Ok(())
}

/// Runs `subcommand` of `.ci/databases` for the servers `kinds` in `directory`. Returns its output.
async fn run_script(subcommand: &str, directory: &Path, kinds: &[&str]) -> Result<String> {
    let mut command =
        tokio::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/databases"));
    let output = command.arg(subcommand).arg(directory).args(kinds).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// Forwards each connection to the current `upstream_port`, and returns the listening port.
/// It uses threads, because dropping a [`Store`] blocks the runtime.
fn start_proxy(upstream_port: Arc<AtomicU16>) -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let forward = move |client: TcpStream| {
        let server = TcpStream::connect(("127.0.0.1", upstream_port.load(Relaxed)))?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            to.set_nodelay(true)?;
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
        }
        io::Result::Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = forward(client)));
    Ok(port)
}
