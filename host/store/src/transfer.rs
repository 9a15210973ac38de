//! Copies a whole SQLite store: to a backup, from a backup, or to a shared store.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use assent_sql::raw::{Arg, Cell, RawRows, read_cells, replace_invalid_bytes};
use futures_util::future::BoxFuture;
use sqlx::{Column, Row};

use crate::{
    Address,
    continuity::BACKUP_SERVER_MARKER,
    data_dir,
    installation::{self, Installation},
    migrations::run_migrations,
    pool::Pools,
    server_identity::identify_file,
    session,
};

/// The tables to copy, each with its key columns and the number of rows per statement.
const TABLES: [(&str, &[&str], usize); 9] = [
    ("assent_continuity", &["only_row"], 1),
    ("assent_outbox", &["sink", "position"], 64),
    ("assent_pauses", &["participant"], 1024),
    ("assent_audit", &["number"], 64),
    ("assent_components", &["digest", "number"], 4),
    ("assent_versions", &["pin"], 4),
    ("assent_locks", &["id", "name"], 1024),
    ("assent_parts", &["id", "number"], 4),
    ("assent_transactions", &["arrival"], 1024),
];
/// Stored as the target's `disabled_reason` and compared on a retry, so the text must not change.
const HALF_COPIED: &str = "it is half copied; run `assent store copy` again";

/// Writes a snapshot of `store_path` to the new file `backup_path`. A server may be running.
pub fn create_backup<'a>(store_path: &'a Path, backup_path: &'a Path) -> BoxFuture<'a, Result<()>> {
    // Boxed, so that the code is generated in this crate and not in each caller.
    Box::pin(async move {
        ensure!(
            store_path.is_file(),
            "there is no store at {}; pass the server's --data",
            store_path.display()
        );
        ensure!(!backup_path.exists(), "{} exists; name a new file", backup_path.display());
        let backup_path = std::path::absolute(backup_path)?;
        let temporary_file =
            tempfile::NamedTempFile::new_in(backup_path.parent().context("name a file")?)?;
        let mut source = session::connect(&Address::Sqlite(store_path.into()), false).await?;
        let name = temporary_file
            .path()
            .to_str()
            .context("the backup's path is not UTF-8; choose another")?;
        source.execute("VACUUM INTO ?", &[name.into()]).await?;
        // Mark the file itself, so that the store is held even if it is restored by a plain copy.
        mark_as_backup(temporary_file.path()).await?;
        temporary_file.as_file().sync_all()?;
        temporary_file.persist_noclobber(&backup_path)?;
        data_dir::sync_parent_directory(&backup_path)
    })
}

/// Checks the backup `backup_path`, and installs it at `store_path`, which must hold no store.
pub fn restore_backup<'a>(
    backup_path: &'a Path,
    store_path: &'a Path,
) -> BoxFuture<'a, Result<()>> {
    // Boxed, so that the code is generated in this crate and not in each caller.
    Box::pin(async move {
        let address = Address::Sqlite(store_path.into());
        let _lock = installation::lock_sqlite_store(&address)?;
        // SQLite finds these beside the file that a symbolic link leads to, and would apply them.
        let store_path = &store_path.canonicalize()?;
        for suffix in ["", "-wal", "-journal"] {
            let mut path = store_path.clone().into_os_string();
            path.push(suffix);
            ensure!(
                !Path::new(&path).metadata().is_ok_and(|metadata| metadata.len() > 0),
                "{} exists; move it aside, with the other files of the old store, or restore into a new --data",
                path.display()
            );
        }
        let temporary_file = tempfile::NamedTempFile::new_in(store_path.with_file_name(""))?;
        let mut source = std::fs::File::open(backup_path)
            .with_context(|| format!("cannot read {}", backup_path.display()))?;
        std::io::copy(&mut source, &mut temporary_file.as_file())?;

        let pools = Pools::new(&Address::Sqlite(temporary_file.path().into()));
        let check = async {
            let integrity_rows =
                pools.maintenance.query_rows::<(String,)>("PRAGMA integrity_check(1)", &[]).await?;
            ensure!(integrity_rows == [("ok".into(),)], "the file fails SQLite's integrity check");
            Installation::read_if_initialized(&pools).await?.context("the file holds no store")
        };
        let checked = check.await;
        pools.close().await;
        checked.with_context(|| {
            format!("{} is not a whole backup; use another", backup_path.display())
        })?;
        mark_as_backup(temporary_file.path()).await?;
        temporary_file.as_file().sync_all()?;
        temporary_file.persist(store_path)?;
        data_dir::sync_parent_directory(store_path)
    })
}

/// Marks the store at `backup_path` as a backup, so that the first node that opens it holds it.
async fn mark_as_backup(backup_path: &Path) -> Result<()> {
    let address = Address::Sqlite(backup_path.into());
    run_migrations(&address).await?;
    let mut connection = session::connect(&address, true).await?;
    connection
        .execute("UPDATE assent_continuity SET server = ?", &[BACKUP_SERVER_MARKER.into()])
        .await?;
    Ok(connection.close().await?)
}

