use assent_adapter::{Adapter, Call, Description, Json, Operation, Outcome, Resolution, Result};
use assent_adapter::{encode, http};

/// The participant's `settings` table in `assent.toml`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Service {
    url: String,
}

impl Adapter for Service {
    fn describe(&self) -> Description {
        // No phase is declared idempotent, so the host calls `resolve` before it repeats
        // one. `assent adapter test` checks these declarations against the service.
        let description = Description::new().operation(Operation::any()).reusable();
        match http::url_problem(&self.url) {
            Some(problem) => description.problem(format!("url: {problem}")),
            None => description.needs_url(&self.url),
        }
    }

    fn perform(&self, call: &Call) -> Result<Outcome> {
        // `?` answers retry if the request never left, and unknown if it may have.
        let response = self.build_request(call, "POST", "")?.json(&call.input).send()?;
        Ok(match response.status {
            // A 202 is not finished, and a 207 may list failures.
            202 | 207 => Outcome::unknown_after(response.summary(), response.retry_after()),
            200..=299 => match response.find_failure() {
                None => Outcome::applied(response.output()),
                Some(failure) => Outcome::unknown(format!("{failure}. {}", response.summary())),
            },
            409 | 422 => Outcome::refused(response.summary()),
            401 | 403 | 404 | 425 | 429 => {
                Outcome::retry_after(response.summary(), response.retry_after())
            }
            // No repeat of a 400 can succeed, but the status does not prove that it had no effect.
            _ if response.is_invalid_request() => Outcome::rejected(response.summary()),
            // Even a 503 may come from a proxy that has already forwarded the request.
            _ => Outcome::unknown_after(response.summary(), response.retry_after()),
        })
    }

    /// Asks the service whether the phase was applied. Replace this with its own lookup API.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        let request = self.build_request(call, "GET", "/status")?;
        let response = request.header("Cache-Control", "no-cache").send()?;
        let body = response.output();
        Ok(match (response.status, body.pointer("/applied").as_ref().map(Json::as_str)) {
            (200, Some("true")) => {
                Resolution::applied(body.pointer("/output").unwrap_or_else(|| ().into()))
            }
            (200, Some("false")) => Resolution::NotApplied,
            (401 | 403 | 429 | 500 | 502..=599, _) => {
                Resolution::retry_after(response.summary(), response.retry_after())
            }
            // A 404 may mean that the route is missing, so it is no proof of `NotApplied`.
            _ => Resolution::cannot_tell(response.summary()),
        })
    }
}

impl Service {
    /// Builds a request to `{url}/{operation}/{phase}{suffix}`.
    fn build_request(&self, call: &Call, method: &str, suffix: &str) -> Result<http::Request> {
        let base = call.endpoint_url.as_ref().unwrap_or(&self.url).trim_end_matches('/');
        let url = match call.operation.as_str() {
            "" => format!("{base}/{}{suffix}", call.phase),
            operation => format!("{base}/{}/{}{suffix}", encode::segment(operation)?, call.phase),
        };
        Ok(http::Request::new(method, url)
            .header("Idempotency-Key", &call.idempotency_key)
            .header("traceparent", &call.traceparent))
    }
}

assent_adapter::export!(Service);

#[cfg(test)]
mod tests;
