//! An empty store for one measurement.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use assent_sql::Database;

/// The value of `--store` that selects the default SQLite store.
pub const SQLITE: &str = "sqlite";

/// A scratch database, which is dropped with this value.
pub struct Store {
    /// `sqlite`, or the scheme of the server's URL.
    pub kind: String,
    /// `None` for the default, SQLite in the data directory.
    pub url: Option<String>,
    server: String,
    name: String,
}

impl Store {
    /// `server` is [`SQLITE`], or the URL of a server on which to create a database.
    pub async fn create(server: &str) -> Result<Arc<Self>> {
        let kind = get_url_scheme(server).into();
        let name = format!("benchmark_{:08x}", rand::random::<u32>());
        let mut store = Self { kind, url: None, server: server.into(), name };
        if server != SQLITE {
            store.run_on_server(&format!("CREATE DATABASE {}", store.name)).await?;
            let mut url = url::Url::parse(server)?;
            url.set_path(&store.name);
            store.url = Some(url.into());
        }
        Ok(store.into())
    }

    /// Runs PostgreSQL's deferred work now, so that it does not slow a peer's round.
    pub async fn vacuum_and_checkpoint(&self) -> Result<()> {
        if let Some(url) = self.url.as_ref().filter(|url| url.starts_with("postgres")) {
            let mut connection = open_database(url)?.acquire().await?;
            connection.run_script("VACUUM").await?;
            connection.run_script("CHECKPOINT").await?;
        }
        Ok(())
    }

    /// Runs `sql` on the server, outside the scratch database.
    async fn run_on_server(&self, sql: &str) -> Result<()> {
        open_database(&self.server)?.acquire().await?.run_script(sql).await?;
        Ok(())
    }
}

/// Drops the database even after a failure, since it can hold gigabytes.
impl Drop for Store {
    /// Drops the scratch database from its server, if there is one. A failure is only printed.
    fn drop(&mut self) {
        if self.url.is_none() {
            return;
        }
        let force = if self.kind.starts_with("postgres") { "WITH (FORCE)" } else { "" };
        let sql = format!("DROP DATABASE {} {force}", self.name);
        let remove = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            if let Err(error) = runtime
                .map_err(Into::into)
                .and_then(|runtime| runtime.block_on(self.run_on_server(&sql)))
            {
                eprintln!("cannot drop database {}: {error:#}", self.name);
            }
        };
        // A runtime cannot be started on a thread that is running another.
        std::thread::scope(|scope| _ = scope.spawn(remove));
    }
}

/// Returns the scheme of `url`, which is safe to print: the rest may hold a password.
pub fn get_url_scheme(url: &str) -> &str {
    url.split(':').next().unwrap_or_default()
}

/// Opens a connection pool for the database at `url`.
pub fn open_database(url: &str) -> Result<Arc<Database>> {
    let settings = serde_json::from_value(serde_json::json!({ "url": url, "lock_timeout": "1m" }))?;
    Database::open("benchmark", &settings, None).map_err(|error| anyhow!(error))
}
