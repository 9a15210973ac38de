//! Applies the schema migrations in `migrations/`. A lock serializes nodes that start together.

use anyhow::{Result, bail};
use assent_sql::{Dialect, raw::RawConnection};
use include_dir::{Dir, include_dir};
use sqlx::{
    Executor, MySqlConnection, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

use crate::{Address, session};

static MIGRATIONS: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations");

/// Applies pending migrations at `address`. Fails if the store has one that this release lacks.
pub(crate) async fn run_migrations(address: &Address) -> Result<()> {
    let mut raw_connection = session::connect(address, true).await?;
    let result = match &mut raw_connection {
        RawConnection::Sqlite(connection) => {
            create_migrator(Dialect::Sqlite).run_direct(None, &mut **connection, false).await
        }
        RawConnection::Postgres(connection) => {
            connection.execute("SET lock_timeout = 0").await.map_err(MigrateError::from)?;
            create_migrator(Dialect::Postgres).run_direct(None, &mut **connection, false).await
        }
        RawConnection::MySql(connection) => run_on_mysql(connection).await,
        RawConnection::Custom(_) => Ok(()),
    };
    match result {
        Err(MigrateError::VersionMissing(version)) => {
            bail!("the store has migration {version}, from a newer release; upgrade Assent")
        }
        result => result?,
    }
    Ok(raw_connection.close().await?)
}

/// Builds the migrator of the store's schema in `dialect`, from the files
/// `migrations/{dialect}/{version}_{description}.sql`. A custom driver applies these itself.
pub fn create_migrator(dialect: Dialect) -> Migrator {
    let directory = match dialect {
        Dialect::Sqlite => "sqlite",
        Dialect::Postgres => "postgres",
        Dialect::MySql => "mysql",
    };
    let files = MIGRATIONS.get_dir(directory).into_iter().flat_map(Dir::files);
    let migrations = files.map(|file| {
        let parse = || {
            let (version, description) = file.path().file_stem()?.to_str()?.split_once('_')?;
            Some(Migration::new(
                version.parse().ok()?,
                description.replace('_', " ").into(),
                MigrationType::Simple,
                file.contents_utf8()?.into_sql_str(),
                false,
            ))
        };
        parse().expect("a migration is a UTF-8 file named {version}_{description}.sql")
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    migrator.dangerous_set_table_name("assent_migrations");
    migrator
}

/// Migrates a MySQL store. MySQL cannot roll back DDL, so an interrupted migration is run again.
async fn run_on_mysql(connection: &mut MySqlConnection) -> Result<(), MigrateError> {
    let migrator = create_migrator(Dialect::MySql);
    // sqlx requests its own lock with a negative timeout, with which MariaDB acquires no lock.
    connection
        .execute("SELECT GET_LOCK(CONCAT('assent.', SHA2(DATABASE(), 224)), 31536000)")
        .await?;
    match migrator.run_direct(None, &mut *connection, false).await {
        Err(MigrateError::Dirty(version)) if migrator.version_exists(version) => {
            connection.execute("DELETE FROM assent_migrations WHERE NOT success").await?;
            migrator.run_direct(None, connection, false).await
        }
        Err(MigrateError::Dirty(version)) => Err(MigrateError::VersionMissing(version)),
        result => result,
    }
}
