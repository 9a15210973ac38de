//! The maintenance commands, which process every record of a store.

use anyhow::Result;

use crate::{
    harness::{
        assent_target::AssentTarget,
        store::{SQLITE, Store},
        table::{Table, format_time_per_item, iterate_stores},
        workload::SAGA,
    },
    options::Options,
};

/// Measures the commands on each `--store`, at two sizes.
pub async fn run(options: &Options, table: &mut Table) {
    for store in iterate_stores("Commands over every finished saga", options) {
        for count in [10_000, 50_000] {
            if let Err(error) = measure_commands(store, count, table).await {
                table.record_failure(&error);
            }
        }
    }
}

/// Times a backup (SQLite) or a copy onto `store` of `count` sagas, and then a key rotation.
async fn measure_commands(store: &str, count: usize, table: &mut Table) -> Result<()> {
    let mut target = AssentTarget::start(SQLITE).await?;
    target.run_transactions(count, SAGA).await?;
    let server = &mut target.server;
    let store = Store::create(store).await?;
    let title = |command| format!("{command}, {count} sagas");

    let (command, line) = match &store.url {
        None => ("store backup", "store backup all.db".into()),
        Some(url) => ("store copy", format!("store copy --to {url}")),
    };
    server.stop().await?;
    table
        .print_row(&title(command), async {
            Ok(format_time_per_item(count, server.time_command(&line, 0).await?))
        })
        .await;

    server.store = store;
    server.restart_with_new_key().await?;
    let rotate = async {
        Ok(format_time_per_item(count, server.time_command("key rotate --reason test", 0).await?))
    };
    table.print_row(&title("key rotate"), rotate).await;
    Ok(())
}