/// Copies the store at `store_path` to the empty database at `target_address`, and disables the
/// source. Returns the number of transactions copied. It can be run again after a failure.
pub fn copy_store<'a>(
    store_path: &'a Path,
    target_address: &'a Address,
) -> BoxFuture<'a, Result<u64>> {
    // Boxed, so that the code is generated in this crate and not in each caller.
    Box::pin(async move {
        ensure!(
            store_path.is_file(),
            "there is no store at {}; pass the server's --data",
            store_path.display()
        );
        let source_address = Address::Sqlite(store_path.into());
        let _locks = (
            installation::lock_sqlite_store(&source_address)?,
            installation::lock_sqlite_store(target_address)?,
        );
        let (source, target) = (Pools::new(&source_address), Pools::new(target_address));
        let source_installation = Installation::read_if_initialized(&source)
            .await?
            .context("the source has never been served")?;
        let moved_reason =
            format!("it was moved to {target_address} by `assent store copy`; serve that store");
        match Installation::read_if_initialized(&target)
            .await
            .with_context(|| format!("cannot open {target_address}"))?
        {
            Some(target_installation)
                if target_installation.id != source_installation.id
                    || target_installation.disabled_reason != HALF_COPIED =>
            {
                bail!("{target_address} already holds a store; copy into an empty database")
            }
            _ => ensure!(
                ["", &moved_reason].contains(&&*source_installation.disabled_reason),
                "{}",
                source_installation.disabled_reason
            ),
        }
        run_migrations(&source_address).await?;
        run_migrations(target_address).await?;

        Installation { disabled_reason: HALF_COPIED.into(), ..source_installation.clone() }
            .insert_if_absent(&target)
            .await?;
        let mut connection = target.maintenance.get().await?;
        let tickets_sql = "SELECT tickets FROM assent_installation";
        let tickets = source.readers.get().await?.query_integer(tickets_sql, &[]).await?;
        let mut row_count = 0;
        for (table, key, page_size) in TABLES {
            // The source may have been served since an earlier attempt.
            let truncate_command = if matches!(target_address, Address::Sqlite(_)) {
                "DELETE FROM"
            } else {
                "TRUNCATE TABLE"
            };
            connection.execute(&format!("{truncate_command} {table}"), &[]).await?;
            let key_list = key.join(", ");
            let placeholders = vec!["?"; key.len()].join(", ");
            let mut last_key = Vec::<Cell>::new();
            row_count = 0;
            loop {
                let after = Vec::from_iter(last_key.iter().map(Arg::from));
                let range = if after.is_empty() {
                    "1".into()
                } else {
                    format!("({key_list}) > ({placeholders})")
                };
                let sql = format!(
                    "SELECT * FROM {table} WHERE {range} ORDER BY {key_list} LIMIT {page_size}"
                );
                let rows = source.readers.get().await?.fetch_rows(&sql, &after).await?;
                let RawRows::Sqlite(rows) = rows else { unreachable!("the source is SQLite") };
                let Some(first) = rows.first() else { break };
                let columns: Vec<_> = first.columns().iter().map(Column::name).collect();
                let key_indexes = key.iter().map(|name| Ok(first.try_column(*name)?.ordinal()));
                let key_indexes = key_indexes.collect::<Result<Vec<_>>>()?;
                let mut cells = Vec::new();
                for row in &rows {
                    let mut row = read_cells(row)?;
                    last_key = key_indexes.iter().map(|index| row[*index].clone()).collect();
                    if target_address.is_shared() && replace_invalid_text(&mut row) {
                        let key = Vec::from_iter(last_key.iter().map(Cell::to_string)).join("/");
                        source.damage_log.log_row(
                            table,
                            &key,
                            "the row's invalid text is copied as `?`",
                        );
                    }
                    cells.extend(row);
                }
                connection.begin().await?;
                connection
                    .insert_if_absent(table, &columns, &Vec::from_iter(cells.iter().map(Arg::from)))
                    .await?;
                connection.commit().await?;
                row_count += rows.len() as u64;
            }
        }

        // A source that is itself a backup or a copy keeps its record of that, and is held.
        let clear_server_sql = "UPDATE assent_continuity SET server = '' WHERE server = ?";
        connection.execute(clear_server_sql, &[(&identify_file(store_path)?).into()]).await?;

        // Disable the source before enabling the target, so that they are never both served.
        source
            .maintenance
            .execute("UPDATE assent_installation SET notice = ?", &[(&moved_reason).into()])
            .await?;
        let enable_sql = "UPDATE assent_installation SET notice = '', tickets = ?, secret = ?, old_keys = ?, audit_head = ?";
        let Installation { secret, old_keys, audit_head, .. } = &source_installation;
        connection
            .execute(
                enable_sql,
                &[tickets.into(), secret.into(), old_keys.into(), audit_head.into()],
            )
            .await?;
        drop(connection);
        source.close().await;
        target.close().await;
        Ok(row_count)
    })
}

/// Replaces the bytes of `row` that a database server would reject. Returns whether any were.
fn replace_invalid_text(row: &mut [Cell]) -> bool {
    let mut has_changed = false;
    for cell in row {
        if let Cell::Text(text) = cell {
            let valid_text = replace_invalid_bytes(text);
            has_changed |= valid_text != *text;
            *text = valid_text;
        }
    }
    has_changed
}
