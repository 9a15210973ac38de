//! Streams transaction events to connected callers.
//!
//! The events of one transaction come from its history. To stream all events, this node registers
//! as an outbox sink while it has watchers. A caller that sees only its own events costs other
//! callers nothing: only its transactions write to the sink, and only those wake its watch.

mod event_stream;
mod watchers;

pub use self::event_stream::{EventStream, JsonEvents};
pub(crate) use self::watchers::Watchers;
