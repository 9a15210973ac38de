//! The keys of the config file, and their defaults. `docs/configuration.md` explains each.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use assent_access::{RateLimits, Role};
use assent_capabilities::{AllowList, Source};
use assent_common::{
    config_duration::ConfigDuration, safe_url::is_host_and_port, secret::SecretSource,
    tls::TlsFiles,
};
use assent_protocol::{Json, Policy};
use assent_store::ArchiveLocation;
use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error};

/// For a participant whose `settle` is under a tenth of this, the default is ten times `settle`.
const DEFAULT_REPLY_TIMEOUT: Duration = Duration::from_mins(5);

/// The `[server]` table. It is read only at startup.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    #[serde(deserialize_with = "parse_listen_address")]
    pub listen: Option<String>,
    pub data: Option<PathBuf>,
    /// With a `ca`, clients must present a certificate that it issued.
    pub tls: Option<TlsFiles>,
    /// Whether a proxy in front of the server terminates TLS.
    pub proxy_ends_tls: bool,
    pub max_open: NonZeroU32,
    #[serde(deserialize_with = "parse_byte_size")]
    pub max_open_bytes: usize,
}

/// The `[retention]` table. It is read only at startup.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub archive: Option<ArchiveLocation>,
    pub committed: ConfigDuration<36_500>,
    pub failed: ConfigDuration<36_500>,
    pub tombstones: Option<ConfigDuration<36_500>>,
    pub audit: ConfigDuration<36_500>,
}

/// A `[participants.NAME]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Participant {
    pub adapter: Source,
    pub digest: Option<String>,
    pub registry_login: Option<SecretSource>,
    #[serde(default)]
    pub allow: AllowList,
    /// Filled in from the document, which still has each number's digits.
    #[serde(default, deserialize_with = "skip_table")]
    pub settings: Json,
    #[serde(default)]
    pub secrets: BTreeMap<String, SecretSource>,
    #[serde(default)]
    pub cache: bool,
    #[serde(default)]
    pub databases: BTreeSet<String>,
    #[serde(default)]
    pub tls: TlsFiles,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub breaker: Breaker,
    call_timeout: Option<ConfigDuration>,
    reply_timeout: Option<ConfigDuration>,
    settle: Option<ConfigDuration>,
    backoff: Option<ConfigDuration>,
    park_after: Option<NonZeroU32>,
}

/// A participant's `limits`. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "parse_byte_size")]
    pub memory: usize,
    #[serde(deserialize_with = "parse_byte_size")]
    pub total_memory: usize,
    #[serde(deserialize_with = "parse_byte_size")]
    pub response: usize,
    pub concurrency: NonZeroU32,
    /// Calls per second.
    pub rate: Option<NonZeroU32>,
}

/// The settings of a participant's circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// Consecutive failures that open the breaker.
    pub failures: NonZeroU32,
    /// The maximum interval between probes while the breaker is open.
    pub probe_within: ConfigDuration,
}

/// A `[callers.NAME]` table. `read_callers` reads it, since serde cannot both flatten a table and
/// reject unknown keys.
#[derive(Clone, Debug)]
pub struct Caller {
    pub token: Option<SecretSource>,
    pub grants: CallerGrants,
}

/// A caller's role and limits, and the resources that it may use.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CallerGrants {
    /// The subject of the JWTs that authenticate this caller.
    pub subject: Option<String>,
    pub role: Role,
    pub rate_limits: RateLimits,
    pub participants: BTreeSet<String>,
    pub flows: BTreeSet<String>,
    /// The job sources whose scan it may trigger.
    pub jobs: BTreeSet<String>,
    /// The allowed prefixes of the lock keys in its requests.
    pub locks: Vec<String>,
    /// May name an acting user in `context`.
    pub acts_for_users: bool,
}

/// A `[jobs.NAME]` table: a database table whose rows start flows.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Jobs {
    pub database: String,
    #[serde(default)]
    pub table: TableName,
    /// The flows that a row's `type` may name.
    pub flows: BTreeSet<String>,
    /// The interval between scans of the table.
    #[serde(default = "default_scan_interval")]
    pub scan: ConfigDuration,
    #[serde(default = "default_max_running")]
    pub max_running: NonZeroU32,
}

/// A table name that is safe to write into SQL without quotes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(String);

/// The `[rate_limits]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rates {
    /// The URL of the Redis server through which nodes share the limits.
    pub redis: Option<SecretSource>,
    pub each_caller: RateLimits,
}

/// The `[traces]` table. It is read only at startup.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Traces {
    #[serde(deserialize_with = "parse_http_url")]
    pub endpoint: String,
    /// The fraction of transactions to sample, among those whose caller sent no `traceparent`.
    #[serde(default = "default_sample_ratio", deserialize_with = "parse_ratio")]
    pub sample: f64,
}

/// Deserializes an `http` or `https` URL, in its normalized form.
fn parse_http_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let url = url::Url::parse(&String::deserialize(deserializer)?).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https")).map(Into::into);
    url.ok_or_else(|| D::Error::custom("write a URL, such as http://HOST:4318/v1/traces"))
}

