//! `assent jobs`: prints the SQL that creates or upgrades a job table.

use assent_config::TableName;
use assent_sql::Dialect;

/// The subcommands of `assent jobs`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the SQL that creates a job table
    Schema {
        #[arg(long, value_enum, default_value = "mysql")]
        dialect: DialectArgument,
        #[arg(long, default_value_t, value_parser = |name: &str| TableName::try_from(name.to_owned()))]
        table: TableName,
        /// Print only what the original eight-column table lacks. Its rows are kept, and do not run
        #[arg(long)]
        alter: bool,
        /// Print only what a job table without the column assent_nonce lacks. Its rows still run
        #[arg(long, conflicts_with = "alter")]
        upgrade: bool,
    },
}

/// The values of `--dialect`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DialectArgument {
    #[value(alias = "mariadb")]
    Mysql,
    #[value(alias = "postgresql")]
    Postgres,
    Sqlite,
}

/// Prints the SQL for `table`: all of it, or with `alter` or `upgrade` only what is missing.
pub fn run(Command::Schema { dialect, table, alter, upgrade }: Command) {
    let dialect = match dialect {
        DialectArgument::Mysql => Dialect::MySql,
        DialectArgument::Postgres => Dialect::Postgres,
        DialectArgument::Sqlite => Dialect::Sqlite,
    };
    let sql = if upgrade {
        assent_relay::format_schema_upgrade(dialect, &table)
    } else {
        assent_relay::format_schema(dialect, &table, alter)
    };
    print_line!("{sql}");
}
