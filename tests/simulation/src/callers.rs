//! Simulated services that create and decide random transactions, with retries and races.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc, time::Duration};

use assent_config::CallerGrants;
use assent_engine::{Caller, Engine, Error, NewTransaction, Snapshot};
use assent_protocol::{
    CommitBy, Conflict, Json, Mode, PinnedParticipant, Plan, Request, Step, Timestamp, Trace,
    TransactionId,
};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    participants::{OPERATIONS, PARTICIPANT_NAMES},
    rng::{choose_random, random_bool, random_millis, random_number},
    world::World,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// Included in every input, to check that trailing zeros are preserved.
pub const AMOUNT: &str = "10.10";

/// A definite response to a caller about the transaction `id`.
pub struct Acknowledgement {
    pub id: TransactionId,
    pub response: CallerResponse,
}

/// What a caller was told. `description` distinguishes competing requests for one id.
pub enum CallerResponse {
    /// `requested_at` and `answered_at` are the event log positions of the first request and reply.
    Created {
        description: Option<String>,
        requested_at: usize,
        answered_at: usize,
    },
    IdTaken {
        description: Option<String>,
    },
    Decision {
        is_commit: bool,
        is_granted: bool,
    },
}

/// A caller that may use every participant and lock, but cannot decide a lost decision.
fn create_service_caller() -> Caller {
    let participants = PARTICIPANT_NAMES.map(String::from).into();
    Caller::new(
        "service",
        CallerGrants { participants, locks: vec![String::new()], ..Default::default() },
    )
}

