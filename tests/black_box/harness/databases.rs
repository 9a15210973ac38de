//! Real databases, accessed through a client that shares no code with the host's.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, process::Stdio};

use sqlx::{
    AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, Row, SqliteConnection,
};
use tempfile::TempDir;
use tokio::process::Command;
use url::Url;

/// A database engine that the tests run against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DatabaseKind {
    Sqlite,
    MySql,
    MariaDb,
    Postgres,
}

/// An empty database that no other test uses.
pub struct TestDatabase {
    pub kind: DatabaseKind,
    pub url: String,
    location: Location,
}

/// Where a database is stored, and so how it is removed.
enum Location {
    File { _directory: TempDir },
    Server { url: String, name: String },
}

/// One connection to a database of any kind.
pub enum DatabaseClient {
    MySql(MySqlConnection),
    Postgres(PgConnection),
    Sqlite(SqliteConnection),
}

/// Database servers that belong to one test, which may kill them. They are killed on drop.
pub struct PrivateServers(TempDir);

/// Defines a test of `async fn $test(db: &TestDatabase)` for each database server, and for SQLite
/// too if the second argument is `Sqlite`.
macro_rules! test_on_databases {
    ($test:ident $(, $sqlite:ident)?) => {
        mod $test {
            use $crate::harness::databases::{TestDatabase, DatabaseKind};

            async fn run_on(kind: DatabaseKind) {
                let db = TestDatabase::create(kind).await;
                super::$test(&db).await;
                db.remove().await;
            }

            $(#[tokio::test]
            async fn sqlite() {
                run_on(DatabaseKind::$sqlite).await;
            })?

            #[tokio::test]
            #[ignore = "needs MySQL: set ASSENT_TEST_MYSQL_URL, as .ci/run does"]
            async fn mysql() {
                run_on(DatabaseKind::MySql).await;
            }

            #[tokio::test]
            #[ignore = "needs MariaDB: set ASSENT_TEST_MARIADB_URL, as .ci/run does"]
            async fn mariadb() {
                run_on(DatabaseKind::MariaDb).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
            async fn postgres() {
                run_on(DatabaseKind::Postgres).await;
            }
        }
    };
}
pub(crate) use test_on_databases;

impl DatabaseKind {
    /// The lowercase name that `.ci/databases` uses.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl TestDatabase {
    /// Creates a database in a temporary file, or on the server in `ASSENT_TEST_<KIND>_URL`.
    pub async fn create(kind: DatabaseKind) -> Self {
        if kind == DatabaseKind::Sqlite {
            let directory = tempfile::tempdir().unwrap();
            let url = format!("sqlite:{}/app.db?mode=rwc", directory.path().display());
            return Self { kind, url, location: Location::File { _directory: directory } };
        }
        let variable = format!("ASSENT_TEST_{}_URL", kind.name().to_uppercase());
        Self::create_at(kind, &std::env::var(&variable).expect(&variable)).await
    }

    /// Creates a database with a random name on the server at `server_url`.
    async fn create_at(kind: DatabaseKind, server_url: &str) -> Self {
        let name = format!("test_{:016x}", rand::random::<u64>());
        DatabaseClient::connect(server_url)
            .await
            .query(&format!("CREATE DATABASE {name}"))
            .await
            .unwrap();
        let mut url = Url::parse(server_url).unwrap();
        url.set_path(&name);
        Self { kind, url: url.into(), location: Location::Server { url: server_url.into(), name } }
    }

    /// Drops the database.
    pub async fn remove(self) {
        let Location::Server { url, name } = self.location else { return };
        let force = if self.kind == DatabaseKind::Postgres { "WITH (FORCE)" } else { "" };
        DatabaseClient::connect(&url)
            .await
            .query(&format!("DROP DATABASE {name} {force}"))
            .await
            .unwrap();
    }

    /// Writes a consistent dump to `file`, with the server's own tool.
    pub async fn dump(&self, file: &std::path::Path) {
        self.run_transfer("dump", |command| command.stdout(std::fs::File::create(file).unwrap()))
            .await;
    }

    /// Replaces the database's tables with those of the dump in `file`.
    pub async fn load(&self, file: &std::path::Path) {
        self.run_transfer("load", |command| {
            command.stdin(std::fs::File::open(file).unwrap()).stdout(Stdio::null())
        })
        .await;
    }

    /// Runs `.ci/databases` with `subcommand`, after `redirect` has set its input or output.
    async fn run_transfer(
        &self,
        subcommand: &str,
        redirect: impl FnOnce(&mut Command) -> &mut Command,
    ) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/databases"));
        let status =
            redirect(command.args([subcommand, &self.kind.name(), &self.url])).status().await;
        assert!(status.unwrap().success(), "cannot {subcommand} the database");
    }

    pub async fn connect(&self) -> DatabaseClient {
        DatabaseClient::connect(&self.url).await
    }

    /// Runs `sql` on a new connection. Returns each row as text, with spaces between columns.
    pub async fn query(&self, sql: &str) -> Vec<String> {
        let mut client = self.connect().await;
        let rows = client.query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
        client.close().await;
        rows
    }

    /// Returns the ids of the prepared branches that contain `fragment`, sorted and quoted for SQL.
    /// MySQL lists the branches of the whole server, including those of other tests.
    pub async fn list_prepared_branches(&self, fragment: &str) -> Vec<String> {
        let format_xid = |row: String| {
            let [_, length, _, id_parts] = row.splitn(4, ' ').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let (global, qualifier) = id_parts.split_at(length.parse().unwrap());
            format!("'{global}','{qualifier}'")
        };
        let mut branch_ids = match self.kind {
            DatabaseKind::Postgres => {
                self.query("SELECT quote_literal(gid) FROM pg_prepared_xacts").await
            }
            _ => self.query("XA RECOVER").await.into_iter().map(format_xid).collect(),
        };
        branch_ids.retain(|id| id.contains(fragment));
        branch_ids.sort();
        branch_ids
    }
}

