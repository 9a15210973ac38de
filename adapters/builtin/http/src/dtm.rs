//! The `dtm` dialect: the query that DTM's barrier reads, and DTM's rules for a reply.
//!
//! DTM takes status 425 or `ONGOING` anywhere in the body for "in progress", and
//! otherwise status 409 or `FAILURE` anywhere for a failure. It compensates a saga
//! action or TCC try that failed, and repeats every other operation until it succeeds.

use assent_adapter::http::{Request, Response};
use assent_adapter::{Call, Mode, Outcome, Phase};

use crate::reply::{build_outcome, verify_success};
use crate::settings::{Route, Verdict};

const SUCCESS: &str = "SUCCESS";
const FAILURE: &str = "FAILURE";
const ONGOING: &str = "ONGOING";

/// Adds DTM's branch parameters for `call` to `request`. DTM's barrier keys on `gid`, `branch_id`
/// and `op`, so none may vary by attempt.
pub fn add_branch_query(request: Request, call: &Call) -> Request {
    let (trans_type, op) = match (call.mode, call.phase) {
        (Mode::TwoPhase, Phase::Prepare) => ("tcc", "try"),
        (Mode::TwoPhase, Phase::Commit) => ("tcc", "confirm"),
        (Mode::TwoPhase, Phase::Compensate) => ("tcc", "cancel"),
        (Mode::Deferred, _) => ("msg", "action"),
        (Mode::Saga | Mode::Pivot, Phase::Compensate) => ("saga", "compensate"),
        (Mode::Saga | Mode::Pivot, _) => ("saga", "action"),
    };
    request
        .query("gid", &call.transaction)
        .query("trans_type", trans_type)
        .query("branch_id", &call.step)
        .query("op", op)
}

/// Maps `response` to an outcome by DTM's rules and the `statuses` of `route`.
pub fn interpret_reply(route: Route, call: &Call, response: &Response) -> Outcome {
    let body = response.text();
    let mapped = route.get_verdict(response.status);
    let result = find_result(call, response, &body);
    let has_marker = |marker| match (result, mapped) {
        (Some(result), _) => result == marker,
        (None, None | Some(Verdict::Applied)) => body.contains(marker),
        (None, Some(_)) => false,
    };
    let has_status = |status| response.status == status && mapped.is_none();

    // DTM treats "ongoing" as a retry. Assent's `retry` guarantees no effect, which would let an
    // abort skip the compensation of work that is in progress.
    if has_status(425) || has_marker(ONGOING) {
        return build_outcome(Verdict::Unknown, response).with_participant_available(true);
    }
    if has_status(409) || has_marker(FAILURE) {
        let is_explicit = has_status(409) || result.is_some();
        let outcome = match (call.mode, call.phase) {
            _ if mapped == Some(Verdict::Refused) => build_outcome(Verdict::Refused, response),
            // A marker may be echoed input. The compensation makes aborting safe even then.
            (Mode::Saga, Phase::Commit) | (Mode::TwoPhase, Phase::Prepare) => {
                Outcome::failed(response.summary()).with_retry_delay(response.retry_after())
            }
            // DTM aborts a saga whose failed step has no compensation in the same way.
            (Mode::Pivot, _) if is_explicit => build_outcome(Verdict::Refused, response),
            _ => build_outcome(Verdict::Unknown, response),
        };
        // The service's handler produced an explicit failure, so only this request failed.
        return if is_explicit { outcome.with_participant_available(true) } else { outcome };
    }
    match (mapped, response.status) {
        (Some(verdict), _) => build_outcome(verdict, response),
        (None, 200) if result == Some(SUCCESS) => build_outcome(Verdict::Applied, response),
        (None, 200) => verify_success(call, response),
        (None, _) => build_outcome(Verdict::Unknown, response),
    }
}

/// Returns the marker that is the whole body, its `dtm_result`, or a `result` that
/// cannot be an echo of the input.
fn find_result(call: &Call, response: &Response, body: &str) -> Option<&'static str> {
    let find_marker =
        |text: &str| [SUCCESS, FAILURE, ONGOING].into_iter().find(|marker| *marker == text);
    let output = response.output();
    let read_field = |pointer| find_marker(&output.pointer(pointer)?.scalar_text()?);
    find_marker(body.trim().trim_matches('"')).or_else(|| read_field("/dtm_result")).or_else(|| {
        read_field("/result")
            .filter(|marker| *marker != SUCCESS && !call.input.as_str().contains(marker))
    })
}
