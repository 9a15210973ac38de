//! Collects a statement's rows from any of the drivers, up to a limit.

use futures_util::{TryStreamExt, stream::BoxStream};
use sqlx::{Column, Either, Row, error::BoxDynError};

use crate::{Error, Fault, Rows, Value};

/// The maximum number of rows and bytes in one statement's result.
#[derive(Clone, Copy)]
pub struct ResultLimit {
    pub rows: usize,
    pub bytes: usize,
}

impl ResultLimit {
    /// Fails with `TOO_MANY_ROWS` if `row_count` or `byte_count` exceeds the limit.
    pub(crate) fn check(self, row_count: usize, byte_count: usize) -> Result<(), Error> {
        let Self { rows, bytes } = self;
        if row_count > rows || byte_count > bytes {
            let detail = format!("the statement returns more than {rows} rows or {bytes} bytes");
            return Err(reject_result("TOO_MANY_ROWS", detail));
        }
        Ok(())
    }
}

/// Builds the error for a rejected result. It is in doubt, because the statement has already run.
fn reject_result(code: &str, detail: String) -> Error {
    Error { in_doubt: true, ..Error::new(Fault::Rejected, code, detail) }
}

/// A driver's stream of completion results (`Done`) and rows (`R`).
pub(crate) type ResultStream<'a, Done, R> = BoxStream<'a, sqlx::Result<Either<Done, R>>>;

/// Reads `results` to the end, converting each column with `decode`. Fails if the rows exceed
/// `limit` or a column cannot be decoded.
pub(crate) async fn collect_rows<Done, R: Row>(
    mut results: ResultStream<'_, Done, R>,
    limit: ResultLimit,
    count_affected_rows: fn(&Done) -> u64,
    mut decode: impl FnMut(&R, usize) -> Result<Value, BoxDynError>,
) -> Result<Rows, Error> {
    let mut collected = Rows::default();
    let mut byte_count = 0;
    while let Some(item) = results.try_next().await? {
        let row = match item {
            Either::Left(done) => {
                collected.count += count_affected_rows(&done);
                continue;
            }
            Either::Right(row) => row,
        };
        if collected.rows.is_empty() {
            collected.columns = row.columns().iter().map(|column| column.name().into()).collect();
        }
        let mut values = Vec::with_capacity(row.len());
        for (index, column) in row.columns().iter().enumerate() {
            let value = decode(&row, index).map_err(|error| {
                let name = column.name();
                reject_result(
                    "BAD_COLUMN",
                    format!("cannot read the column {name}: {error}; cast it to text"),
                )
            })?;
            byte_count += column.name().len() + value.estimate_size();
            values.push(value);
        }
        collected.rows.push(values);
        limit.check(collected.rows.len(), byte_count)?;
    }
    if !collected.rows.is_empty() {
        collected.count = collected.rows.len() as u64;
    }
    Ok(collected)
}
