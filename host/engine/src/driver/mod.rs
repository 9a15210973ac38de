//! The task that drives one open transaction while it has pending work.
//!
//! Each iteration runs a transition and makes it durable. Only then does it publish the state,
//! reply to callers and start calls. Events that arrive meanwhile share the next write, and a reply
//! that leads to no call is delayed briefly to share one. A write can always conflict with another
//! node's, in which case the iteration has had no effect.

mod context;
mod inbox;
mod table;
mod task;

pub(crate) use self::{
    context::{DriverContext, begin_transition},
    inbox::{DriverHandle, DriverMessage, ReplyReceiver},
    table::{DriverTable, StartOutcome},
};
