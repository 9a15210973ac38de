//! Authenticates a request's bearer token, and checks its caller's role and rate limit.

use std::sync::Arc;

use assent_access::{AuthenticationError, LoginThrottle, Operation, Role};
use assent_engine::{Caller, Engine};
use assent_store::Store;
use http::{HeaderMap, header};
use subtle::ConstantTimeEq;

use super::peer::Peer;
use crate::error::{ApiError, Code, Result};

/// Maps tokens to callers, under the engine's current config.
pub(crate) struct Authenticator {
    engine: Arc<Engine>,
    /// Its installation id separates the rate limits of installations that share a Redis.
    store: Arc<Store>,
    admin_token: String,
    /// The caller that `admin_token` authenticates.
    admin: Arc<Caller>,
    login_throttle: LoginThrottle,
}

impl Authenticator {
    /// Accepts the callers in the config of `engine`, and `admin_token` as the admin. `store`
    /// identifies the installation.
    pub fn new(engine: Arc<Engine>, store: Arc<Store>, admin_token: String) -> Self {
        Self {
            engine,
            store,
            admin_token,
            admin: Arc::new(Caller::admin()),
            login_throttle: LoginThrottle::default(),
        }
    }

    /// Authenticates the bearer token in `headers`, subject to the login throttle for `peer`.
    /// A probe `operation` needs no token and gets an anonymous caller.
    pub(super) async fn identify_caller(
        &self,
        operation: Operation,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Arc<Caller>> {
        if operation.role().is_none() {
            Ok(Arc::new(Caller::with_role("", Role::Service)))
        } else if peer.lacks_certificate {
            Err(ApiError::new(
                Code::Unauthenticated,
                "present a client certificate issued by `server.tls.ca`",
            ))
        } else {
            let token = parse_bearer_token(headers)?;
            self.login_throttle
                .run_throttled(peer.address, &peer.logins, token, || self.find_caller(token))
                .await
        }
    }

    /// Authenticates the `headers` of an already admitted request again, without throttling.
    pub async fn reauthenticate_caller(&self, headers: &HeaderMap) -> Result<Arc<Caller>> {
        self.find_caller(parse_bearer_token(headers)?).await
    }

    /// Returns the caller that `token` authenticates: the admin, a configured caller or a JWT's.
    async fn find_caller(&self, token: &[u8]) -> Result<Arc<Caller>> {
        if self.admin_token.as_bytes().ct_eq(token).into() {
            return Ok(self.admin.clone());
        }
        self.engine.registry().validated().identities.authenticate(token).await.map_err(|reason| {
            match reason {
                AuthenticationError::Refused(reason) => {
                    ApiError::new(Code::Unauthenticated, format!("this token is refused: {reason}"))
                }
                AuthenticationError::NoKeys => ApiError::new(
                    Code::JwtKeysFailed,
                    "the JWT issuer's keys cannot be fetched; try again shortly",
                ),
            }
        })
    }

    /// Fails if `caller` lacks the role for `operation` or has exceeded its rate limit.
    pub(super) async fn authorize_caller(
        &self,
        caller: &Caller,
        operation: Operation,
    ) -> Result<()> {
        let Some(role) = operation.role() else { return Ok(()) };
        caller.require_role(role)?;
        let deployment = self.engine.registry().validated();
        let installation = self.store.installation_id();
        deployment.identities.check_rate_limit(installation, caller, operation).await.map_err(
            |retry_delay| {
                let message = format!(
                    "you have exceeded your rate limit for {}; slow down",
                    operation.name()
                );
                ApiError::new(Code::RateLimited, message).with_retry_after(retry_delay)
            },
        )
    }
}

/// Returns the token in the `Authorization` header of `headers`. Fails if it has no bearer token.
fn parse_bearer_token(headers: &HeaderMap) -> Result<&[u8]> {
    let value = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes());
    match value.and_then(|value| value.split_at_checked(7)) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => Ok(token.trim_ascii()),
        _ => Err(ApiError::new(
            Code::Unauthenticated,
            "send the header `Authorization: Bearer TOKEN`",
        )),
    }
}
