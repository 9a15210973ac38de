//! Runs the real binary with default settings.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustix::process::{Pid, Signal, kill_process};

use super::{
    connection::{BEARER, Connection},
    store::{SQLITE, Store},
    usage,
};

/// A running `assent serve` process, killed on drop.
pub struct Server {
    pub address: SocketAddr,
    /// On the build's disk: the system's temporary directory may be tmpfs, where fsync is free.
    directory: tempfile::TempDir,
    pub store: Arc<Store>,
    /// The value of `ASSENT_KEY`: comma-separated data keys, the newest last.
    keys: String,
    binary: PathBuf,
    process: Child,
}

impl Server {
    /// Starts a server with `config` on a new SQLite store.
    pub async fn start(config: &str) -> Result<Self> {
        Self::start_with_store(&Store::create(SQLITE).await?, config).await
    }

    /// Starts a server with `config` on `store`. `ASSENT_TEST_BINARY` overrides the binary.
    pub async fn start_with_store(store: &Arc<Store>, config: &str) -> Result<Self> {
        let binary = std::env::var_os("ASSENT_TEST_BINARY");
        let binary = binary.unwrap_or_else(|| env!("CARGO_BIN_EXE_assent").into());
        Self::start_binary(binary.as_ref(), store, config).await
    }

    /// Starts `binary` with `config` on `store`, and waits until it listens.
    pub async fn start_binary(binary: &Path, store: &Arc<Store>, config: &str) -> Result<Self> {
        let binary = binary.canonicalize()?;
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        fs::write(directory.path().join("assent.toml"), config)?;
        let keys = build_data_key('A');
        let (process, address) =
            spawn_server(directory.path(), build_command(&binary, directory.path(), store, &keys))
                .await?;
        Ok(Self { address, directory, store: store.clone(), keys, binary, process })
    }

    /// Returns the path of `name` in the server's working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    /// Stops the server with SIGTERM, which releases its lease so that a restart need not wait.
    pub async fn stop(&mut self) -> Result<()> {
        self.send_signal(Signal::TERM)?;
        wait_until("the server to stop", async || Ok(self.process.try_wait()?.is_some())).await
    }

    /// Builds an `assent` command with this server's directory and environment.
    pub fn build_command(&self) -> Command {
        build_command(&self.binary, self.directory.path(), &self.store, &self.keys)
    }

    /// Returns the wall time of the command `line`, which must exit with `code`.
    pub async fn time_command(&self, line: &str, code: i32) -> Result<Duration> {
        let mut process = tokio::process::Command::from(self.build_command());
        process.args(line.split(' ')).kill_on_drop(true);
        let started = Instant::now();
        let Output { status, stdout, stderr } = process.output().await?;
        let elapsed = started.elapsed();
        let output_text = [stdout, stderr].concat();
        ensure!(status.code() == Some(code), "{status}: {}", String::from_utf8_lossy(&output_text));
        Ok(elapsed)
    }

    /// Starts a new process on the same data. The previous one must have exited.
    pub async fn restart(&mut self) -> Result<()> {
        (self.process, self.address) =
            spawn_server(self.directory.path(), self.build_command()).await?;
        Ok(())
    }

    /// Like `restart`, with an additional data key that becomes the active one.
    pub async fn restart_with_new_key(&mut self) -> Result<()> {
        self.keys = format!("{},{}", self.keys, build_data_key('E'));
        self.restart().await
    }

    /// Returns the resident memory in MiB, excluding mapped files.
    pub fn read_anonymous_megabytes(&self) -> f64 {
        usage::read_megabytes(self.id(), "RssAnon:")
    }