/// A random step for position `index`, which may depend on earlier steps.
fn generate_step(index: usize) -> Step {
    let choose_earlier_step = |probability| {
        (index > 0 && random_bool(probability))
            .then(|| format!("step-{}", random_number(1..index + 1)))
    };
    Step {
        participant: choose_random(&PARTICIPANT_NAMES).into(),
        mode: choose_random(&[Mode::TwoPhase, Mode::Saga, Mode::Saga, Mode::Pivot, Mode::Deferred]),
        operation: if random_bool(0.3) { "pcu" } else { choose_random(&OPERATIONS) }.into(),
        input: Json::parse(format!(r#"{{"amount":{AMOUNT},"go":{}}}"#, random_bool(0.5))).unwrap(),
        after: choose_earlier_step(0.3).map(|name| vec![name]),
        when: choose_earlier_step(0.15).map(|name| format!("/steps/{name}/output/go")),
        bind: Iterator::collect(
            choose_earlier_step(0.15)
                .into_iter()
                .map(|name| ("/b".into(), format!("/steps/{name}/output/go"))),
        ),
        ..Step::default()
    }
}

/// A random request that passes validation.
fn generate_request() -> Request {
    loop {
        let request = Request {
            steps: (0..random_number(1..6)).map(generate_step).collect(),
            commit: Some(choose_random(&[CommitBy::Auto, CommitBy::Manual])),
            timeout_seconds: Some(random_number(1..8) as u32),
            locks: ["x", "y"].into_iter().filter(|_| random_bool(0.25)).map(Into::into).collect(),
            ..Request::default()
        };
        let pin_participant = |_: &Step| Ok(PinnedParticipant::default());
        if Plan::new(&mut request.clone(), "", Timestamp(0), Trace::default(), pin_participant)
            .is_ok()
        {
            return request;
        }
    }
}

/// The services that create and decide the transactions of one world.
pub struct Callers<'a> {
    world: &'a World,
    /// The request that callers send for each transaction id.
    requests: Mutex<BTreeMap<String, Request>>,
    /// Every definite response so far, in order.
    pub acknowledged: Mutex<Vec<Acknowledgement>>,
}

impl<'a> Callers<'a> {
    /// Creates callers that have sent nothing to `world` yet.
    pub fn new(world: &'a World) -> Self {
        Self { world, requests: Mutex::default(), acknowledged: Mutex::default() }
    }

    /// Runs up to three concurrent callers that create, and usually decide, the transaction `id`.
    pub async fn run_transaction(&self, id: &TransactionId) {
        let mut request = generate_request();
        let first_requested_at = OnceCell::new();
        // A lock cycle among decided transactions, which a restore can cause, needs manual repair.
        let lockable = request.steps.iter_mut().filter(|step| step.mode != Mode::Deferred);
        for step in lockable.filter(|_| !self.world.schedule().loses_writes() && random_bool(0.3)) {
            step.resource_id = Some(choose_random(&["k", "l"]).into());
        }
        self.requests.lock().insert(id.to_string(), request.clone());
        // After a loss, a caller's rollback can undo a commit that the same caller was shown.
        let may_roll_back = !self.world.schedule().loses_writes();
        sleep(self.world.schedule().choose_delay()).await;
        let callers = (0..choose_random(&[1, 1, 2, 3])).map(async |caller| {
            let description = (caller > 0 && may_roll_back && random_bool(0.5))
                .then(|| "a competing request".into());
            sleep(random_millis(0..choose_random(&[2, 500]))).await;
            // Tokio wakes the waiters of one transaction in an order that the seed does not fix.
            let wait = if caller == 0 { random_millis(0..300) } else { Duration::ZERO };
            let requested_at = self
                .world
                .log_event(format_args!("{id} is requested: {:?}", summarize_request(&request)));
            // The request of a caller that gave up may be the one that was stored.
            let requested_at = *first_requested_at.get_or_init(|| requested_at);
            if self
                .create_until_answered(
                    id,
                    Request { description, ..request.clone() },
                    requested_at,
                    wait,
                )
                .await
                && random_bool(0.8)
            {
                sleep(random_millis(0..choose_random(&[50, 1000]))).await;
                self.decide_until_answered(id, !may_roll_back || random_bool(0.8), wait).await;
            }
        });
        join_all(callers).await;
    }

    /// Sends the request of `id` again, as its caller does after the store has lost writes.
    pub async fn repeat_request(&self, id: &TransactionId) {
        let request = self.requests.lock()[id.as_str()].clone();
        while !self.create_until_answered(id, request.clone(), 0, Duration::ZERO).await {}
    }

    /// Creates `id` from `request`, retrying until a node answers, with `wait` as the API's wait.
    /// Returns `false` if a different request has that id, or the caller randomly gives up.
    async fn create_until_answered(
        &self,
        id: &TransactionId,
        request: Request,
        requested_at: usize,
        wait: Duration,
    ) -> bool {
        let service = create_service_caller();
        let description = request.description.clone();
        loop {
            let creation =
                NewTransaction { id: Some(id.clone()), request: request.clone(), trace: None };
            let send = async |engine: Arc<Engine>| {
                engine.requests().create(&service, creation, wait).await
            };
            let (response, is_own) = match self
                .record_snapshot(self.world.cluster.send_request(REQUEST_TIMEOUT, send).await)
            {
                Some(Ok(())) => {
                    let answered_at = self.world.log_event(format_args!("{id} is acknowledged"));
                    (CallerResponse::Created { description, requested_at, answered_at }, true)
                }
                Some(Err(Error::IdTaken(_))) => (CallerResponse::IdTaken { description }, false),
                Some(Err(Error::Invalid(error))) => panic!("{id} is refused: {error}"),
                // Some callers give up, and their transaction may or may not exist.
                _ if random_bool(0.03) => return false,
                _ => {
                    sleep(random_millis(10..200)).await;
                    continue;
                }
            };
            self.acknowledged.lock().push(Acknowledgement { id: id.clone(), response });
            return is_own;
        }
    }

    /// Requests a commit of `id` if `is_commit`, or else a rollback, retrying until a node answers.
    async fn decide_until_answered(&self, id: &TransactionId, is_commit: bool, wait: Duration) {
        loop {
            let request = self.world.cluster.send_request(REQUEST_TIMEOUT, |engine| async move {
                engine
                    .requests()
                    .request_decision(&create_service_caller(), id, is_commit, wait)
                    .await
            });
            let is_granted = match self.record_snapshot(request.await) {
                Some(Ok(())) => true,
                Some(Err(Error::Conflict(Conflict::Decided(_)))) => false,
                Some(Err(Error::Conflict(_))) => return,
                Some(Err(Error::NotFound(_))) if self.world.schedule().loses_writes() => {
                    return;
                }
                Some(Err(Error::NotFound(_))) => panic!("{id} was acknowledged, and is not found"),
                _ => {
                    sleep(random_millis(10..200)).await;
                    continue;
                }
            };
            self.world.log_event(format_args!(
                "{id} is asked to commit: {is_commit}; granted: {is_granted}"
            ));
            let response = CallerResponse::Decision { is_commit, is_granted };
            return self.acknowledged.lock().push(Acknowledgement { id: id.clone(), response });
        }
    }

    /// Saves the snapshot in `response` for the audit, and returns `response` without it.
    fn record_snapshot(
        &self,
        response: Option<Result<Snapshot, Error>>,
    ) -> Option<Result<(), Error>> {
        Some(response?.map(|snapshot| self.world.observed_snapshots.lock().push(snapshot)))
    }
}

/// The steps and lock keys of `request`, for the event log.
fn summarize_request(request: &Request) -> (Vec<String>, &[String]) {
    let format_step = |definition: &Step| {
        format!("{} {} {}", definition.participant, definition.mode, definition.operation)
    };
    (request.steps.iter().map(format_step).collect(), &request.locks)
}
