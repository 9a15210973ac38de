//! The `assent` binary: a directory to run it in, and a running server.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{ApiClient, wait_for_value};

/// The API token that every test server is started with.
pub const ADMIN_TOKEN: &str = "the-admin-token-for-tests";
/// The arguments that start a server on a free loopback port.
pub const SERVE_ARGUMENTS: [&str; 3] = ["serve", "--listen", "127.0.0.1:0"];

/// A temporary working directory, and the environment of the commands that run in it.
pub struct TestDirectory {
    temp_dir: tempfile::TempDir,
    pub env: BTreeMap<&'static str, String>,
    /// Additional arguments for `assent serve`.
    pub arguments: Vec<&'static str>,
    /// The path of the `assent` binary to run.
    pub binary: String,
    /// Arguments of `ulimit` for `serve`, such as `-n 1024`.
    pub ulimits: Vec<&'static str>,
}

/// The result of one run of the `assent` binary.
pub struct CommandOutput {
    /// The exit code, or `None` if a signal ended the process.
    pub code: Option<i32>,
    /// Standard output, then standard error.
    pub text: String,
}

/// A running `assent serve` process, killed on drop. Dereferences to its `ApiClient`.
pub struct Server {
    pub directory: TestDirectory,
    pub api: ApiClient,
    process: Child,
}

impl TestDirectory {
    /// Creates a directory whose `assent.toml` contains `config`.
    pub fn new(config: &str) -> Self {
        let cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/adapter-cache");
        let env = [
            ("ASSENT_CACHE", cache.into()),
            ("ASSENT_TOKEN", ADMIN_TOKEN.into()),
            ("HOOK", format!("whsec_{}", "YWJj".repeat(8))),
        ]
        .into();
        let directory = Self {
            temp_dir: tempfile::tempdir().unwrap(),
            env,
            arguments: Vec::new(),
            binary: get_binary_path(),
            ulimits: Vec::new(),
        };
        directory.write_file("assent.toml", config);
        directory
    }

    /// Sets the environment so that commands use the store at `url`, with a fixed key.
    pub fn with_store(mut self, url: &str) -> Self {
        let url = url.trim_end_matches("?mode=rwc").into();
        self.env.extend([("ASSENT_STORE", url), ("ASSENT_KEY", "B".repeat(42) + "A=")]);
        self
    }

    /// Returns the path and content of every file under the subdirectory `name`, recursively.
    pub fn read_files(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = fs::read_dir(self.path(name)).unwrap().map(|entry| entry.unwrap().path());
        let read_entry = |path: PathBuf| match path.is_dir() {
            true => self.read_files(path.to_str().unwrap()),
            false => [(path.clone(), fs::read(path).unwrap())].into(),
        };
        paths.flat_map(read_entry).collect()
    }

    /// Returns the absolute path of `name` in this directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_dir.path().join(name)
    }

    /// Writes `content` to the file `name` atomically, by a rename, as a deployment tool would.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(".new"), content).unwrap();
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    /// Builds a command that runs `program` in this directory, with only its environment.
    pub fn build_command(&self, program: impl AsRef<Path>) -> Command {
        let mut builder = Command::new(program.as_ref());
        builder.current_dir(&self.temp_dir).env_clear().envs(&self.env);
        // `LLVM_PROFILE_FILE` is set when coverage is measured.
        builder.envs(
            std::env::vars()
                .filter(|(name, _)| ["PATH", "LLVM_PROFILE_FILE"].contains(&name.as_str())),
        );
        builder
    }

    /// Runs `assent` with `arguments` until it exits. Panics after `TEST_TIMEOUT`.
    pub async fn run_command(&self, arguments: &[&str]) -> CommandOutput {
        let mut process = tokio::process::Command::from(self.build_command(&self.binary));
        let output = process.args(arguments).kill_on_drop(true).output();
        let output = tokio::time::timeout(super::TEST_TIMEOUT, output)
            .await
            .expect("the command timed out")
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        CommandOutput { code: output.status.code(), text }
    }

    /// Runs `assent` with `line` split at whitespace. Single quotes group words.
    pub async fn run_command_line(&self, line: &str) -> CommandOutput {
        let words = line.split('\'').enumerate().flat_map(|(index, part)| match index % 2 {
            0 => part.split_whitespace().collect(),
            _ => vec![part],
        });
        self.run_command(&words.collect::<Vec<_>>()).await
    }

    /// Returns the standard error of every server started in this directory so far.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Starts `assent serve` in this directory and waits until it listens.
    pub async fn start_server(self) -> Server {
        let api = ApiClient::new(ADMIN_TOKEN);
        let mut server = Server { process: self.spawn_server(), directory: self, api };
        server.wait_for_address().await;
        server
    }

    /// Spawns `assent serve` under `ulimits`, appending its standard error to the file `log`.
    fn spawn_server(&self) -> Child {
        let _ = fs::remove_file(self.path("assent-data/address"));
        let log_file =
            fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut launcher = self.build_command(&self.binary);
        if !self.ulimits.is_empty() {
            let limits =
                String::from_iter(self.ulimits.iter().map(|limit| format!("ulimit {limit} && ")));
            launcher = self.build_command("sh");
            launcher.args(["-c", &format!("{limits}exec \"$0\" \"$@\""), &self.binary]);
        }
        launcher.args(SERVE_ARGUMENTS).args(&self.arguments).stderr(log_file).spawn().unwrap()
    }
}

