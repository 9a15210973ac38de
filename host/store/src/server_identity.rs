//! Which server or file holds the store. A failover, a restore from a dump and a copy each change
//! this identity, and a restart does not.

use std::{io, os::unix::fs::MetadataExt, path::Path, time::UNIX_EPOCH};

use crate::{Address, pool::PooledConnection};

/// The cluster, its timeline (which each promotion advances), its port, the database, and the
/// file of one table (which a restore from a dump replaces).
const POSTGRES_QUERY: &str = "SELECT concat_ws('/',
    (SELECT system_identifier FROM pg_control_system()),
    left(pg_walfile_name(pg_current_wal_lsn()), 8),
    current_setting('port'),
    (SELECT oid FROM pg_database WHERE datname = current_database()),
    pg_relation_filenode(to_regclass('assent_continuity')))";

/// The server, the database, and when one table was created. MariaDB has no `server_uuid`, and
/// skips comments for MySQL 5.7 and later.
const MYSQL_QUERY: &str = "SELECT CONCAT_WS('/',
    /*!80000 @@server_uuid, */ @@server_id, @@port, HEX(DATABASE()), UNIX_TIMESTAMP(create_time))
    FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name = 'assent_continuity'";

/// The identity of the server or file that `connection` is connected to.
pub(crate) async fn identify_server(connection: &mut PooledConnection) -> sqlx::Result<String> {
    let query = match connection.get_address() {
        Address::Sqlite(path) => return Ok(identify_file(path)?),
        Address::Postgres(_) => POSTGRES_QUERY,
        Address::MySql(_) => MYSQL_QUERY,
        Address::Custom(driver) => driver.identity_query(),
    };
    let row = connection.query_rows::<(String,)>(query, &[]).await?.pop();
    row.map(|row| row.0).ok_or(sqlx::Error::RowNotFound)
}

/// The creation time of the file at `path`, or its inode number where the file system keeps none.
/// A rename keeps it, and a copy does not.
pub(crate) fn identify_file(path: &Path) -> io::Result<String> {
    let metadata = path.metadata()?;
    let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(match created.filter(|created| !created.is_zero()) {
        Some(created) => format!("created/{}", created.as_nanos()),
        None => format!("inode/{}", metadata.ino()),
    })
}
