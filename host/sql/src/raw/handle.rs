//! Ownership of a sqlx connection, which a sqlx pool may have lent.

use std::ops::{Deref, DerefMut};

use sqlx::{Connection, Database, Result, pool::PoolConnection};

/// A connection to a database of type `D`. It dereferences to the sqlx connection.
pub enum Handle<D: Database> {
    /// Closed on drop.
    Owned(D::Connection),
    /// Returned to its sqlx pool on drop.
    Pooled(PoolConnection<D>),
}

impl<D: Database> Handle<D> {
    /// Closes the connection gracefully.
    pub(super) async fn close(self) -> Result<()> {
        match self {
            Self::Owned(connection) => connection.close().await,
            Self::Pooled(connection) => connection.close().await,
        }
    }

    /// Keeps the connection from returning to a pool.
    pub(super) fn close_on_drop(&mut self) {
        if let Self::Pooled(connection) = self {
            connection.close_on_drop();
        }
    }
}

impl<D: Database> Deref for Handle<D> {
    type Target = D::Connection;

    fn deref(&self) -> &D::Connection {
        match self {
            Self::Owned(connection) => connection,
            Self::Pooled(connection) => connection,
        }
    }
}

impl<D: Database> DerefMut for Handle<D> {
    fn deref_mut(&mut self) -> &mut D::Connection {
        match self {
            Self::Owned(connection) => connection,
            Self::Pooled(connection) => connection,
        }
    }
}
