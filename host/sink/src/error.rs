//! The errors of event delivery.

/// The reason why a sink did not acknowledge a batch. Some events may still have been delivered.
#[derive(Debug)]
pub enum SinkError {
    /// One of the events is invalid for the sink, which would accept others.
    Rejected(String),
    /// The sink accepts no events at present.
    Unavailable(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for SinkError {
    fn from(error: E) -> Self {
        Self::Unavailable(error.into())
    }
}
