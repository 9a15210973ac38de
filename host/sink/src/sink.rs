//! A deployed sink, and its connection. Connecting and sending each have a timeout.

use std::time::Duration;

use anyhow::Result;
use assent_common::health_indicator::HealthIndicator;
use futures_util::future::BoxFuture;

use crate::{Settings, SinkError, kafka, nats, webhook};

/// The maximum number of events in one [`Connection::send`].
pub const MAX_BATCH_SIZE: usize = 1000;
/// Timeout for connecting to a sink, and for sending one batch.
const SINK_TIMEOUT: Duration = Duration::from_secs(15);

/// A deployed sink. Its `health` is set while delivery fails.
pub struct Sink {
    pub name: String,
    pub settings: Settings,
    pub health: HealthIndicator,
}

/// An open client of a sink.
pub struct Connection(Client);

enum Client {
    Kafka(kafka::Producer),
    Nats(Box<nats::Publisher>),
    Webhook(Box<webhook::WebhookClient>),
}

impl Sink {
    /// Creates the sink called `name` from its `settings`, without connecting.
    pub fn new(name: &str, settings: Settings) -> Self {
        Self { name: name.into(), settings, health: HealthIndicator::new("SINK_DOWN", name) }
    }

    /// Opens a connection, reading the secrets and certificates again.
    pub fn connect(&self) -> BoxFuture<'_, Result<Connection>> {
        // Boxed, so that the clients' code is generated in this crate and not in each caller's.
        Box::pin(run_with_timeout(async move {
            Ok(Connection(match &self.settings {
                Settings::Kafka(kafka) => Client::Kafka(kafka.connect().await?),
                Settings::Nats(nats) => Client::Nats(nats.connect().await?.into()),
                Settings::Webhook(webhook) => Client::Webhook(webhook.create_client()?.into()),
            }))
        }))
    }
}

impl Connection {
    /// Sends `events`, which are JSON. Succeeds once the sink has acknowledged all of them.
    pub fn send<'a>(&'a self, events: &'a [&str]) -> BoxFuture<'a, Result<(), SinkError>> {
        // Boxed, so that the clients' code is generated in this crate and not in each caller's.
        Box::pin(run_with_timeout(async move {
            match &self.0 {
                Client::Kafka(producer) => producer.send(events).await,
                Client::Nats(publisher) => publisher.send(events).await,
                Client::Webhook(client) => client.send(events).await,
            }
        }))
    }
}

/// Runs `operation`, and fails if it exceeds `SINK_TIMEOUT`.
async fn run_with_timeout<T, E: From<anyhow::Error>>(
    operation: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let create_timeout_error = |_| anyhow::anyhow!("the sink gave no answer in {SINK_TIMEOUT:?}");
    tokio::time::timeout(SINK_TIMEOUT, operation).await.map_err(create_timeout_error)?
}
