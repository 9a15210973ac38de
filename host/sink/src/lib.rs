//! Delivers events to Kafka, NATS JetStream and webhooks.
//!
//! [`Sink::connect`] opens a [`Connection`], which sends batches of events. Each kind of sink has
//! a module with its settings and its client.

mod error;
mod kafka;
mod nats;
mod settings;
mod sink;
mod webhook;

pub use self::{
    error::SinkError,
    settings::Settings,
    sink::{Connection, MAX_BATCH_SIZE, Sink},
};