impl CommandOutput {
    /// Asserts that the exit code is `code` and the output contains all `expected_fragments`.
    #[track_caller]
    pub fn assert_exit(&self, code: i32, expected_fragments: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.text);
        expected_fragments.iter().for_each(|fragment| super::assert_contains(&self.text, fragment));
    }
}

/// Starts `N` nodes concurrently, all with `config` and with `db` as their store.
pub async fn start_nodes<const N: usize>(
    db: &super::databases::TestDatabase,
    config: &str,
) -> [Server; N] {
    let starting = futures_util::future::join_all(
        (0..N).map(|_| TestDirectory::new(config).with_store(&db.url).start_server()),
    );
    starting.await.try_into().ok().unwrap()
}

/// Starts one node if `db` is SQLite and two otherwise, each in its own `create_directory()`.
pub async fn start_nodes_for_store(
    db: &super::databases::TestDatabase,
    create_directory: impl Fn() -> TestDirectory,
) -> Vec<Server> {
    let count = if db.kind == super::databases::DatabaseKind::Sqlite { 1 } else { 2 };
    futures_util::future::join_all((0..count).map(|_| create_directory().start_server())).await
}

impl Server {
    /// Starts a server with `config` in a new directory, on the default SQLite store.
    pub async fn start(config: &str) -> Self {
        TestDirectory::new(config).start_server().await
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }

    /// Kills the process if it is still running, and starts a new one on the same data.
    pub async fn restart(&mut self) {
        self.kill();
        self.process = self.directory.spawn_server();
        self.wait_for_address().await;
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Returns the peak resident memory of the process in MiB. Linux only.
    pub fn read_peak_memory_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        peak.unwrap().parse::<u64>().unwrap() >> 10
    }

    /// Whether the process has not exited.
    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit, without signalling it.
    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for_value("the server exits", async || self.process.try_wait().unwrap()).await
    }

    /// Replaces `assent.toml` with `config`, and asserts that `/v1/reload` accepts it.
    pub async fn reload_config(&self, config: &str) {
        self.directory.write_file("assent.toml", config);
        let reply = self.post("/v1/reload", "").await;
        assert_eq!(reply.status, 200, "{}", reply.text);
    }

    /// Waits for the server to write its address file, and points the client at that address.
    async fn wait_for_address(&mut self) {
        let address = wait_for_value("the server listens", async || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the server exited during startup");
            fs::read_to_string(self.directory.path("assent-data/address")).ok()
        });
        let address = address.await;
        self.api.set_address(address.trim());
    }
}

impl std::ops::Deref for Server {
    type Target = ApiClient;

    fn deref(&self) -> &ApiClient {
        &self.api
    }
}

impl Drop for Server {
    /// Kills the server, and prints the last 30 lines of its log if the test is panicking.
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.directory.read_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The server's log ends:\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

/// The binary under test. `ASSENT_TEST_BINARY` names another, such as an earlier release.
pub fn get_binary_path() -> String {
    std::env::var("ASSENT_TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_assent").into())
}
