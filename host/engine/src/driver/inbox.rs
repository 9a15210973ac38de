//! The messages that a driver receives, and the handle through which they are sent.

use std::sync::Arc;

use assent_capabilities::ResponseMemory;
use assent_protocol::{Event, Plan};
use tokio::sync::{mpsc, oneshot};

use crate::{Error, Snapshot};

/// Sends the stored state, or an error, to the request that submitted a message.
pub(super) type ReplySender = oneshot::Sender<Result<Snapshot, Error>>;
/// Receives a driver's reply. Fails if the driver exited without applying the message.
pub(crate) type ReplyReceiver = oneshot::Receiver<Result<Snapshot, Error>>;

/// An item of a driver's inbox. A message with a `reply_sender` forces a write even if nothing
/// changes, which proves that the driver's state is current.
#[derive(Default)]
pub(crate) struct DriverMessage {
    /// Boxed, because the channel allocates space for 32 messages at once.
    pub(super) event: Option<Box<Event>>,
    pub(super) reply_sender: Option<ReplySender>,
    /// The reservation for the participant's reply in `event`, released once that is stored.
    pub(super) _response_memory: Option<ResponseMemory>,
}

/// The sending side of a driver's inbox, with the plan of its transaction.
#[derive(Clone)]
pub(crate) struct DriverHandle {
    pub plan: Arc<Plan>,
    pub(super) inbox: mpsc::UnboundedSender<DriverMessage>,
}

impl DriverMessage {
    /// Creates a message for `event`, and the receiver of its reply. `None` only forces a write.
    pub fn with_reply(event: Option<Event>) -> (Self, ReplyReceiver) {
        let (reply_sender, reply_receiver) = oneshot::channel();
        (
            Self {
                event: event.map(Box::new),
                reply_sender: Some(reply_sender),
                ..Self::default()
            },
            reply_receiver,
        )
    }

    /// Whether the message holds a participant's reply to a call.
    pub(super) fn is_call_reply(&self) -> bool {
        matches!(self.event.as_deref(), Some(Event::Replied { .. }))
    }
}

impl From<Event> for DriverMessage {
    fn from(event: Event) -> Self {
        Self { event: Some(event.into()), ..Self::default() }
    }
}

impl DriverHandle {
    /// Queues `message`, or drops it if the driver has exited.
    pub fn send(&self, message: DriverMessage) {
        let _ = self.inbox.send(message);
    }
}
