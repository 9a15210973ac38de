//! Maps replies to outcomes and resolutions. A reply that proves nothing is `unknown`.

use assent_adapter::http::Response;
use assent_adapter::{Call, Json, Outcome, Resolution};

use crate::settings::{Route, Verdict};

/// Interprets a reply in the `assent` dialect.
pub fn interpret_reply(route: Route, call: &Call, response: &Response) -> Outcome {
    match route.get_verdict(response.status) {
        Some(verdict) => build_outcome(verdict, response),
        None => match response.status {
            207 => build_unverified_outcome("the reply has a status for each item", call, response),
            200 | 201 | 203..=299 => verify_success(call, response),
            409 | 422 => build_outcome(Verdict::Refused, response),
            401 | 403 | 404 | 425 | 429 => build_outcome(Verdict::Retry, response),
            _ if response.is_invalid_request() => build_outcome(Verdict::Rejected, response),
            // A 202 is still being processed, and a proxy may answer 503 after forwarding.
            _ => build_outcome(Verdict::Unknown, response),
        },
    }
}

/// Builds the outcome of kind `verdict`, with the output or reason and delay of `response`.
pub fn build_outcome(verdict: Verdict, response: &Response) -> Outcome {
    match verdict {
        Verdict::Applied => Outcome::applied(response.output()),
        Verdict::Refused => Outcome::refused(response.summary()),
        Verdict::Retry => Outcome::retry_after(response.summary(), response.retry_after()),
        Verdict::Unknown => Outcome::unknown_after(response.summary(), response.retry_after()),
        // The host repeats a rejected phase of a decided transaction, so the delay applies.
        Verdict::Rejected => {
            Outcome::rejected(response.summary()).with_retry_delay(response.retry_after())
        }
    }
}

/// Returns `applied`, or `unknown` if the body contradicts the success status.
pub fn verify_success(call: &Call, response: &Response) -> Outcome {
    match response.find_failure() {
        None => build_outcome(Verdict::Applied, response),
        Some(failure) => build_unverified_outcome(&failure, call, response),
    }
}

/// Builds an `unknown` for a 2xx that `cause` puts in doubt, naming the setting that accepts it.
fn build_unverified_outcome(cause: &str, call: &Call, response: &Response) -> Outcome {
    let prefix = match call.operation.as_str() {
        "" => String::new(),
        operation => format!("operations.{operation}."),
    };
    let phase = call.phase;
    let status = response.status;
    let summary = response.summary();
    let reason = format!(
        "{cause}; if every HTTP {status} means success, set \
         `{prefix}{phase}.statuses.{status} = \"applied\"` in the settings. {summary}"
    );
    Outcome::unknown_after(reason, response.retry_after())
}

/// Maps the `response` to a status request to a resolution.
pub fn interpret_status_reply(response: &Response) -> Resolution {
    let no_answer = || format!("the status request got no answer: {}", response.summary());
    let age_seconds = response.header("age").and_then(|age| age.parse::<u64>().ok());
    match response.status {
        // The default URL is the same for every step, so a cached reply may describe another one.
        200 if age_seconds > Some(0) => Resolution::cannot_tell(
            "the status reply has an `Age` header, so a cache served it; disable caching for it",
        ),
        200 => parse_status_body(&response.output())
            .unwrap_or_else(|| Resolution::cannot_tell(no_answer())),
        202 | 401 | 403 | 408 | 425 | 429 | 500 | 502..=599 => {
            Resolution::retry_after(no_answer(), response.retry_after())
        }
        _ => Resolution::cannot_tell(no_answer()),
    }
}

/// Parses `{"applied": …, "output": …}`. Returns `None` unless `applied` is a boolean.
fn parse_status_body(body: &Json) -> Option<Resolution> {
    match body.pointer("/applied")?.as_str() {
        "true" => Some(Resolution::applied(body.pointer("/output").unwrap_or_else(|| ().into()))),
        "false" => Some(Resolution::NotApplied),
        _ => None,
    }
}
