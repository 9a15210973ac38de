//! The Kafka sink. Events are keyed by transaction, and acknowledged by all in-sync replicas.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use assent_common::{safe_url::is_host_and_port, secret::SecretSource, tls::TlsFiles};
use assent_protocol::TransactionEvent;
use aws_lc_rs::digest::{SHA256, digest};
use futures_util::future::try_join_all;
use rskafka::{
    BackoffConfig,
    client::{
        ClientBuilder, Credentials, SaslConfig,
        error::{Error, ProtocolError},
        partition::{Compression, PartitionClient, UnknownTopicHandling},
    },
    record::Record,
};

use crate::SinkError;

/// The config of a Kafka sink.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    brokers: Vec<String>,
    topic: String,
    pub(crate) tls: Option<TlsFiles>,
    sasl: Option<Mechanism>,
    user: Option<String>,
    pub(crate) password: Option<SecretSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
enum Mechanism {
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
}

/// A client for each partition of the topic.
pub(crate) struct Producer(Vec<PartitionClient>);

impl Settings {
    /// Validates the settings and reads their TLS files and password, without connecting.
    pub(crate) fn create_client_builder(&self) -> Result<ClientBuilder> {
        ensure!(!self.brokers.is_empty(), "list at least one HOST:PORT in `brokers`");
        // The client quotes a broker's address in its errors.
        ensure!(
            self.brokers.iter().all(|broker| is_host_and_port(broker)),
            "write each of `brokers` as HOST:PORT, and give a login in `user` and `password`"
        );
        // By default the client retries indefinitely, and never reports the cause.
        let backoff =
            BackoffConfig { deadline: Some(Duration::from_secs(2)), ..Default::default() };
        let mut builder =
            ClientBuilder::new(self.brokers.clone()).client_id("assent").backoff_config(backoff);
        if let Some(tls) = &self.tls {
            builder = builder.tls_config(tls.read()?.build_client_config()?.into());
        }
        let (mechanism, user, password) = match (self.sasl, &self.user, &self.password) {
            (None, None, None) => return Ok(builder),
            (Some(mechanism), Some(user), Some(password)) => (mechanism, user, password),
            _ => bail!("give all of `sasl`, `user` and `password`, or none"),
        };
        let password = password.read().map_err(|error| anyhow!(error))?;
        let login = Credentials::new(user.clone(), password.to_string());
        Ok(builder.sasl_config(match mechanism {
            Mechanism::Plain if self.tls.is_none() => {
                bail!("PLAIN shows the password on the network; add `tls = {{}}`")
            }
            Mechanism::Plain => SaslConfig::Plain(login),
            Mechanism::ScramSha256 => SaslConfig::ScramSha256(login),
            Mechanism::ScramSha512 => SaslConfig::ScramSha512(login),
        }))
    }

    /// Connects to every partition of `topic`. Fails if the topic does not exist.
    pub(crate) async fn connect(&self) -> Result<Producer> {
        let client = self.create_client_builder()?.build().await.map_err(flatten_error)?;
        let mut topics = client.list_topics().await.map_err(flatten_error)?.into_iter();
        let topic = (topics.find(|topic| topic.name == self.topic && !topic.partitions.is_empty()))
            .context("there is no topic with the name in `topic`; create it")?;
        let partitions = (topic.partitions.iter()).map(|&partition| {
            client.partition_client(&self.topic, partition, UnknownTopicHandling::Error)
        });
        Ok(Producer(try_join_all(partitions).await.map_err(flatten_error)?))
    }
}

impl Producer {
    /// Produces each of `events` to the partition that its transaction id hashes to.
    pub(crate) async fn send(&self, events: &[&str]) -> Result<(), SinkError> {
        let mut records_by_partition = vec![Vec::new(); self.0.len()];
        let timestamp = std::time::SystemTime::now().into();
        for transaction_events in
            events.chunk_by(|a, b| get_partition_key(a) == get_partition_key(b))
        {
            let hash = digest(&SHA256, get_partition_key(transaction_events[0]));
            let hash =
                u32::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
            records_by_partition[hash as usize % self.0.len()].extend(
                transaction_events.iter().map(|event| Record {
                    key: Some(get_partition_key(event).into()),
                    value: Some(event.as_bytes().into()),
                    headers: Default::default(),
                    timestamp,
                }),
            );
        }
        let sends = self.0.iter().zip(records_by_partition);
        let sends = sends
            .map(|(partition, records)| partition.produce(records, Compression::NoCompression));
        try_join_all(sends).await.map(drop).map_err(|error| match error {
            Error::ServerError {
                protocol_error:
                    error @ (ProtocolError::MessageTooLarge
                    | ProtocolError::RecordListTooLarge
                    | ProtocolError::InvalidRecord),
                ..
            } => SinkError::Rejected(format!("Kafka answered {error}")),
            other => SinkError::Unavailable(flatten_error(other)),
        })
    }
}

/// Returns the transaction id in the JSON `event`.
fn get_partition_key(event: &str) -> &[u8] {
    TransactionEvent::extract_id(event).split('/').next().unwrap_or_default().as_bytes()
}

/// Drops the source chain of `error`, whose own message already quotes its causes.
fn flatten_error(error: Error) -> anyhow::Error {
    anyhow!("{error}")
}
