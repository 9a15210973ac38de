//! The state of one client connection.

use std::{net::IpAddr, sync::Arc};

use assent_access::ConnectionLogins;
use assent_common::fair_pool::Reservation;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// The client of a connection. All requests on that connection share it.
pub(crate) struct Peer {
    pub address: IpAddr,
    /// The server requires a client certificate, and the client presented none.
    pub lacks_certificate: bool,
    /// Cancelled once the client has sent a valid token and the connection has a `slot`.
    pub authenticated: CancellationToken,
    /// Cancelling this closes the connection.
    pub close_signal: CancellationToken,
    pub logins: Arc<ConnectionLogins>,
    /// `None` until the connection has been counted against a caller.
    pub(super) slot: Mutex<Option<ConnectionSlot>>,
}

/// A connection's reservation in a pool of connections.
pub(super) struct ConnectionSlot {
    pub _reservation: Reservation,
    /// Whether the pool is the operators' reserve.
    pub is_in_reserve: bool,
}

impl Peer {
    /// Creates an unauthenticated peer at `address`.
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            lacks_certificate: false,
            authenticated: CancellationToken::new(),
            close_signal: CancellationToken::new(),
            logins: Arc::default(),
            slot: Mutex::default(),
        }
    }
}
