//! Retries startup statements while the database is slow, as when many nodes start at once.

use std::time::Duration;

use assent_sql::{Fault, classify_error};

use crate::{StoreError, error::Result};

/// Each attempt may wait several seconds. If the server is down, each fails immediately.
const MAX_ATTEMPTS: usize = 6;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Runs `operation` up to `MAX_ATTEMPTS` times, retrying database errors other than a rejected
/// statement. `operation` must be idempotent.
pub async fn retry_transient<T, E, F>(mut operation: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T, E>>,
    StoreError: From<E>,
{
    for _ in 1..MAX_ATTEMPTS {
        match operation().await.map_err(StoreError::from) {
            Err(StoreError::Database(error)) if classify_error(&error) != Fault::Rejected => {}
            result => return result,
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(operation().await?)
}
