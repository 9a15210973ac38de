//! Works around two limits of SQLite's driver: text that is not UTF-8, and truncated results.

use std::task::{Poll, ready};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use sqlx::{
    Either, Executor, Result, Sqlite, SqliteConnection,
    query::Query,
    sqlite::{SqliteArguments, SqliteRow},
};

use super::{
    arg::{Arg, bind_args},
    escape::unescape_text,
    placeholders::join_fragments,
};

/// Binds `args` to `sql`. Text with escapes is bound as the invalid UTF-8 that it was read from.
pub(super) fn build_query(sql: &str, args: &[Arg<'_>]) -> Query<'static, Sqlite, SqliteArguments> {
    let unescape = |arg: &Arg| if let Arg::Text(text) = arg { unescape_text(text) } else { None };
    if args.iter().all(|arg| unescape(arg).is_none()) {
        return bind_args!(sql, args);
    }
    let unescaped = Vec::from_iter(args.iter().map(unescape));
    let sql = join_fragments(sql.split('?'), 2 * sql.len(), |text, index| {
        let is_escaped = matches!(unescaped.get(index), Some(Some(_)));
        *text += if is_escaped { "CAST(? AS TEXT)" } else { "?" };
    });
    let args: Vec<_> = (args.iter().zip(&unescaped))
        .map(|(arg, bytes)| bytes.as_ref().map_or(*arg, Arg::from))
        .collect();
    bind_args!(sql, args)
}

/// Runs the query `sql` with `args`, and fails if its result is incomplete.
pub(super) async fn fetch_all(
    connection: &mut SqliteConnection,
    sql: &str,
    args: &[Arg<'_>],
) -> Result<Vec<SqliteRow>> {
    let mut items = require_completion(connection.fetch_many(build_query(sql, args)));
    let mut rows = Vec::new();
    while let Some(item) = items.try_next().await? {
        rows.extend(item.right());
    }
    Ok(rows)
}

/// Yields `items`, and then `WorkerCrashed` unless the last of them is the `Done` that follows a
/// statement's last row.
///
/// If sqlx's worker thread panics, as it does when SQLite has no memory for a value, its stream
/// ends after the rows so far, with no error.
pub(crate) fn require_completion<Done, Row>(
    mut items: stream::BoxStream<'_, Result<Either<Done, Row>>>,
) -> impl Stream<Item = Result<Either<Done, Row>>> + Send + Unpin {
    let mut is_complete = false;
    stream::poll_fn(move |context| {
        let item = ready!(items.poll_next_unpin(context));
        let was_complete = is_complete;
        is_complete = !matches!(item, Some(Ok(Either::Right(_))));
        Poll::Ready(item.or_else(|| (!was_complete).then_some(Err(sqlx::Error::WorkerCrashed))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn result_that_ends_before_its_completion_is_an_error() {
        let count_items = async |items: &[Either<(), ()>]| {
            let items = stream::iter(items.to_vec()).map(Ok).boxed();
            require_completion(items).try_collect::<Vec<_>>().await.map(|items| items.len())
        };
        let (row, done) = (Either::Right(()), Either::Left(()));
        assert_eq!(count_items(&[row, row, done]).await.unwrap(), 3);
        assert_eq!(count_items(&[done]).await.unwrap(), 1);
        assert!(matches!(count_items(&[row]).await, Err(sqlx::Error::WorkerCrashed)));
        assert!(matches!(count_items(&[]).await, Err(sqlx::Error::WorkerCrashed)));
    }
}
