//! The errors of API requests. No message quotes a payload.

use assent_protocol::{Conflict, TransactionId, ValidationError};
use assent_store::StoreError;

/// The reason why the engine did not execute a request.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] ValidationError),
    #[error("{0}")]
    Forbidden(String),
    #[error("there is no transaction {0}; check the id")]
    NotFound(TransactionId),
    #[error("the id {0} belongs to a different request; repeat that one, or use a new id")]
    IdTaken(TransactionId),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    /// Holds the key of `[server]` whose limit was reached.
    #[error(
        "your transactions in memory use all of your share of `server.{0}`, or of what the \
         node's memory limit allows; try again shortly"
    )]
    Overloaded(&'static str),
    #[error("the store is not accepting writes; try again shortly")]
    StoreDown,
    #[error("the store failed, and {0} may or may not exist; repeat the request with that id")]
    MayExist(TransactionId),
    #[error("this node was started with --paused, and only reads; restart it without that flag")]
    Paused,
    #[error(
        "the store may have lost writes, so it takes no work until that is ruled out or it is \
         reconciled; `assent status` has the cause"
    )]
    StoreHeld,
    #[error("{0}")]
    RecoveryRefused(&'static str),
    #[error("this node lacks the store's current data key; add it to this node's keys")]
    KeyMissing,
    #[error("{0}")]
    CannotRotate(String),
    #[error("node {0} did not acknowledge the change within 3 s; retry the request")]
    NodeUnresponsive(String),
    #[error("this watch fell too far behind; read faster, or use a sink")]
    Lagged,
    #[error("the host is stopping; try again shortly")]
    Stopping,
    #[error(transparent)]
    Store(#[from] StoreError),
}
