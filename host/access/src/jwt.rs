//! Verifies JWTs from an identity provider, whose keys may change at any time.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use assent_common::{
    complete_file,
    config_duration::ConfigDuration,
    health_indicator::HealthIndicator,
    safe_url::SafeUrl,
    supervisor::supervise,
    text::strip_bom,
    tls::{TlsFiles, TlsMaterial},
};
use futures_util::future::BoxFuture;
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, Validation,
    errors::ErrorKind,
    jwk::{Jwk, PublicKeyUse},
};
use serde_json::Value;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::Role;

/// The tolerated clock skew between this node and the issuer.
const LEEWAY_SECONDS: u64 = 5;
/// Bounds the rate of key fetches that tokens with unknown key ids can trigger.
const MIN_FETCH_INTERVAL: Duration = Duration::from_millis(500);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_JWKS_BYTES: usize = 1 << 20;
const MAX_TOKEN_BYTES: usize = 16 << 10;
const TOKEN_CACHE_CAPACITY: usize = 1024;

/// The `[jwt]` table of the config.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JwtSettings {
    issuer: String,
    audience: String,
    jwks: Option<SafeUrl>,
    /// PEM public keys, or a JWKS.
    keys: Option<PathBuf>,
    refresh: Option<ConfigDuration>,
    #[serde(default)]
    tls: TlsFiles,
    subject_claim: Option<String>,
    role_claim: Option<String>,
    /// The role for each value of `role_claim`.
    #[serde(default)]
    roles: BTreeMap<String, Role>,
}

/// The identity in a verified JWT.
pub struct Claims {
    pub subject: String,
    /// The highest role that the token's `role_claim` maps to, if any.
    pub role: Option<Role>,
    /// In seconds since the Unix epoch.
    expires_at: u64,
}

/// The reason why a bearer token was not accepted.
#[derive(Debug)]
pub enum AuthenticationError {
    /// The reason quotes nothing of the token.
    Refused(&'static str),
    /// The issuer's keys are not available, so no JWT can be verified.
    NoKeys,
}

/// Verifies JWTs, and refreshes the issuer's keys in a background task.
pub struct JwtVerifier {
    settings: JwtSettings,
    /// The content of the `settings.tls` files when this was built.
    tls: Option<TlsMaterial>,
    pub health: Arc<HealthIndicator>,
    keys: watch::Receiver<Arc<KeySet>>,
    refresh_requested: Arc<Notify>,
    /// Bounds the requests that wait for a key refresh, since anyone can send them.
    waiter_permits: Semaphore,
    _refresh_task: AbortOnDropHandle<()>,
}

/// The issuer's public keys, and the text that they were parsed from.
struct KeySet {
    text: String,
    /// Each with its id, if it has one.
    keys: Vec<(Option<String>, DecodingKey)>,
    /// Verifying a signature costs more than a transaction. The cache is dropped with the keys.
    verified_tokens: quick_cache::sync::Cache<Vec<u8>, Arc<Claims>>,
}

#[derive(Clone)]
enum KeySource {
    File(PathBuf),
    Url(reqwest::Client, url::Url),
}

impl JwtSettings {
    /// Resolves the relative paths of the key file and TLS files against `directory`.
    pub fn resolve_paths(&mut self, directory: &Path) {
        self.keys = self.keys.take().map(|path| directory.join(path));
        self.tls.resolve_paths(directory);
    }

    /// Lists the paths of the TLS files and the key file.
    pub fn list_files(&self) -> impl Iterator<Item = PathBuf> {
        self.tls.list_paths().chain(self.keys.clone())
    }
}

impl JwtVerifier {
    /// Validates `settings` and starts the key refresh. An unreachable `jwks` URL is not an error:
    /// only JWTs are rejected until it answers.
    pub fn new(settings: &JwtSettings) -> BoxFuture<'_, Result<Self>> {
        // Boxed, so that the future's code is generated in this crate and not in each caller's.
        Box::pin(Self::start_verifier(settings))
    }

