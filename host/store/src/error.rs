//! The error type of the store's operations.

use crate::UnreadableRecord;

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Why an operation on the store failed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the archive is unavailable: {0}")]
    Archive(String),
    #[error("the stored record cannot be read: {0}")]
    Unreadable(#[from] UnreadableRecord),
    /// A journal of `size` bytes exceeds this node's `limit`. It is intact.
    #[error(
        "the stored record cannot be read: the transaction has {size} bytes, and this node's memory \
         limit allows {limit}; raise that limit and restart the node"
    )]
    TooLarge { size: usize, limit: usize },
    #[error("large reads and replies use all of your share of memory; try again shortly")]
    Busy,
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        Self::Archive(error.to_string())
    }
}
