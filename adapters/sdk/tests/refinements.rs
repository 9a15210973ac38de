//! What the `refinements` export returns after each kind of answer.

use std::time::Duration;

use assent_adapter::bindings::exports::assent::adapter::refinements::Guest;
use assent_adapter::dispatch::Component;
use assent_adapter::testing::{self, Harness, Refinements};
use assent_adapter::{Adapter, Call, Description, Error, Mode, Outcome, Phase};
use assent_adapter::{Resolution, Result, effects, json};

const DELAY: Option<Duration> = Some(Duration::from_secs(20));
/// Every answer has this reason, so that state left by an earlier call would match it.
const REASON: &str = "reason";

/// `has-failed`, `is-rejected`, `get-retry-delay` and `is-participant-available`.
type Exports = (bool, bool, Option<u64>, Option<bool>);
const NO_REFINEMENTS: Exports = (false, false, None, None);

/// Returns the answer that the call's `operation` names.
#[derive(serde::Deserialize)]
struct ScriptedAdapter {}

impl Adapter for ScriptedAdapter {
    /// Returns an empty description.
    fn describe(&self) -> Description {
        Description::new()
    }

    /// Returns the fixed outcome or error that `call.operation` names.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        Ok(match call.operation.as_str() {
            "unknown" => Outcome::unknown(REASON),
            "failed" => Outcome::failed(REASON),
            "rejected" => Outcome::rejected(REASON),
            "rejected-delayed" => Outcome::rejected(REASON).with_retry_delay(DELAY),
            "delayed" => Outcome::unknown_after(REASON, DELAY),
            "unavailable" => {
                Outcome::unknown_after(REASON, DELAY).with_participant_available(false)
            }
            "retry" => {
                Outcome::retry(REASON).with_retry_delay(DELAY).with_participant_available(true)
            }
            "refused" => Outcome::refused(REASON).with_participant_available(false),
            "discarded" => {
                let _ = Outcome::rejected("another reason");
                Outcome::unknown(REASON)
            }
            "error-after-effect" => {
                effects::record();
                let _ = Outcome::rejected(REASON);
                return Err(Error::retry_after(REASON, DELAY));
            }
            _ => return Err(build_error()),
        })
    }

    /// Requests a retry for the operations `retry` and `unrefined`, and fails for any other.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        match call.operation.as_str() {
            "retry" => Ok(Resolution::retry_after(REASON, DELAY).with_participant_available(true)),
            "unrefined" => Ok(Resolution::retry_after(REASON, DELAY)),
            _ => Err(build_error()),
        }
    }
}

fn build_error() -> Error {
    Error::retry_after(REASON, DELAY).with_participant_available(false).context("lookup")
}

fn build_call(operation: &str) -> Call {
    testing::call(Mode::Saga, Phase::Commit, operation, "{}")
}

/// Calls the four per-call functions of the `refinements` export.
fn call_exports() -> Exports {
    type Exported = Component<ScriptedAdapter>;
    (
        Exported::has_failed(),
        Exported::is_rejected(),
        Exported::get_retry_delay(),
        Exported::is_participant_available(),
    )
}

#[test]
fn each_outcome_sets_its_refinements_for_one_call() {
    let harness = Harness::<ScriptedAdapter>::new(json!({}));
    let unknown = || Outcome::unknown(REASON);
    for (operation, expected_outcome, expected_exports) in [
        ("failed", unknown(), (true, false, None, None)),
        ("rejected", unknown(), (false, true, None, Some(true))),
        ("rejected-delayed", unknown(), (false, true, Some(20_000), Some(true))),
        ("delayed", unknown(), (false, false, Some(20_000), None)),
        ("unavailable", unknown(), (false, false, Some(20_000), Some(false))),
        ("retry", Outcome::retry_after(REASON, DELAY), (false, false, None, Some(true))),
        ("refused", Outcome::refused(REASON), NO_REFINEMENTS),
        ("discarded", unknown(), NO_REFINEMENTS),
        ("error-after-effect", unknown(), (false, false, Some(20_000), None)),
        ("error", Outcome::retry_after("lookup: reason", DELAY), (false, false, None, Some(false))),
    ] {
        let outcome = harness.perform(&build_call(operation));
        assert_eq!(outcome, expected_outcome, "{operation}");
        assert_eq!(call_exports(), expected_exports, "{operation}");
        let (has_failed, is_rejected, ..) = expected_exports;
        assert_eq!((outcome.is_failed(), outcome.is_rejected()), (has_failed, is_rejected));

        harness.perform(&build_call("unknown"));
        assert_eq!(call_exports(), NO_REFINEMENTS, "after {operation}");
    }
}

#[test]
fn resolve_reports_only_its_own_availability() {
    let harness = Harness::<ScriptedAdapter>::new(json!({}));
    for (operation, expected) in
        [("retry", Some(true)), ("error", Some(false)), ("unrefined", None)]
    {
        harness.perform(&build_call("rejected-delayed"));
        assert!(matches!(harness.resolve(&build_call(operation)), Resolution::Retry(_)));
        assert_eq!(call_exports(), (false, false, None, expected), "{operation}");
    }
}

#[test]
fn harness_returns_refinements_of_latest_call() {
    let harness = Harness::<ScriptedAdapter>::new(json!({}));
    harness.perform(&build_call("rejected-delayed"));
    let Refinements { is_rejected, retry_delay, .. } = harness.get_refinements();
    assert_eq!((is_rejected, retry_delay), (true, DELAY));
    harness.describe();
    assert_eq!(harness.get_refinements(), Refinements::default());
}
