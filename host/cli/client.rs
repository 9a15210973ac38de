//! The client of the JSON API that the other subcommands use.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use assent_common::{safe_url::SafeUrl, tls::TlsFiles};
use assent_config::Config;
use assent_store::DataDir;
use reqwest::{RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};

use crate::paths::{DEFAULT_LISTEN, Installation};

/// Longer than the server's slowest query timeout. A slower request sets its own timeout.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(150);

/// The options for connecting to a server.
#[derive(clap::Args)]
#[group(id = "client")]
#[command(after_help = "The token is ASSENT_TOKEN, or else the one in the data directory.")]
pub struct Options {
    #[command(flatten)]
    installation: Installation,
    /// The server [default: the one that uses the data directory]
    #[arg(long, env = "ASSENT_URL")]
    url: Option<String>,
    /// The certificate authorities to trust for an https:// server [default: the system's]
    #[arg(long, env = "ASSENT_CA", value_name = "PEM")]
    ca: Option<PathBuf>,
    /// A client certificate and its key, in one file
    #[arg(long, env = "ASSENT_CLIENT_CERTIFICATE", value_name = "PEM")]
    client_certificate: Option<PathBuf>,
    /// Print the server's JSON
    #[arg(long)]
    pub json: bool,
}

/// The options of an operator action that is written to the audit log.
#[derive(clap::Args)]
pub struct AuditedOptions {
    /// The reason, for the audit log
    #[arg(long)]
    pub reason: String,
    #[command(flatten)]
    pub client: Options,
}

/// An authenticated HTTP client for one server.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    token: String,
    /// Whether to print each response body.
    pub json: bool,
}

/// A 4xx error from Assent, which confirms that the request had no effect.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct RequestRejected(anyhow::Error);

impl Options {
    /// Whether to use TLS for `address`, which has no scheme. The token crosses a network in plain
    /// text only if the URL explicitly starts with `http://`.
    fn requires_tls(&self, address: &str) -> bool {
        let is_local = SafeUrl::try_from(format!("http://{address}")).is_ok();
        !is_local || self.ca.is_some() || self.client_certificate.is_some()
    }
}

impl Client {
    /// Creates a client from `options`. The data directory supplies the default URL and token.
    pub fn new(options: &Options) -> Result<Self> {
        // An invalid config must not lock the operator out of a server that runs the previous one.
        let found = options.installation.find_data_dir();
        let config_error_hint =
            found.as_ref().err().map(|error| format!(", since the config cannot be read: {error}"));
        let data =
            found.unwrap_or_else(|_| options.installation.resolve_data_dir(&Config::default()));
        let token = match std::env::var("ASSENT_TOKEN") {
            Ok(token) => token.trim().into(),
            Err(_) => data.read_file(DataDir::TOKEN)?.with_context(|| {
                format!(
                    "there is no {}; set ASSENT_TOKEN, or pass the server's --data{}",
                    data.path(DataDir::TOKEN).display(),
                    config_error_hint.unwrap_or_default()
                )
            })?,
        };
        let url = match &options.url {
            Some(url) if !url.contains("://") && options.requires_tls(url) => {
                format!("https://{url}")
            }
            Some(url) => url.clone(),
            None => data.read_file(DataDir::ADDRESS)?.unwrap_or(DEFAULT_LISTEN.into()),
        };
        let identity = &options.client_certificate;
        let tls = TlsFiles {
            ca: options.ca.clone(),
            certificate: identity.clone(),
            key: identity.clone(),
        };
        assent_common::complete_file::wait_until_complete(&Vec::from_iter(tls.list_paths()));
        Ok(Self { json: options.json, ..Self::from_url(&url, token, &tls)? })
    }

    /// Creates a client for `url`, which defaults to `http://`. `tls` is read only for HTTPS.
    pub fn from_url(url: &str, token: String, tls: &TlsFiles) -> Result<Self> {
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        // Loading the system's certificates is slow.
        let tls = if url.starts_with("http:") {
            assent_common::tls::TlsMaterial::with_empty_trust_store()
        } else {
            tls.read()?
        };
        Ok(Self {
            http: tls.create_http_client_builder()?.timeout(REQUEST_TIMEOUT).build()?,
            url: url.trim_end_matches('/').into(),
            token,
            json: false,
        })
    }

    /// Builds a GET request. `path` is relative to `/v1/`, unless it starts with a slash.
    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http.get(format!(
            "{}{}{path}",
            self.url,
            if path.starts_with('/') { "" } else { "/v1/" }
        ))
    }

    /// Builds a POST request with the JSON content type. `path` is relative to `/v1/`.
    pub fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("{}/v1/{path}", self.url)).header("content-type", "application/json")
    }

    /// Posts `body` as JSON to `path`, which is relative to `/v1/`, and parses the response.
    pub async fn post_json<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        self.fetch_json(self.post(path).body(serde_json::to_vec(body)?)).await
    }

    /// Sends `request` and parses the response with [`Self::read_json`].
    pub async fn fetch_json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.read_json(self.send_request(request).await?).await
    }

    /// Sends `request` with the token. Returns the response, whatever its status.
    pub async fn send_request(&self, request: RequestBuilder) -> Result<Response> {
        request
            .bearer_auth(&self.token)
            .send()
            .await
            .with_context(|| self.format_no_response_error())
    }

    /// Parses the body of `response`, and prints it if `json` is set. An error status is an error,
    /// except for 503 from `/health`. Assent's 4xx errors are [`RequestRejected`].
    pub async fn read_json<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        let is_health = response.url().path().ends_with("/health");
        let status = response.status();
        let body = response.text().await.with_context(|| self.format_no_response_error())?;
        if self.json {
            // In JSON, tab and CR can only be whitespace, and escaping them would make it invalid.
            print_line!("{}", body.trim_end().replace(['\t', '\r'], " "));
        }
        let create_unexpected_response_error =
            || anyhow!("{} answered {status}, but not as Assent does; check --url", self.url);
        if !status.is_success() {
            match parse_error_body(&body) {
                None if is_health && status == 503 => {}
                Some(error) if status.is_client_error() => {
                    return Err(RequestRejected(error).into());
                }
                error => return Err(error.unwrap_or_else(create_unexpected_response_error)),
            }
        }
        serde_json::from_str(&body).with_context(create_unexpected_response_error)
    }

    /// Returns the error message for a server that did not respond.
    pub fn format_no_response_error(&self) -> String {
        let tls = ", with a certificate that matches --url and --ca";
        let tls = if self.url.starts_with("https:") { tls } else { "" };
        format!("no answer from {}; is `assent serve` running there{tls}?", self.url)
    }
}

/// Parses `body` as an API error. Returns `None` if it is anything else.
pub fn parse_error_body(body: &str) -> Option<anyhow::Error> {
    let error = serde_json::from_str::<serde_json::Value>(body).ok()?.get_mut("error")?.take();
    Some(anyhow!("{}: {}", error["code"].as_str()?, error["message"].as_str()?))
}
