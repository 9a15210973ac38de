//! The NATS JetStream sink. Each event's message id is its digest, so the stream drops duplicates.

use std::error::Error;

use anyhow::{Context, Result, anyhow, bail, ensure};
use assent_common::{secret::SecretSource, tls::TlsFiles};
use async_nats::{
    ConnectErrorKind, ConnectOptions, ServerAddr, Subject,
    jetstream::{
        self, ErrorCode,
        context::{PublishError, PublishErrorKind},
        message::PublishMessage,
    },
};
use aws_lc_rs::digest::{SHA256, digest};

use crate::SinkError;

const LOGIN_HINT: &str = "give `user` and `password`, or `token`, or `credentials`";

/// The config of a NATS sink.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    servers: Vec<String>,
    subject: String,
    pub(crate) tls: Option<TlsFiles>,
    user: Option<String>,
    pub(crate) password: Option<SecretSource>,
    pub(crate) token: Option<SecretSource>,
    /// The content of a `.creds` file.
    pub(crate) credentials: Option<SecretSource>,
}

/// A JetStream client, and the subject that it publishes to.
pub(crate) struct Publisher {
    stream: jetstream::Context,
    subject: Subject,
}

impl Settings {
    /// Validates the settings and reads their TLS files and secrets, without connecting.
    pub(crate) fn create_connect_options(&self) -> Result<ConnectOptions> {
        ensure!(!self.servers.is_empty(), "list at least one HOST:PORT in `servers`");
        for server in &self.servers {
            // The client would ignore a login in the address.
            ensure!(!server.contains('@'), "take the login out of `servers`; {LOGIN_HINT}");
            server.parse::<ServerAddr>().context("write each of `servers` as HOST:PORT")?;
        }
        ensure!(
            !self.subject.is_empty() && !self.subject.contains(['*', '>', ' ', '\t', '\r', '\n']),
            "write a `subject` with no wildcards or spaces"
        );
        // Without a limit, a dropped client would keep retrying with its old login.
        let mut options =
            ConnectOptions::new().name("assent").max_reconnects(self.servers.len() + 3);
        if let Some(tls) = &self.tls {
            options =
                options.require_tls(true).tls_client_config(tls.read()?.build_client_config()?);
        }
        let read_secret = |secret: &SecretSource| {
            anyhow::Ok(secret.read().map_err(|error| anyhow!(error))?.to_string())
        };
        Ok(match (&self.user, &self.password, &self.token, &self.credentials) {
            (None, None, None, None) => options,
            (Some(user), Some(password), None, None) => {
                options.user_and_password(user.clone(), read_secret(password)?)
            }
            (None, None, Some(token), None) => options.token(read_secret(token)?),
            (None, None, None, Some(file)) => options
                .credentials(&(read_secret(file)? + "\n"))
                .context("`credentials` is not a whole .creds file")?,
            _ => bail!(LOGIN_HINT),
        })
    }

    /// Connects and logs in to one of `servers`.
    pub(crate) async fn connect(&self) -> Result<Publisher> {
        let client = self.create_connect_options()?.connect(&self.servers).await;
        let client = client.map_err(|error| match error.kind() {
            ConnectErrorKind::AuthorizationViolation => {
                anyhow!("the server wants another login; {LOGIN_HINT}")
            }
            _ => anyhow!("{error}"),
        })?;
        Ok(Publisher { stream: jetstream::new(client), subject: self.subject.clone().into() })
    }
}

impl Publisher {
    /// Publishes `events` in order, then waits for all acknowledgements.
    pub(crate) async fn send(&self, events: &[&str]) -> Result<(), SinkError> {
        let mut acks = Vec::with_capacity(events.len());
        for event in events {
            // The event's id is not enough: a stream deduplicates across subjects and publishers.
            let id = digest(&SHA256, format!("{} {event}", self.subject).as_bytes());
            let id = hex::encode(&id.as_ref()[..16]);
            let message = PublishMessage::build().message_id(id).payload(event.to_string().into());
            let sent = self.stream.send_publish(self.subject.clone(), message).await;
            acks.push(sent.map_err(classify_error)?);
        }
        for ack in acks {
            ack.await.map_err(classify_error)?;
        }
        Ok(())
    }
}

/// Maps `error` to `Rejected` if the event is too large, and otherwise to `Unavailable`.
fn classify_error(error: PublishError) -> SinkError {
    let server_error = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>());
    let is_too_large = error.kind() == PublishErrorKind::MaxPayloadExceeded
        || server_error
            .is_some_and(|cause| cause.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM);
    match error.kind() {
        _ if is_too_large => SinkError::Rejected(error.to_string()),
        // The server does not answer a publish that it forbids.
        PublishErrorKind::TimedOut => SinkError::Unavailable(anyhow!(
            "{error}; may the user publish to the subject, and subscribe to `_INBOX.>`?"
        )),
        _ => SinkError::Unavailable(anyhow!("{error}")),
    }
}
