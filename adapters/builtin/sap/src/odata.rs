//! Performs the operations of `odata_settings`: one OData write for each phase, preceded by the
//! CSRF handshake, and a query that determines whether the write took effect.

use std::time::Duration;

use assent_adapter::http::{Request, Response};
use assent_adapter::{Call, Error, Json, Outcome, Phase, Resolution, Result, cache};

use crate::odata_settings::Operation;
use crate::reference;
use crate::settings::Settings;

/// Shorter than SAP's default idle session timeout of 30 minutes.
const SESSION_LIFETIME: Duration = Duration::from_secs(25 * 60);

impl Operation {
    /// Sends the write for the phase of `call`, and repeats it once if the CSRF token has expired.
    pub fn perform(&self, settings: &Settings, call: &Call) -> Result<Outcome> {
        let write = self.get_write(call.phase)?;
        let reference = reference::build_step_key(settings, call);
        let path = self.build_path(&write.path, call, &reference)?;
        let body = write.build_body(call, &reference)?;
        let etag = write.if_match.as_ref().map(|source| source.get_etag(call)).transpose()?;

        let send = |session: Session| {
            let mut request = settings
                .build_request(write.method.name(), &path)
                .header("accept", "application/json")
                .header("x-csrf-token", session.token)
                .header("cookie", session.cookies);
            if let Some(body) = &body {
                request = request.json(body);
            }
            if let Some(etag) = &etag {
                request = request.header("if-match", etag);
            }
            settings.send(call, request)
        };
        let key = settings.build_cache_key("csrf", &self.service);
        let fetch = || Session::fetch(settings, call, &self.service, &key);
        let mut response = send(Session::from_cache(&key).map_or_else(fetch, Ok)?)?;
        let token = response.header("x-csrf-token").unwrap_or_default();
        if response.status == 403 && token.eq_ignore_ascii_case("required") {
            response.had_no_effect();
            cache::delete(&key);
            response = send(fetch()?)?;
        }
        if matches!(response.status, 200 | 201 | 204)
            && let Some(failure) = response.find_failure()
        {
            // A sign-on page means that the cached session has ended.
            cache::delete(&key);
            let setting = format!("odata.{}.{}.lookup", call.operation, call.phase);
            let reason = format!("{failure}, so {setting} decides: {}", response.summary());
            return Ok(Outcome::unknown_after(reason, response.retry_after()));
        }
        Ok(interpret_write_reply(&response))
    }

    /// Runs the `lookup` of the phase of `call` to determine whether the write took effect.
    pub fn resolve(&self, settings: &Settings, call: &Call) -> Result<Resolution> {
        let write = self.get_write(call.phase)?;
        let Some(lookup) = &write.lookup else {
            let setting = format!("odata.{}.{}.lookup", call.operation, call.phase);
            return Ok(Resolution::cannot_tell(format!("the settings have no {setting}")));
        };
        let reference = reference::build_step_key(settings, call);
        let request =
            settings.build_request("GET", &self.build_path(&lookup.path, call, &reference)?);
        let filter = lookup.filter.expand(call, &reference, str::to_owned)?;
        Ok(match (&query_rows(settings, call, request, &filter)?[..], lookup.absent) {
            ([], true) if call.phase == Phase::Compensate && call.output.is_none() => {
                Resolution::cannot_tell(
                    "the lookup finds no entity, and none may have been created",
                )
            }
            ([], true) => Resolution::applied(()),
            ([], false) | (_, true) => Resolution::NotApplied,
            // A service that does not implement `$filter` returns other entities.
            ([entity], false) if write.has_other_reference(entity, &reference) => {
                Resolution::cannot_tell(format!(
                    "the lookup finds an entity whose `reference_field` is not {reference}"
                ))
            }
            ([entity], false) => Resolution::applied(entity),
            (entities, false) => {
                Resolution::cannot_tell(format!("the lookup finds {} entities", entities.len()))
            }
        })
    }
}

/// A CSRF token and its cookies. The token is valid only with those cookies.
struct Session {
    token: String,
    cookies: String,
}

impl Session {
    /// Returns the session cached under `key`, if any.
    fn from_cache(key: &str) -> Option<Self> {
        let stored = cache::get(key)?;
        let (token, cookies) = stored.split_once('\n')?;
        Some(Self { token: token.to_owned(), cookies: cookies.to_owned() })
    }

    /// Fetches a token and cookies from the root of `service`, and caches them under `key`.
    fn fetch(settings: &Settings, call: &Call, service: &str, key: &str) -> Result<Self> {
        let request = settings.build_request("GET", &format!("{}/", service.trim_end_matches('/')));
        let response = settings.send(call, request.header("x-csrf-token", "Fetch"))?;
        // An error reply can contain a valid token too.
        let token = response.header("x-csrf-token");
        let Some(token) = token.filter(|token| !token.eq_ignore_ascii_case("required")) else {
            let reason = format!("{service} returned no CSRF token: {}", response.summary());
            return Err(Error::retry_after(reason, response.retry_after()));
        };
        let cookies = response.headers.iter().filter(|(name, _)| name == "set-cookie");
        let cookies = cookies.filter_map(|(_, cookie)| cookie.split(';').next());
        let cookies = cookies.collect::<Vec<_>>().join("; ");
        cache::set(key, &format!("{token}\n{cookies}"), SESSION_LIFETIME);
        Ok(Self { token: token.to_owned(), cookies })
    }
}

/// Maps the `response` to a write to an outcome.
fn interpret_write_reply(response: &Response) -> Outcome {
    let body = response.output();
    let has_odata_error = body.pointer("/error/code").is_some();
    match response.status {
        200 | 201 | 204 => Outcome::applied(body.pointer("/d").unwrap_or(body)),
        // Without an OData error body, the status may come from a proxy.
        400 | 404 | 405 | 409 | 412 | 422 | 428 if has_odata_error => {
            Outcome::refused(response.summary())
        }
        401 | 403 | 404 | 423 | 429 => {
            Outcome::retry_after(response.summary(), response.retry_after())
        }
        _ if has_odata_error && response.is_invalid_request() => {
            Outcome::rejected(response.summary()).with_retry_delay(response.retry_after())
        }
        _ => Outcome::unknown_after(response.summary(), response.retry_after()),
    }
}

/// Sends `base_request` with the OData `filter`, and returns the rows of an OData 2 or 4 reply.
/// Refuses a result that has more than one page.
pub fn query_rows(
    settings: &Settings,
    call: &Call,
    base_request: Request,
    filter: &str,
) -> Result<Vec<Json>> {
    let request = base_request.query("$filter", filter).header("accept", "application/json");
    let response = settings.send(call, request)?;
    let body = response.output();
    let rows = body.pointer("/d/results").or_else(|| body.pointer("/value"));
    let has_more =
        ["/d/__next", "/@odata.nextLink"].iter().any(|pointer| body.pointer(pointer).is_some());
    let reason = || format!("the lookup failed: {}", response.summary());
    match (response.status, rows) {
        (200, Some(_)) if has_more => Err(Error::refused("the lookup finds more than one page")),
        (200, Some(rows)) => rows.parse(),
        (400, _) => Err(Error::refused(reason())),
        _ => Err(Error::retry_after(reason(), response.retry_after())),
    }
}
