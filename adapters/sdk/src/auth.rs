//! Common authentication schemes, as a field for an adapter's settings.
//!
//! Each `secret` is a name in the participant's `secrets` table, never a value.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use serde::Deserialize;

use crate::http::{self, Request, Response};
use crate::{Description, Error, Result, cache, encode};

/// How requests are authenticated. In TOML: `auth = { bearer = { secret = "token" } }`.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Auth {
    /// No credentials.
    #[default]
    None,
    /// `Authorization: Bearer`.
    Bearer {
        /// The name of the secret that holds the token.
        secret: String,
    },
    /// `Authorization: Basic`.
    Basic {
        /// The user name.
        user: String,
        /// The name of the secret that holds the password.
        secret: String,
    },
    /// An API key in a custom header.
    Header {
        /// The header's name.
        name: String,
        /// The name of the secret that holds the header's value.
        secret: String,
    },
    /// A bearer token from OAuth 2's client credentials grant, kept in the cache.
    OAuth2(OAuth2),
}

/// The settings of OAuth 2's client credentials grant (RFC 6749, section 4.4).
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth2 {
    token_url: String,
    client_id: String,
    secret: String,
    /// More form fields, such as `scope` or `audience`.
    #[serde(default)]
    params: BTreeMap<String, String>,
    /// Sends the client id and secret as form fields instead of Basic authentication.
    #[serde(default)]
    credentials_in_body: bool,
}

impl Auth {
    /// Adds the required grants and any configuration errors to `description`. The errors assume
    /// that the setting is named `auth`.
    pub fn describe(&self, description: Description) -> Description {
        match self {
            Self::None => description,
            Self::Basic { user, .. } if user.contains(':') => {
                description.problem("auth.basic.user: must not hold `:`")
            }
            Self::Bearer { secret } | Self::Basic { secret, .. } => {
                description.needs_secret(secret)
            }
            Self::Header { name, secret } => match http::header_problem(name, "") {
                Some(problem) => description.problem(format!("auth.header.name: {problem}")),
                None => description.needs_secret(secret),
            },
            Self::OAuth2(OAuth2 { token_url, secret, .. }) => match http::url_problem(token_url) {
                Some(problem) => description.problem(format!("auth.oauth2.token_url: {problem}")),
                None => description.needs_url(token_url).needs_secret(secret).needs_cache(),
            },
        }
    }

    /// Sends `request` with the credentials. A 401 removes the OAuth 2 token from the cache.
    pub fn send(&self, request: Request) -> Result<Response> {
        let response = self.authorize(request)?.send()?;
        if response.status == 401 {
            self.forget_token();
        }
        Ok(response)
    }

    /// Makes the next request fetch a new token. For protocols that reject a
    /// token with something other than a 401.
    pub fn forget_token(&self) {
        if let Self::OAuth2(oauth2) = self {
            cache::delete(&oauth2.cache_key());
        }
    }

    /// Adds the credentials header to `request`, fetching an OAuth 2 token if necessary.
    fn authorize(&self, request: Request) -> Result<Request> {
        let (name, value) = match self {
            Self::None => return Ok(request),
            Self::Bearer { secret } => {
                ("authorization", format!("Bearer {}", read_secret(secret)?))
            }
            Self::Basic { user, secret } => {
                ("authorization", format_basic_credentials(user, &read_secret(secret)?))
            }
            Self::Header { name, secret } => (name.as_str(), read_secret(secret)?),
            Self::OAuth2(oauth2) => ("authorization", format!("Bearer {}", oauth2.get_token()?)),
        };
        Ok(request.header(name, value))
    }
}

impl OAuth2 {
    /// Applies if the token reply has no `expires_in`.
    const DEFAULT_LIFETIME_SECONDS: u64 = 300;

    /// Returns the cached access token, or fetches and caches a new one.
    fn get_token(&self) -> Result<String> {
        let key = self.cache_key();
        if let Some(token) = cache::get(&key) {
            return Ok(token);
        }
        let (token, seconds) =
            self.fetch_token().map_err(|error| error.context("OAuth 2 token"))?;
        // Cache it for 90% of its lifetime, so that it does not expire in transit.
        cache::set(&key, &token, Duration::from_millis(seconds.saturating_mul(900)));
        Ok(token)
    }

    /// Requests an access token. Returns it with its lifetime in seconds.
    fn fetch_token(&self) -> Result<(String, u64)> {
        let secret = read_secret(&self.secret)?;
        let mut request = Request::post(&self.token_url).has_effect(false);
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(self.params());
        if self.credentials_in_body {
            form.extend([("client_id", self.client_id.as_str()), ("client_secret", &secret)]);
        } else {
            let credentials = format_basic_credentials(
                &encode::component(&self.client_id),
                &encode::component(&secret),
            );
            request = request.header("authorization", credentials);
        }
        let response = request.header("accept", "application/json").form(form).send()?;

        // The body is never quoted in a reason: it may hold a token or echo the secret.
        let body = response.output();
        let get_field = |pointer| body.pointer(pointer)?.scalar_text();
        match get_field("/access_token") {
            Some(token) if response.status == 200 && !token.is_empty() => {
                let seconds = get_field("/expires_in").and_then(|text| text.parse().ok());
                Ok((token, seconds.unwrap_or(Self::DEFAULT_LIFETIME_SECONDS)))
            }
            _ => {
                let code = get_field("/error").unwrap_or_else(|| "no access_token".to_owned());
                let reason = format!("HTTP {}: {code}", response.status);
                Err(Error::retry_after(reason, response.retry_after()))
            }
        }
    }

    /// The token's cache key. It includes every setting that affects the token, because open
    /// transactions keep older settings but share the cache.
    fn cache_key(&self) -> String {
        format!("oauth2 {} {} {}", self.token_url, self.client_id, encode::form(self.params()))
    }

    fn params(&self) -> impl Iterator<Item = (&str, &str)> {
        self.params.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

/// Returns the secret `name` without trailing line breaks. A secret from a file often has one,
/// and a header must not.
fn read_secret(name: &str) -> Result<String> {
    Ok(crate::secret(name)?.trim_end_matches(['\r', '\n']).to_owned())
}

/// Formats the `Authorization` value for Basic authentication.
fn format_basic_credentials(user: &str, password: &str) -> String {
    let encoded = base64::engine::general_purpose::STANDARD.encode(format!("{user}:{password}"));
    format!("Basic {encoded}")
}