    /// The body of [`Self::new`].
    async fn start_verifier(settings: &JwtSettings) -> Result<Self> {
        ensure!(
            settings.roles.is_empty() || settings.role_claim.is_some(),
            "`roles` needs a `role_claim`, such as \"groups\""
        );
        let tls = settings.tls.read().ok();
        let (source, initial_keys, refresh_interval) = match (&settings.keys, &settings.jwks) {
            (Some(path), None) => {
                let source = KeySource::File(path.clone());
                let keys = KeySet::parse(source.fetch().await?)?;
                (source, keys, Duration::ZERO)
            }
            (None, Some(url)) => {
                let http = settings
                    .tls
                    .read()?
                    .create_http_client_builder()?
                    .timeout(FETCH_TIMEOUT)
                    .build()?;
                let refresh_interval =
                    settings.refresh.map_or(Duration::from_secs(300), |duration| duration.0);
                (
                    KeySource::Url(http, url.0.clone()),
                    KeySet::new(String::new(), Vec::new()),
                    refresh_interval,
                )
            }
            _ => bail!("give either `jwks`, a URL, or `keys`, a file"),
        };
        let (latest, keys) = watch::channel(Arc::new(initial_keys));
        let health = Arc::new(HealthIndicator::new("JWT_KEYS_FAILED", ""));
        let refresh_requested = Arc::default();
        let shared = (latest, health.clone(), Arc::clone(&refresh_requested));
        let refresh = supervise("jwt-keys", move || {
            let (latest, health, refresh_requested) = shared.clone();
            source.clone().run_refresh_loop(refresh_interval, latest, health, refresh_requested)
        });
        let _refresh_task = AbortOnDropHandle::new(tokio::spawn(refresh));
        Ok(Self {
            settings: settings.clone(),
            tls,
            health,
            keys,
            refresh_requested,
            waiter_permits: Semaphore::new(1024),
            _refresh_task,
        })
    }

    /// Whether it was built from `settings`, and from the current content of their TLS files.
    pub fn is_up_to_date(&self, settings: &JwtSettings) -> bool {
        self.settings == *settings && self.tls == settings.tls.read().ok()
    }

    /// Returns the claims of `token`, from the cache if it was verified before and has not expired.
    pub async fn verify(&self, token: &[u8]) -> Result<Arc<Claims>, AuthenticationError> {
        let cached = self.keys.borrow().verified_tokens.get(token);
        match cached {
            Some(claims) if jsonwebtoken::get_current_timestamp() <= claims.expires_at => {
                Ok(claims)
            }
            _ => Box::pin(self.verify_uncached(token)).await,
        }
    }

    /// Checks the signature and claims of `encoded_token`, and caches them. If no key matches its
    /// header, first waits for one key refresh.
    async fn verify_uncached(
        &self,
        encoded_token: &[u8],
    ) -> Result<Arc<Claims>, AuthenticationError> {
        let header = Some(encoded_token).filter(|token| token.len() <= MAX_TOKEN_BYTES);
        let header = (header.and_then(|token| jsonwebtoken::decode_header(token).ok())).ok_or(
            AuthenticationError::Refused("the token is neither a caller's token nor a JWT"),
        )?;
        let family = match header.alg {
            Algorithm::RS256 => AlgorithmFamily::Rsa,
            Algorithm::ES256 => AlgorithmFamily::Ec,
            _ => return Err(AuthenticationError::Refused("sign the JWT with RS256 or ES256")),
        };
        let matches_header = |(id, key): &&(Option<String>, DecodingKey)| {
            key.family() == family && (id.is_none() || header.kid.is_none() || *id == header.kid)
        };
        let mut latest = self.keys.clone();
        if !latest.borrow_and_update().keys.iter().any(|key| matches_header(&key))
            && let Ok(_permit) = self.waiter_permits.try_acquire()
        {
            self.refresh_requested.notify_one();
            let _ = timeout(MIN_FETCH_INTERVAL + FETCH_TIMEOUT, latest.changed()).await;
        }
        let keys = latest.borrow().clone();
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        (validation.leeway, validation.validate_nbf) = (LEEWAY_SECONDS, true);
        for (_, key) in keys.keys.iter().filter(matches_header) {
            let message = match jsonwebtoken::decode(encoded_token, key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(token) => {
                    let claims = Arc::new(self.extract_claims(&token.claims)?);
                    keys.verified_tokens.insert(encoded_token.into(), claims.clone());
                    return Ok(claims);
                }
                Err(ErrorKind::InvalidSignature) => continue,
                Err(ErrorKind::ExpiredSignature) => "the JWT has expired; get a new one",
                Err(ErrorKind::ImmatureSignature) => "the JWT is not valid yet; check the clocks",
                Err(ErrorKind::InvalidIssuer) => "the JWT's `iss` is not `jwt.issuer`",
                Err(ErrorKind::InvalidAudience) => "the JWT's `aud` is not `jwt.audience`",
                Err(_) => "the JWT is malformed, or lacks `exp`, `iss` or `aud`",
            };
            return Err(AuthenticationError::Refused(message));
        }
        match keys.keys.is_empty() {
            true => Err(AuthenticationError::NoKeys),
            false => Err(AuthenticationError::Refused("none of the issuer's keys signed the JWT")),
        }
    }

