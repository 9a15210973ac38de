//! Two steps through `builtin:sql`, checked against the database's rows.

use anyhow::{Result, ensure};

use crate::{
    harness::{
        assent_target::AssentTarget,
        load::{LONG_TIMING, SHORT_TIMING, Timing},
        server::write_secret_file,
        store::{self, Store},
        table::{Table, iterate_stores},
        workload::{TWO_PHASE, Workload},
    },
    options::Options,
};

const XA: Workload = Workload { in_sql: true, waits: true, ..TWO_PHASE };
const LOCAL: Workload = Workload { mode: "deferred", ..XA };

/// Measures XA and local transactions on each `--database`, for each `--store`.
pub async fn run(options: &Options, table: &mut Table) {
    for store in iterate_stores("Two steps in each --database, to the final state", options) {
        for database in &options.database {
            // PostgreSQL's `max_prepared_transactions` must be twice the number of XA clients.
            for (workload, clients, timing) in [
                (XA, 1, SHORT_TIMING),
                (XA, 16, SHORT_TIMING),
                (LOCAL, 16, SHORT_TIMING),
                (LOCAL, 2000, LONG_TIMING),
            ] {
                let title = format!(
                    "{}, {}, {clients} at once",
                    store::get_url_scheme(database),
                    workload.mode
                );
                table
                    .print_row(
                        &title,
                        measure_sql_workload(store, database, workload, clients, timing),
                    )
                    .await;
            }
        }
    }
}

/// Runs one round of `workload` on a scratch database of `database`, and verifies its row count.
/// Returns a report line with the rate, latencies, CPU time and memory use.
async fn measure_sql_workload(
    store: &str,
    database: &str,
    workload: Workload,
    clients: usize,
    timing: Timing,
) -> Result<String> {
    let scratch = Store::create(database).await?;
    let url = scratch.url.as_deref().unwrap_or(database);
    let database = store::open_database(url)?;
    let url = write_secret_file(url)?;
    let mut application = database.acquire().await?;
    application
        .run_script("CREATE TABLE entry (id VARCHAR(36), step VARCHAR(16), PRIMARY KEY (id, step))")
        .await?;

    let participant = |name: &str| {
        let operation = |name| {
            format!(
                "settings.operations.{name}.statements = ['INSERT INTO entry VALUES (:input.id, :step)']\n"
            )
        };
        format!(
            "[participants.{name}]\nadapter = 'builtin:sql'\ndatabases = ['app']\nsettings.database = 'app'\n"
        ) + &operation("s0")
            + &operation("s1")
    };
    let config = format!("[databases.app]\nurl.file = {:?}\n", url.to_path_buf())
        + &participant("bank")
        + &participant("shop");
    let target = AssentTarget::start_with_config(store, |_| config).await?;
    let (stats, cpu) = target.run_round(workload, clients, timing).await?;

    let rows = application.run("SELECT COUNT(*) FROM entry", &[]).await?.rows[0][0].as_integer();
    let expected_count = workload.step_count * target.server.count_committed().await?;
    ensure!(
        rows == Some(expected_count as i64),
        "the database has {rows:?} rows; expected {expected_count}"
    );
    Ok(format!(
        "{stats}  CPU µs: {:.0} server, {:.0} with the databases  {:.0} MB",
        cpu.servers,
        cpu.with_database,
        target.server.read_anonymous_megabytes()
    ))
}
