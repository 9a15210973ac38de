//! The configuration of the simulator.

use std::time::Duration;

/// The initial configuration of an [`Ecology`](crate::Ecology).
#[derive(Clone, Debug, Default)]
pub struct EcologyOptions {
    /// Expires each token after this time, whatever lifetime the client requested.
    pub token_lifetime: Option<Duration>,
    /// Logs every submitted remark empty, as a content filter can.
    pub discards_remarks: bool,
}
