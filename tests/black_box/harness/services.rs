//! Third-party servers, each started on loopback for one test. `.ci/services` installs them.

use std::{
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use super::wait_until;

/// A third-party server process with a temporary directory. It is killed on drop.
pub struct ExternalService {
    pub address: String,
    command: Command,
    process: Option<Child>,
    directory: tempfile::TempDir,
}

/// Resolves `path` against `ASSENT_TEST_SERVICES`, where the servers are installed.
pub fn get_installed_path(path: &str) -> PathBuf {
    PathBuf::from(std::env::var("ASSENT_TEST_SERVICES").expect("ASSENT_TEST_SERVICES")).join(path)
}

/// Returns a free port below the ephemeral range, so that it stays free while its server is down.
fn find_free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(12_000..20_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl ExternalService {
    /// Prepares `program` with whitespace-separated `arguments`, without starting it.
    fn new(program: PathBuf, port: u16, arguments: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&directory).stdin(Stdio::null());
        let log = std::fs::File::create(directory.path().join("log")).unwrap();
        command.stdout(log.try_clone().unwrap()).stderr(log);
        Self { address: format!("127.0.0.1:{port}"), command, process: None, directory }
    }

    /// Starts SeaweedFS with the login `assent`/`assent-test`. Buckets are created on first use.
    pub async fn start_s3() -> Self {
        let port = find_free_port();
        let ports = ["master", "volume", "filer"].map(|part| {
            format!("-{part}.port={} -{part}.port.grpc={}", find_free_port(), find_free_port())
        });
        let arguments = format!(
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=16
             -s3 -s3.port={port} -s3.port.grpc={} -s3.port.iceberg=0 {}",
            find_free_port(),
            ports.join(" ")
        );
        let mut service = Self::new(get_installed_path("bin/weed"), port, &arguments);
        service
            .command
            .envs([("AWS_ACCESS_KEY_ID", "assent"), ("AWS_SECRET_ACCESS_KEY", "assent-test")]);
        service.launch().await
    }

    pub async fn start_redis() -> Self {
        let port = find_free_port();
        Self::new(
            get_installed_path("bin/redis-server"),
            port,
            &format!("--bind 127.0.0.1 --port {port}"),
        )
        .launch()
        .await
    }

    /// Starts NATS with JetStream and the login `assent`/`assent-test`.
    pub async fn start_nats() -> Self {
        let port = find_free_port();
        let arguments =
            format!("-a 127.0.0.1 -p {port} -js -sd . --user assent --pass assent-test");
        Self::new(get_installed_path("bin/nats-server"), port, &arguments).launch().await
    }

    /// Starts Kafka. Also returns the address of a second listener, which uses TLS with `pem` and
    /// SCRAM with the login `assent`/`assent-test`.
    pub async fn start_kafka(pem: &str) -> (Self, String) {
        let [port, tls_port, controller_port] = [0; 3].map(|_| find_free_port());
        let jars = get_installed_path("kafka/*");
        let java =
            format!("-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m -cp {}", jars.display());
        let service =
            Self::new("java".into(), port, &format!("{java} kafka.Kafka server.properties"));
        let properties = format!(
            "process.roles=broker,controller\nnode.id=1\nlog.dirs=data
             listeners=PLAINTEXT://127.0.0.1:{port},SASL_SSL://127.0.0.1:{tls_port},CONTROLLER://127.0.0.1:{controller_port}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters=1@127.0.0.1:{controller_port}
             broker.session.timeout.ms=3000\nbroker.heartbeat.interval.ms=500\nlog.cleaner.enable=false
             ssl.keystore.type=PEM\nssl.keystore.location=tls.pem\nsasl.enabled.mechanisms=SCRAM-SHA-512
             listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
             org.apache.kafka.common.security.scram.ScramLoginModule required;"
        );
        service.write_file("server.properties", &properties);
        service.write_file("tls.pem", pem);
        let format = format!(
            "{java} kafka.tools.StorageTool format -t AAAAAAAAAAAAAAAAAAAAAg -c server.properties
             --add-scram SCRAM-SHA-512=[name=assent,password=assent-test]"
        );
        let mut tool = tokio::process::Command::new("java");
        let output = tool
            .args(format.split_whitespace())
            .current_dir(&service.directory)
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        (service.launch().await, format!("127.0.0.1:{tls_port}"))
    }

    /// Starts Prometheus, which scrapes `target` with `token` and evaluates `deploy/alerts.yml`.
    pub async fn start_prometheus(target: &str, token: &str) -> Self {
        let port = find_free_port();
        let arguments = format!(
            "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port}"
        );
        let service = Self::new(get_installed_path("bin/prometheus"), port, &arguments);
        let config = super::json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts.yml")],
            "scrape_configs": [{
                "job_name": "assent",
                "authorization": { "credentials": token },
                "static_configs": [{ "targets": [target] }],
            }],
        });
        service.write_file("prometheus.yml", &config.to_string());
        service.launch().await
    }

    /// Writes `text` to the file `name` in the service's directory.
    fn write_file(&self, name: &str, text: &str) {
        std::fs::write(self.directory.path().join(name), text).unwrap();
    }

    /// Starts the process and waits until it listens.
    async fn launch(mut self) -> Self {
        self.restart().await;
        self
    }

    /// Sends SIGKILL, if the process is running, and waits for it to exit.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// Kills the process if it is still running, and starts a new one on the same data and port.
    pub async fn restart(&mut self) {
        self.kill();
        let process = self.process.insert(self.command.spawn().unwrap());
        wait_until("the service listens", async || {
            let log = || std::fs::read_to_string(self.directory.path().join("log")).unwrap();
            assert_eq!(process.try_wait().unwrap(), None, "{}", log());
            tokio::net::TcpStream::connect(&self.address).await.is_ok()
        })
        .await;
    }
}

impl Drop for ExternalService {
    /// Kills the service's process.
    fn drop(&mut self) {
        self.kill();
    }
}
