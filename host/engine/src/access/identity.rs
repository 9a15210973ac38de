//! Authenticates bearer tokens as callers, and applies each caller's rate limits.

use std::{collections::HashMap, sync::Arc, time::Duration};

use assent_access::{
    AuthenticationError, JwtVerifier, MIN_TOKEN_LENGTH, Operation, RateLimiter, RateLimits,
};
use assent_common::secret::Secret;
use assent_config::{Config, ConfigError};
use subtle::ConstantTimeEq;

use super::Caller;

/// The callers of one config, with its JWT verifier and rate limiter.
#[derive(Default)]
pub struct Identities {
    pub jwt: Option<Arc<JwtVerifier>>,
    pub limiter: Arc<RateLimiter>,
    by_token: Vec<(Secret, Arc<Caller>)>,
    by_subject: HashMap<String, Arc<Caller>>,
    /// The limits for callers that have none of their own.
    rate_limits: RateLimits,
}

impl Identities {
    /// Builds the identities of `config`, reusing an unchanged verifier or limiter of `running`.
    pub(crate) async fn prepare(config: &Config, running: &Self) -> Result<Self, ConfigError> {
        let mut identities =
            Self { rate_limits: config.rate_limits.each_caller.clone(), ..Self::default() };
        if let Some(settings) = &config.jwt {
            identities.jwt = Some(
                match running.jwt.clone().filter(|verifier| verifier.is_up_to_date(settings)) {
                    Some(verifier) => verifier,
                    None => JwtVerifier::new(settings)
                        .await
                        .map_err(|problem| config.document.create_error(&["jwt"], problem))?
                        .into(),
                },
            );
        }
        let create_redis_error =
            |problem: String| config.document.create_error(&["rate_limits", "redis"], problem);
        let url = config
            .rate_limits
            .redis
            .as_ref()
            .map(|source| source.read())
            .transpose()
            .map_err(create_redis_error)?;
        if url == running.limiter.redis_url {
            identities.limiter = running.limiter.clone();
        } else if let Some(url) = url {
            identities.limiter = RateLimiter::with_redis(url)
                .map_err(|problem| create_redis_error(problem.to_string()))?
                .into();
        }

        let mut callers_by_token = HashMap::new();
        for (name, spec) in &config.callers {
            let create_error = |key, problem: String| {
                config.document.create_error(&["callers", name, key], problem)
            };
            let create_duplicate_error = |key, other| {
                create_error(key, format!("callers.{other} has the same {key}; give each its own"))
            };
            let caller = Arc::new(Caller::new(name, spec.grants.clone()));
            if let Some(subject) = &spec.grants.subject
                && let Some(other) = identities.by_subject.insert(subject.clone(), caller.clone())
            {
                return Err(create_duplicate_error("subject", other.name.clone()));
            }
            let Some(token) = spec.token.clone().map(Secret::new) else { continue };
            let value =
                read_trimmed_token(&token).map_err(|problem| create_error("token", problem))?;
            if value.len() < MIN_TOKEN_LENGTH {
                let problem =
                    format!("use {MIN_TOKEN_LENGTH} characters or more: `openssl rand -hex 24`");
                return Err(create_error("token", problem));
            }
            if let Some(other) = callers_by_token.insert(value, name) {
                return Err(create_duplicate_error("token", other.clone()));
            }
            identities.by_token.push((token, caller));
        }
        Ok(identities)
    }

    /// Returns the caller for `token`, which is a configured token or a JWT.
    pub async fn authenticate(&self, token: &[u8]) -> Result<Arc<Caller>, AuthenticationError> {
        let matches_token = |secret: &Secret| {
            read_trimmed_token(secret).is_ok_and(|value| {
                value.len() >= MIN_TOKEN_LENGTH && value.as_bytes().ct_eq(token).into()
            })
        };
        if let Some((_, caller)) = self.by_token.iter().find(|(secret, _)| matches_token(secret)) {
            return Ok(caller.clone());
        }
        let unknown = AuthenticationError::Refused(
            "the token is not known; use ASSENT_TOKEN or a caller's token",
        );
        let claims = self.jwt.as_ref().ok_or(unknown)?.verify(token).await?;
        // This name cannot collide: a configured caller's name cannot contain `:`.
        let create_caller =
            |role| Arc::new(Caller::with_role(&format!("jwt:{}", claims.subject), role));
        (self.by_subject.get(&claims.subject).cloned().or_else(|| claims.role.map(create_caller)))
            .ok_or(AuthenticationError::Refused(
                "no caller has the JWT's `subject`, and `jwt.roles` gives it no role",
            ))
    }

    /// Counts one `operation` against the rate limit of `caller`. `Err` holds the delay before a
    /// retry. `installation` separates the keys of installations that share a Redis.
    pub async fn check_rate_limit(
        &self,
        installation: &str,
        caller: &Caller,
        operation: Operation,
    ) -> Result<(), Duration> {
        let limit =
            caller.get_rate_limit(operation).or_else(|| self.rate_limits.get(&operation).copied());
        let Some(limit) = limit else { return Ok(()) };
        let key = format!("assent:{installation}:{}:{}", operation.name(), caller.name);
        Box::pin(self.limiter.check_limit(key, limit)).await
    }
}

/// Reads `token` without surrounding whitespace, which an HTTP header cannot carry.
fn read_trimmed_token(token: &Secret) -> Result<Arc<str>, String> {
    token.get().map(|value| {
        if value.trim_ascii().len() < value.len() { value.trim_ascii().into() } else { value }
    })
}

/// Fails if a caller in `config` has `admin_token`, since it would authenticate as the admin.
pub(crate) fn check_admin_token_not_reused(
    config: &Config,
    admin_token: &str,
) -> Result<(), ConfigError> {
    for (name, spec) in &config.callers {
        let token = spec.token.clone().map(|source| read_trimmed_token(&Secret::new(source)));
        if token.is_some_and(|token| token.is_ok_and(|value| *value == *admin_token)) {
            let problem = "this token is the server's own ASSENT_TOKEN; give the caller another";
            return Err(config.document.create_error(&["callers", name, "token"], problem));
        }
    }
    Ok(())
}
