//! The time for one page of a list. It should not depend on how many rows the store holds.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use assent_api::view::PageView;

use crate::{
    harness::{
        assent_target::AssentTarget,
        connection::{BEARER, Connection},
        fill,
        server::{Server, write_secret_file},
        statistics::median,
        table::{Table, iterate_stores},
        workload::{SAGA, Workload},
    },
    options::Options,
};

const STORE_SIZES: [i64; 2] = [100_000, 1_000_000];
/// Fewer than a page, so a query with no index has to read the whole store.
const RARE_ROW_COUNT: usize = 10;
const PAGE_SIZE: usize = 100;
const REPEAT_COUNT: usize = 21;
/// The token of a service that has created nothing, and may list only its own transactions.
const NEW_CALLER_BEARER: &str = "Bearer the-token-of-a-newcomer";

/// Prints the time of each list filter on each `--store`, at each of `STORE_SIZES`.
pub async fn run(options: &Options, table: &mut Table) -> Result<()> {
    let token = write_secret_file(NEW_CALLER_BEARER.trim_start_matches("Bearer "))?;
    let caller = format!("[callers.newcomer]\ntoken.file = {:?}", token.to_path_buf());
    for store in iterate_stores(&format!("One page of a list, among {STORE_SIZES:?} rows"), options)
    {
        let mut servers = Vec::new();
        for rows in STORE_SIZES {
            servers.push(start_filled_server(store, &caller, rows).await?);
        }
        for (title, bearer, query, expected_count) in [
            ("no filter", BEARER, "", PAGE_SIZE),
            ("a page of 1,000", BEARER, "limit=1000", 1000),
            ("a later page", BEARER, "cursor=", PAGE_SIZE),
            ("committed", BEARER, "state=committed", PAGE_SIZE),
            ("rolled back, a few", BEARER, "state=rolled_back", RARE_ROW_COUNT),
            ("committing, a few", BEARER, "state=committing", RARE_ROW_COUNT),
            ("timed out, none", BEARER, "state=timeout", 0),
            ("parked, a few", BEARER, "parked=true", RARE_ROW_COUNT),
            ("parked and committed, none", BEARER, "parked=true&state=committed", 0),
            ("a service's own, none", NEW_CALLER_BEARER, "", 0),
            ("a service's committed, none", NEW_CALLER_BEARER, "state=committed", 0),
        ] {
            table.print_row(title, time_list_query(&servers, bearer, query, expected_count)).await;
        }
    }
    Ok(())
}

/// Starts a server with the config `caller`, `rows` committed sagas and a few in other states.
async fn start_filled_server(store: &str, caller: &str, rows: i64) -> Result<Server> {
    let mut target = AssentTarget::start_with_config(store, |participant| {
        participant.format_parking_config("bank") + caller
    })
    .await?;
    target.run_transactions(2000, SAGA).await?;
    fill::fill_store(rows, &mut target.server).await?;
    target.run_transactions(RARE_ROW_COUNT, Workload { operation: "refuse", ..SAGA }).await?;
    target.park_transactions(RARE_ROW_COUNT).await?;
    Ok(target.server)
}

/// Formats the median time of `query` on each of `servers`. A page must have `expected_count` rows.
async fn time_list_query(
    servers: &[Server],
    bearer: &'static str,
    query: &str,
    expected_count: usize,
) -> Result<String> {
    let mut cells = String::new();
    for server in servers {
        let mut connection = Connection::connect_with_bearer(server.address, bearer).await?;
        let mut path = format!("/v1/transactions?{query}");
        if query == "cursor=" {
            let first = server.get("/v1/transactions?limit=1000").await?;
            path += &serde_json::from_slice::<PageView>(&first)?
                .next_cursor
                .context("the first page has no cursor")?;
        }
        let mut times = Vec::new();
        for _ in 0..REPEAT_COUNT {
            let started = Instant::now();
            let page = connection.get(&path).await?;
            times.push(started.elapsed());
            let listed = serde_json::from_slice::<PageView>(&page)?.transactions.len();
            ensure!(
                listed == expected_count,
                "{listed} transactions were listed; expected {expected_count}"
            );
        }
        cells += &format!("{:>10.2?}", median(times));
    }
    Ok(cells)
}