    /// Formats the resident memory, without and with mapped files.
    pub fn format_memory(&self) -> String {
        let all = usage::read_megabytes(self.id(), "VmRSS:");
        format!("{:.0} MB ({all:.0} with mapped files)", self.read_anonymous_megabytes())
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Gets `path` on a new connection as the admin, and returns the body.
    pub async fn get(&self, path: &str) -> Result<Bytes> {
        Connection::connect(self.address).await?.get(path).await
    }

    /// Returns the integer value of `series` (metric name and labels). Fails if it is absent.
    pub async fn get_metric(&self, series: &str) -> Result<usize> {
        let text = self.get("/metrics").await?;
        let value = str::from_utf8(&text)?.lines().find_map(|line| line.strip_prefix(series));
        Ok(value.with_context(|| format!("/metrics has no series {series}"))?.trim().parse()?)
    }

    /// Returns the number of transactions committed since the process started.
    pub async fn count_committed(&self) -> Result<usize> {
        self.get_metric(r#"assent_transaction_seconds_count{state="committed"}"#).await
    }

    /// Returns the number of transactions that are not final.
    pub async fn count_open_transactions(&self) -> Result<u64> {
        self.get_transaction_count("open").await
    }

    /// Returns the number of parked transactions.
    pub async fn count_parked_transactions(&self) -> Result<u64> {
        self.get_transaction_count("parked").await
    }

    /// Returns the count `kind` from the `transactions` object of `/health`.
    async fn get_transaction_count(&self, kind: &str) -> Result<u64> {
        let health: serde_json::Value = serde_json::from_slice(&self.get("/health").await?)?;
        health["transactions"][kind]
            .as_u64()
            .with_context(|| format!("/health has no count of {kind} transactions"))
    }

    /// Waits until no transaction is open.
    pub async fn wait_until_all_finished(&self) -> Result<()> {
        wait_until("all transactions to finish", async || {
            Ok(self.count_open_transactions().await? == 0)
        })
        .await
    }
}

/// Polls `predicate` until it returns `true`. Fails with `description` after 120 s.
pub async fn wait_until(
    description: &str,
    mut predicate: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let started = Instant::now();
    while !predicate().await? {
        ensure!(
            started.elapsed() < Duration::from_secs(120),
            "timed out waiting for {description}"
        );
        // Sleeping for 2% of the elapsed time keeps the polling cost and the timing error small.
        tokio::time::sleep(Duration::from_millis(5).max(started.elapsed() / 50)).await;
    }
    Ok(())
}

/// Writes `text` to a temporary file, for a config to reference as a secret.
pub fn write_secret_file(text: &str) -> Result<tempfile::TempPath> {
    // The server does not read a file that is open for writing.
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    fs::write(&file, text)?;
    Ok(file)
}

/// Returns a 32-byte key in base64 that repeats `digit`.
fn build_data_key(digit: char) -> String {
    digit.to_string().repeat(43) + "="
}

/// Builds a command that runs `binary` in `directory`, on `store` and with the data `keys`.
fn build_command(binary: &Path, directory: &Path, store: &Store, keys: &str) -> Command {
    let mut builder = Command::new(binary);
    builder
        .current_dir(directory)
        .env_clear()
        .env("ASSENT_TOKEN", BEARER.trim_start_matches("Bearer "))
        .env("ASSENT_KEY", keys)
        // Commands other than `serve` would otherwise use the user's cache.
        .env("ASSENT_CACHE", directory.join("cache"))
        .envs(store.url.iter().map(|url| ("ASSENT_STORE", url)))
        .stdin(Stdio::null());
    builder
}

/// Spawns `builder` as `serve`, and waits for its address file to appear in `directory`.
/// Returns the process and its listening address.
async fn spawn_server(directory: &Path, mut builder: Command) -> Result<(Child, SocketAddr)> {
    let address = directory.join("assent-data/address");
    let _ = fs::remove_file(&address);
    let mut process = builder
        .args(["serve", "--listen", "127.0.0.1:0"])
        .stderr(fs::File::create(directory.join("log"))?)
        .spawn()?;
    loop {
        if let Ok(address) = fs::read_to_string(&address) {
            return Ok((process, address.trim().parse()?));
        }
        ensure!(process.try_wait()?.is_none(), "{}", fs::read_to_string(directory.join("log"))?);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

impl Drop for Server {
    /// Kills the server process.
    fn drop(&mut self) {
        self.kill();
    }
}
