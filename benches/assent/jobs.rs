//! The job-table relay: how soon a row starts, and how fast a backlog drains.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use assent_sql::Dialect;
use tokio::time::timeout;

use crate::{
    harness::{
        connection::Connection,
        load::SHORT_TIMING,
        participant::{CALL_TIMEOUT, Participant, build_payload},
        server::{Server, wait_until},
        statistics::median,
        store,
        workload::SAGA,
    },
    options::Options,
};

const BACKLOG_ROWS: usize = 100_000;
const FINISHED_ROWS: usize = 1_000_000;
const KICK_COUNT: usize = 500;

/// A server that relays the table `benchmark_job`, and the application's connection to it.
struct JobBenchmark {
    application: assent_sql::Connection,
    participant: Arc<Participant>,
    server: Server,
}

/// Prints the kick latency and drain rates on SQLite and on each `--database`.
pub async fn run(options: &Options) -> Result<()> {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let sqlite = format!("sqlite:{}/app.db?mode=rwc", directory.path().display());
    for url in [&sqlite].into_iter().chain(&options.database) {
        println!("\nA job table in {}", store::get_url_scheme(url));
        let mut bench = JobBenchmark::new(url, &directory.path().join("url")).await?;
        for table in ["empty table", "a million finished rows"] {
            let p50 = bench.measure_kick_latency().await?;
            print!("{table:<24} kick p50 {p50:.2?}");
            // The machine's speed drifts, so each drain is compared with the rounds around it.
            let mut before = bench.measure_api_rate().await?;
            for (kind, key_count) in [("no keys", 0), ("1,000 keys", 1000)] {
                let rate = bench.measure_drain_rate(key_count).await?;
                let after = bench.measure_api_rate().await?;
                let share = rate / std::mem::replace(&mut before, after).midpoint(after);
                print!("  {kind} {rate:.0} rows/s ({:.0}% of the API's)", 100.0 * share);
            }
            println!();
            bench.fill_table().await?;
        }
        bench.application.run_script("DROP TABLE benchmark_job").await?;
    }
    Ok(())
}

impl JobBenchmark {
    /// Recreates `benchmark_job` at `url`, and starts a server that reads `url` from `url_file`.
    async fn new(url: &str, url_file: &std::path::Path) -> Result<Self> {
        let database = store::open_database(url)?;
        let mut application = database.acquire().await?;
        if database.dialect() == Dialect::Sqlite {
            application.run_script("PRAGMA journal_mode = WAL").await?;
        }
        let table = "benchmark_job".to_owned().try_into().map_err(anyhow::Error::msg)?;
        let schema = assent_relay::format_schema(database.dialect(), &table, false);
        application.run_script(&format!("DROP TABLE IF EXISTS benchmark_job; {schema}")).await?;

        std::fs::write(url_file, url)?;
        let participant = Participant::start().await?;
        let step = |index| {
            format!(
                "{{ participant = 'bank', mode = 'saga', operation = 's{index}', bind = {{ '' = '/input' }} }}"
            )
        };
        let config = format!(
            "{}[databases.app]\nurl.file = '{}'\n[flows.saga]\nsteps = [{}, {}]\n\
             [jobs.claims]\ndatabase = 'app'\ntable = 'benchmark_job'\nflows = ['saga']",
            participant.format_config("bank"),
            url_file.display(),
            step(0),
            step(1)
        );
        Ok(Self { application, server: Server::start(&config).await?, participant })
    }

    /// Returns the sagas per second that 128 API clients achieve.
    async fn measure_api_rate(&self) -> Result<f64> {
        Ok(SAGA.run(&[self.server.address], &self.participant, 128, SHORT_TIMING).await?.rate)
    }

    /// Inserts a job for each of `ids`, spread over `key_count` ordering keys, or with none if 0.
    async fn insert_jobs(&mut self, ids: &[String], key_count: usize) -> Result<()> {
        let row = |(index, id): (usize, &String)| {
            let key = index.checked_rem(key_count).map_or("NULL".into(), |key| format!("'{key}'"));
            format!("('saga', '{}', {key})", build_payload(id, SAGA.input_bytes))
        };
        let rows: Vec<_> = ids.iter().enumerate().map(row).collect();
        for rows in rows.chunks(2000) {
            let sql = format!(
                "INSERT INTO benchmark_job (type, data, ordering_key) VALUES {}",
                rows.join(",")
            );
            self.application.run_script(&sql).await?;
        }
        Ok(())
    }

    /// Returns the median time from a job row's commit, followed by a kick, to its first call.
    async fn measure_kick_latency(&mut self) -> Result<Duration> {
        let mut api = Connection::connect(self.server.address).await?;
        let mut times = Vec::new();
        for _ in 0..KICK_COUNT {
            let id = [uuid::Uuid::now_v7().to_string()];
            let first_call = self.participant.expect_calls(&id[0], 1);
            self.insert_jobs(&id, 0).await?;
            let committed = Instant::now();
            api.send("POST", "/v1/jobs/claims/kick", Default::default()).await?;
            timeout(CALL_TIMEOUT, first_call).await.context("a row never started")??;
            times.push(committed.elapsed());
            self.wait_for_write_back().await?;
        }
        Ok(median(times))
    }

    /// Inserts a backlog, and returns the rows per second from its commit until all succeed.
    async fn measure_drain_rate(&mut self, key_count: usize) -> Result<f64> {
        let ids: Vec<_> = (0..BACKLOG_ROWS).map(|_| uuid::Uuid::now_v7().to_string()).collect();
        let calls: Vec<_> =
            ids.iter().map(|id| self.participant.expect_calls(id, SAGA.call_count())).collect();
        self.application.begin().await?;
        self.insert_jobs(&ids, key_count).await?;
        self.application.commit().await?;
        let started = Instant::now();
        let unexpected_before = self.participant.unexpected_calls.load(Relaxed);
        Connection::connect(self.server.address)
            .await?
            .send("POST", "/v1/jobs/claims/kick", Default::default())
            .await?;
        for completion in calls {
            timeout(CALL_TIMEOUT, completion).await.context("the backlog has stalled")??;
        }
        self.wait_for_write_back().await?;
        ensure!(
            self.participant.unexpected_calls.load(Relaxed) == unexpected_before,
            "a row ran twice"
        );
        Ok(BACKLOG_ROWS as f64 / started.elapsed().as_secs_f64())
    }

    /// Waits until no job row is `running` or `parked`.
    async fn wait_for_write_back(&mut self) -> Result<()> {
        let open = "SELECT id FROM benchmark_job WHERE status IN ('running', 'parked') LIMIT 1";
        wait_until(
            "the rows to end",
            async || Ok(self.application.run(open, &[]).await?.count == 0),
        )
        .await
    }

    /// Copies existing rows until the table has `FINISHED_ROWS`.
    async fn fill_table(&mut self) -> Result<()> {
        let count = "SELECT COUNT(*) FROM benchmark_job";
        while self.application.run(count, &[]).await?.rows[0][0].as_integer()
            < Some(FINISHED_ROWS as i64)
        {
            let copy = format!(
                "INSERT INTO benchmark_job (type, data, status, ordering_key, transaction_id)
                 SELECT type, data, status, ordering_key, transaction_id FROM benchmark_job LIMIT {}",
                2 * BACKLOG_ROWS
            );
            self.application.run_script(&copy).await?;
        }
        Ok(())
    }
}