impl DatabaseClient {
    pub async fn connect(url: &str) -> Self {
        match url.split_once(':').unwrap().0 {
            "sqlite" => Self::Sqlite(SqliteConnection::connect(url).await.unwrap()),
            "postgres" | "postgresql" => Self::Postgres(PgConnection::connect(url).await.unwrap()),
            _ => Self::MySql(MySqlConnection::connect(url).await.unwrap()),
        }
    }

    /// Runs `sql`. Returns each row as text, with spaces between columns.
    pub async fn query(&mut self, sql: &str) -> sqlx::Result<Vec<String>> {
        macro_rules! lines {
            ($connection:ident) => {{
                let rows = $connection.fetch_all(AssertSqlSafe(sql)).await?;
                let lines = rows.iter().map(|row| {
                    let cell =
                        |index| row.get_unchecked::<Option<&str>, _>(index).unwrap_or("NULL");
                    (0..row.len()).map(cell).collect::<Vec<_>>().join(" ")
                });
                Ok(lines.collect())
            }};
        }
        match self {
            Self::MySql(connection) => lines!(connection),
            Self::Postgres(connection) => lines!(connection),
            Self::Sqlite(connection) => lines!(connection),
        }
    }

    pub async fn close(self) {
        let closed = match self {
            Self::MySql(connection) => connection.close().await,
            Self::Postgres(connection) => connection.close().await,
            Self::Sqlite(connection) => connection.close().await,
        };
        closed.unwrap();
    }
}

impl PrivateServers {
    /// Creates the directory for the servers, without starting any.
    pub fn new() -> Self {
        // PostgreSQL runs as another user.
        let permissions = Permissions::from_mode(0o755);
        Self(tempfile::Builder::new().permissions(permissions).tempdir().unwrap())
    }

    /// The directory that holds each server's data.
    pub fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    /// Starts a server of `kind`, and creates a database on it.
    pub async fn start(&self, kind: DatabaseKind) -> TestDatabase {
        let export = self.run_script("start", kind).await;
        TestDatabase::create_at(kind, export.trim().split_once('=').unwrap().1).await
    }

    /// Sends SIGKILL to the server of `kind`, and restarts it on the same port.
    pub async fn crash_and_restart(&self, kind: DatabaseKind) {
        self.run_script("kill", kind).await;
        self.run_script("start", kind).await;
    }

    /// Gives PostgreSQL a synchronous standby, and returns its URL.
    pub async fn add_standby(&self) -> String {
        self.run_script("replicate", DatabaseKind::Postgres).await.trim().into()
    }

    /// Sends SIGKILL to the PostgreSQL primary, and promotes its standby.
    pub async fn fail_over(&self) {
        self.run_script("kill", DatabaseKind::Postgres).await;
        self.run_script("promote", DatabaseKind::Postgres).await;
    }

    /// Writes `pem`, the certificate and key that the server of `kind` will start with.
    pub fn install_certificate(&self, kind: DatabaseKind, pem: &str) {
        std::fs::create_dir_all(self.0.path().join(kind.name())).unwrap();
        std::fs::write(self.0.path().join(kind.name()).join("tls.pem"), pem).unwrap();
    }

    /// Runs `.ci/databases` with `subcommand` for the server of `kind`, and returns its output.
    async fn run_script(&self, subcommand: &str, kind: DatabaseKind) -> String {
        let mut command = Command::from(self.build_command(subcommand));
        let output = command.arg(kind.name()).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Builds a `.ci/databases` command that runs `subcommand` on this directory.
    fn build_command(&self, subcommand: &str) -> std::process::Command {
        let mut command =
            std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/databases"));
        command.arg(subcommand).arg(self.0.path());
        command
    }
}

impl Drop for PrivateServers {
    /// Kills the private database servers.
    fn drop(&mut self) {
        let _ = self.build_command("kill").status();
    }
}
