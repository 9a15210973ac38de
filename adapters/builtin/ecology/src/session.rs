//! The token handshake, and requests sent on behalf of a user.
//!
//! Cookies are never sent back: an old session would override `userid`.

use std::time::Duration;

use assent_adapter::http::{Request, Response};
use assent_adapter::{Call, Error, Json, Result, cache};

use crate::id::Id;
use crate::settings::Settings;

const TOKEN_LIFETIME: Duration = Duration::from_secs(1800);
/// Shorter than `TOKEN_LIFETIME`, so that a cached token does not expire in transit.
const TOKEN_CACHE_TTL: Duration = Duration::from_secs(1620);

/// Sends the result of `build_request` as `user`, and repeats it once with a new token if
/// authentication fails. Returns the body of an authenticated 200; any other reply is an error.
pub fn send_as_user(
    settings: &Settings,
    call: &Call,
    user: Id,
    build_request: impl Fn() -> Request,
) -> Result<Json> {
    let encrypted_user = get_encrypted_user(settings, user)?;
    let send = |token: String| -> Result<Response> {
        let mut response = build_request()
            .header("appid", &settings.app_id)
            .header("token", token)
            .header("userid", &encrypted_user)
            .header("traceparent", &call.traceparent)
            .send()?;
        if is_authentication_failure(&response) || matches!(response.status, 401 | 403 | 404 | 429)
        {
            response.had_no_effect();
        }
        Ok(response)
    };
    let key = settings.build_cache_key("token");
    let mut response = send(cache::get(&key).map_or_else(|| fetch_token(settings, &key), Ok)?)?;
    if is_authentication_failure(&response) {
        cache::delete(&key);
        response = send(fetch_token(settings, &key)?)?;
    }
    if response.status != 200 || is_authentication_failure(&response) {
        return Err(Error::retry_after(response.summary(), response.retry_after()));
    }
    Ok(response.output())
}

/// Whether `response` is an authentication failure, which is a 200 with `"status": false`.
fn is_authentication_failure(response: &Response) -> bool {
    let status = response.output().pointer("/status");
    response.status == 200 && status.is_some_and(|status| status.as_str() == "false")
}

/// Requests a token from `applytoken`, and caches it under `key`.
fn fetch_token(settings: &Settings, key: &str) -> Result<String> {
    let secret = assent_adapter::secret(&settings.secret)?;
    let response = Request::post(settings.build_url("/api/ec/dev/auth/applytoken"))
        .has_effect(false)
        .header("appid", &settings.app_id)
        .header("secret", settings.public_key.encrypt(secret.trim_end_matches(['\r', '\n']))?)
        .header("time", TOKEN_LIFETIME.as_secs().to_string())
        .send()?;
    let body = response.output();
    let get_field = |pointer| body.pointer(pointer).and_then(|field| field.scalar_text());
    match get_field("/token") {
        Some(token) if response.status == 200 && !token.is_empty() => {
            cache::set(key, &token, TOKEN_CACHE_TTL);
            Ok(token)
        }
        _ => {
            let message = get_field("/msg").unwrap_or_default();
            let reason =
                format!("applytoken returned no token: HTTP {} {message}", response.status);
            Err(Error::retry_after(reason, response.retry_after()))
        }
    }
}

/// Returns the `userid` header for `user`. It is cached, because RSA dominates a call's CPU time.
fn get_encrypted_user(settings: &Settings, user: Id) -> Result<String> {
    let key = format!("user {} {user}", settings.public_key.fingerprint);
    if let Some(encrypted) = cache::get(&key) {
        return Ok(encrypted);
    }
    let encrypted = settings.public_key.encrypt(&user.to_string())?;
    cache::set(&key, &encrypted, TOKEN_CACHE_TTL);
    Ok(encrypted)
}