/// Deserializes an address of the form `HOST:PORT`.
fn parse_listen_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    let address =
        Some(String::deserialize(deserializer)?).filter(|address| is_host_and_port(address));
    address.map(Some).ok_or_else(|| D::Error::custom("write it as HOST:PORT"))
}

fn default_sample_ratio() -> f64 {
    1.0
}

/// Deserializes a number from 0 to 1.
fn parse_ratio<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let ratio = Some(f64::deserialize(deserializer)?).filter(|ratio| (0.0..=1.0).contains(ratio));
    ratio.ok_or_else(|| D::Error::custom("write a number from 0 to 1"))
}

const fn to_non_zero(value: u32) -> NonZeroU32 {
    NonZeroU32::new(value).expect("not zero")
}

fn default_scan_interval() -> ConfigDuration {
    ConfigDuration(Duration::from_secs(1))
}

fn default_max_running() -> NonZeroU32 {
    to_non_zero(10_000)
}

impl Default for TableName {
    fn default() -> Self {
        Self("transaction_job".into())
    }
}

impl TryFrom<String> for TableName {
    type Error = &'static str;

    /// Accepts up to 48 ASCII letters, digits and underscores, starting with a letter.
    fn try_from(name: String) -> Result<Self, Self::Error> {
        // Short enough for its indexes' names to fit PostgreSQL's 63 bytes.
        let is_valid = name.len() <= 48
            && name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        is_valid
            .then_some(Self(name))
            .ok_or("use up to 48 ASCII letters, digits and `_`, starting with a letter")
    }
}

impl std::fmt::Display for TableName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: None,
            data: None,
            tls: None,
            proxy_ends_tls: false,
            max_open: to_non_zero(100_000),
            max_open_bytes: 512 << 20,
        }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            archive: None,
            committed: ConfigDuration::from_days(30),
            failed: ConfigDuration::from_days(90),
            tombstones: None,
            audit: ConfigDuration::from_days(90),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: 64 << 20,
            total_memory: 1 << 30,
            response: 4 << 20,
            concurrency: to_non_zero(256),
            rate: None,
        }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failures: to_non_zero(5), probe_within: ConfigDuration(Duration::from_secs(5)) }
    }
}

impl Participant {
    /// Creates a participant for `adapter` with no settings and no grants.
    pub fn from_adapter(adapter: Source) -> Self {
        let defaults: Self = toml::from_str("adapter = ''").expect("only `adapter` is required");
        Self { adapter, ..defaults }
    }

    /// The retry policy, ignoring any minimum settle time that the adapter declares.
    pub fn policy(&self) -> Policy {
        self.get_policy(Duration::ZERO)
    }

    /// Returns the retry policy. The adapter's `minimum_settle` applies unless `settle` is set.
    pub fn get_policy(&self, minimum_settle: Duration) -> Policy {
        let default = Policy::default();
        let get_or_default = |duration: Option<ConfigDuration>, default| {
            duration.map_or(default, |duration| duration.0)
        };
        let settle = get_or_default(
            self.settle,
            minimum_settle.clamp(default.settle, ConfigDuration::<30>::from_days(30).0),
        );
        Policy {
            call_timeout: get_or_default(self.call_timeout, default.call_timeout),
            reply_timeout: Some(get_or_default(
                self.reply_timeout,
                DEFAULT_REPLY_TIMEOUT.min(10 * settle),
            )),
            settle,
            backoff: get_or_default(self.backoff, default.backoff),
            park_after: self.park_after.map_or(default.park_after, NonZeroU32::get),
        }
    }

    /// Overrides every timeout and retry setting with those of `policy`.
    pub fn set_policy(&mut self, policy: Policy) {
        self.call_timeout = Some(ConfigDuration(policy.call_timeout));
        self.reply_timeout =
            Some(ConfigDuration(policy.reply_timeout.unwrap_or(policy.call_timeout)));
        self.settle = Some(ConfigDuration(policy.settle));
        self.backoff = Some(ConfigDuration(policy.backoff));
        self.park_after = NonZeroU32::new(policy.park_after);
    }

    /// Resolves the relative paths of the adapter, TLS files and secrets against `directory`.
    pub(crate) fn resolve_paths(&mut self, directory: &Path) {
        if let Source::File(path) = &mut self.adapter {
            *path = directory.join(&*path);
        }
        self.tls.resolve_paths(directory);
        let secrets = self.secrets.values_mut().chain(&mut self.registry_login);
        secrets.for_each(|secret| secret.resolve_path(directory));
    }
}

/// Deserializes a positive size with its unit, such as `"64MiB"`, as a number of bytes.
fn parse_byte_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let size =
        String::deserialize(deserializer).ok().and_then(|text| text.parse::<ByteSize>().ok());
    (size.and_then(|size| size.0.try_into().ok()).filter(|bytes| *bytes > 0))
        .ok_or_else(|| D::Error::custom("write a size with its unit, as in \"64MiB\""))
}

/// Accepts any table and returns the default. The table is read from the document's tree later.
pub(crate) fn skip_table<'de, D: Deserializer<'de>, T: Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    BTreeMap::<String, serde::de::IgnoredAny>::deserialize(deserializer).map(|_| T::default())
}
