//! Tests of the state machine, and their shared helpers.

mod data;
mod long_plans;
mod model;
mod random_faults;
mod reconciliation;
mod requests;
mod scenarios;

use serde_json::{Value, json};

use crate::{ledger::Ledger, *};

const PHASES: [Phase; 3] = [Phase::Prepare, Phase::Commit, Phase::Compensate];

/// An adapter error with an empty message.
fn build_reason() -> Reason {
    Reason::new(ErrorCode::Adapter, "")
}

/// Parses `json`, and panics if it is malformed.
fn parse_json(json: &str) -> Json {
    Json::parse(json.into()).unwrap()
}

/// Builds a request from the JSON array `steps`. Each step's participant defaults to `p`.
fn build_request(steps: Value) -> Request {
    let parse_step = |step: &Value| {
        let mut step = step.clone();
        step.as_object_mut().unwrap().entry("participant").or_insert(json!("p"));
        serde_json::from_str(&step.to_string()).unwrap()
    };
    Request {
        steps: steps.as_array().unwrap().iter().map(parse_step).collect(),
        ..Request::default()
    }
}

/// Validates `request`. A step is idempotent in every phase if its operation is `idempotent`.
fn build_plan(mut request: Request) -> Result<Plan, ValidationError> {
    let pin_participant = |step: &Step| {
        let idempotent = PHASES.into_iter().filter(|_| step.operation == "idempotent").collect();
        Ok(PinnedParticipant { idempotent, ..PinnedParticipant::default() })
    };
    Plan::new(&mut request, "caller", Timestamp(0), Trace::default(), pin_participant)
}

/// Creates the transaction `t` from `request`, which must be valid.
fn build_transaction(request: Request) -> Transaction {
    Transaction::new(TransactionId::parse("t", "id").unwrap(), build_plan(request).unwrap().into())
}
