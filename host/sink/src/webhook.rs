//! The webhook sink. It posts a JSON array of events, signed as Standard Webhooks specifies.

use anyhow::{Context, Result, anyhow};
use assent_common::{
    safe_url::SafeUrl,
    secret::{Secret, SecretSource},
    tls::TlsFiles,
};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::SinkError;

/// How much of an HTML reply is searched for `SIGN_ON_MARKERS`.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// In lower case and without quotes: a password field, and the forms of SAML and OpenID Connect.
const SIGN_ON_MARKERS: [&str; 3] = ["type=password", "samlrequest", "response_type="];

/// The config of a webhook sink.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    url: SafeUrl,
    pub(crate) secret: SecretSource,
    #[serde(default)]
    pub(crate) tls: TlsFiles,
}

/// Signs batches of events and posts them to one URL.
pub(crate) struct WebhookClient {
    http: reqwest::Client,
    url: url::Url,
    secret: Secret,
}

impl Settings {
    /// Builds the client without connecting. Fails if the TLS files or the secret are invalid.
    pub(crate) fn create_client(&self) -> Result<WebhookClient> {
        let http = self.tls.read()?.create_http_client_builder()?.build()?;
        let secret = self.secret.clone();
        let client = WebhookClient { http, url: self.url.0.clone(), secret: Secret::new(secret) };
        client.sign("").map(|_| client)
    }
}

impl WebhookClient {
    /// Signs `content` with each key in the secret, so that a receiver can rotate to a new key.
    /// Returns the signatures, separated by spaces.
    fn sign(&self, content: &str) -> Result<String> {
        let secret = self.secret.get().map_err(|error| anyhow!(error))?;
        let sign_with_key = |key: &str| {
            let key = BASE64_STANDARD.decode(key.trim_start_matches("whsec_")).ok();
            let key = hmac::Key::new(hmac::HMAC_SHA256, &key.filter(|key| key.len() >= 24)?);
            Some(format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&key, content.as_bytes()))))
        };
        let signatures: Option<Vec<_>> = secret.split_whitespace().map(sign_with_key).collect();
        let signatures = signatures.filter(|signatures| !signatures.is_empty());
        Ok(signatures
            .context("`secret` must be 24 bytes or more in base64: `openssl rand -base64 32`")?
            .join(" "))
    }

    /// Posts `events` as one signed JSON array. Statuses 400, 413 and 422 give `Rejected`.
    pub(crate) async fn send(&self, events: &[&str]) -> Result<(), SinkError> {
        let id = uuid::Uuid::now_v7().to_string();
        let now = jiff::Timestamp::now().as_second();
        let signed_prefix = format!("{id}.{now}.");
        let content = format!("{signed_prefix}[{}]", events.join(","));
        let request = (self.http.post(self.url.clone()))
            .header("content-type", "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", self.sign(&content)?)
            .body(bytes::Bytes::from(content).slice(signed_prefix.len()..));
        // The URL may hold a secret.
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        let is_intercepted = status.is_success()
            && is_sign_on_page(response).await.map_err(reqwest::Error::without_url)?;
        match status.as_u16() {
            _ if is_intercepted => Err(SinkError::Unavailable(anyhow!(
                "the webhook answered {status} with a sign-on page; exempt the webhook's `url` from sign-on"
            ))),
            200..300 => Ok(()),
            400 | 413 | 422 => Err(SinkError::Rejected(format!("the webhook answered {status}"))),
            _ => Err(SinkError::Unavailable(anyhow!("the webhook answered {status}"))),
        }
    }
}

/// Whether `response` is a proxy's sign-on page. Other HTML is an acknowledgement, since the body
/// of a receiver's response has no meaning.
async fn is_sign_on_page(mut response: reqwest::Response) -> reqwest::Result<bool> {
    let content_type = response.headers().get("content-type").and_then(|value| value.to_str().ok());
    if !content_type.is_some_and(|value| value.to_ascii_lowercase().contains("html")) {
        return Ok(false);
    }
    let mut page = Vec::new();
    while page.len() < MAX_PAGE_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        page.extend_from_slice(&chunk);
    }
    let page = String::from_utf8_lossy(&page).to_ascii_lowercase().replace(['"', '\''], "");
    Ok(SIGN_ON_MARKERS.iter().any(|marker| page.contains(marker)))
}