    /// Reads the subject, role and expiry from a verified `payload`. Fails on an invalid subject.
    fn extract_claims(&self, payload: &Value) -> Result<Claims, AuthenticationError> {
        let JwtSettings { subject_claim, role_claim, roles, .. } = &self.settings;
        let get_claim = |name: &str| payload.get(name).or_else(|| payload.pointer(name));
        let subject = get_claim(subject_claim.as_deref().unwrap_or("sub")).and_then(Value::as_str);
        // The subject is stored as the caller's name, in an ASCII column.
        let is_valid = |text: &&str| {
            (1..=120).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let subject = (subject.filter(is_valid)).ok_or(AuthenticationError::Refused(
            "the JWT's subject must be 1 to 120 ASCII characters, with no spaces",
        ))?;
        let is_scope = matches!(role_claim.as_deref(), Some("scope" | "scp"));
        let values: Vec<_> = match role_claim.as_deref().and_then(get_claim) {
            Some(Value::Array(values)) => values.iter().filter_map(Value::as_str).collect(),
            Some(Value::String(values)) if is_scope => values.split(' ').collect(),
            Some(Value::String(value)) => vec![value],
            _ => Vec::new(),
        };
        Ok(Claims {
            subject: subject.into(),
            role: values.into_iter().filter_map(|value| roles.get(value)).max().copied(),
            expires_at: payload["exp"].as_f64().unwrap_or(0.0) as u64,
        })
    }
}

impl KeySet {
    fn new(text: String, keys: Vec<(Option<String>, DecodingKey)>) -> Self {
        Self { text, keys, verified_tokens: quick_cache::sync::Cache::new(TOKEN_CACHE_CAPACITY) }
    }

    /// Parses `text` as a JWKS or PEM public keys. Only an empty JWKS may have no usable key.
    fn parse(text: String) -> Result<Self> {
        // A set may hold keys of other kinds and for other uses.
        let parse_jwk = |jwk: &Value| {
            let jwk: Jwk = serde_json::from_value(jwk.clone()).ok()?;
            let is_signing_key = jwk.common.public_key_use != Some(PublicKeyUse::Encryption);
            Some((
                jwk.common.key_id.clone(),
                DecodingKey::from_jwk(&jwk).ok().filter(|_| is_signing_key)?,
            ))
        };
        let parse_pem = |block: &str| {
            let pem = format!("-----BEGIN {block}").into_bytes();
            let key = DecodingKey::from_rsa_pem(&pem).or_else(|_| DecodingKey::from_ec_pem(&pem));
            key.ok().filter(|_| !block.contains("PRIVATE KEY")).map(|key| (None, key))
        };
        let keys: Vec<_> = match serde_json::from_str::<Value>(strip_bom(&text)) {
            Ok(set) => set["keys"].as_array().into_iter().flatten().filter_map(parse_jwk).collect(),
            Err(_) => text.split("-----BEGIN ").filter_map(parse_pem).collect(),
        };
        // An empty JWKS is accepted: the provider has revoked every key.
        let is_empty_set = text.split_whitespace().collect::<String>().contains(r#""keys":[]"#);
        ensure!(
            is_empty_set || !keys.is_empty(),
            "the key set has no RSA or P-256 public key, as PEM or in a JWKS"
        );
        Ok(Self::new(text, keys))
    }
}

impl KeySource {
    /// Reads the key file or downloads the JWKS, and returns its text.
    async fn fetch(&self) -> Result<String> {
        let (http, url) = match self {
            Self::Url(http, url) => (http, url),
            Self::File(path) => {
                let path = path.clone();
                let read =
                    tokio::task::spawn_blocking(move || complete_file::read_to_string(&path));
                return read.await?.context("cannot read the `keys` file");
            }
        };
        // The URL may hold an API key.
        let mut reply = http.get(url.clone()).send().await.map_err(reqwest::Error::without_url)?;
        let mut body = Vec::new();
        ensure!(reply.status().is_success(), "`jwt.jwks` answered {}", reply.status());
        while let Some(chunk) = reply.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend(chunk);
            ensure!(body.len() <= MAX_JWKS_BYTES, "`jwt.jwks` sent over 1 MiB");
        }
        Ok(String::from_utf8(body)?)
    }

    /// Fetches the keys every `refresh_interval` and on `refresh_requested`. Updates `latest` after
    /// every attempt: after a failure it sends the previous keys, and sets `health`.
    async fn run_refresh_loop(
        self,
        refresh_interval: Duration,
        latest: watch::Sender<Arc<KeySet>>,
        health: Arc<HealthIndicator>,
        refresh_requested: Arc<Notify>,
    ) {
        loop {
            let previous = latest.borrow().clone();
            let keys = self.fetch().await.and_then(|text| match text == previous.text {
                true if !previous.keys.is_empty() => Ok(previous.clone()),
                _ => KeySet::parse(text).map(Arc::new),
            });
            if !keys.as_ref().is_err_and(complete_file::is_in_quiet_period) {
                health.set_error(keys.as_ref().err());
            }
            let delay =
                if keys.is_ok() { refresh_interval } else { refresh_interval.min(FETCH_TIMEOUT) };
            latest.send_replace(keys.unwrap_or(previous));
            sleep(MIN_FETCH_INTERVAL).await;
            let _ = timeout(delay, refresh_requested.notified()).await;
        }
    }
}
