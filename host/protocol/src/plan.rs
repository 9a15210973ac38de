//! Validates a request into a plan, which pins each step to one version of its participant.

use std::{collections::HashSet, fmt, time::Duration};

use minicbor::{Decode, Encode};

use crate::{
    Json, Mode, Phase, Request, Step, StepIndex, Timestamp, Trace, ValidationError, check_name,
    check_size, data_flow, dependencies, limits, request::check_list_limits,
};

/// A validated request with its dependency graph. It is the first record of the journal.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub request: Request,
    #[n(1)]
    pub caller: String,
    #[n(2)]
    pub created_at: Timestamp,
    #[n(3)]
    pub trace: Trace,
    /// The participant version of each step, by step index.
    #[n(4)]
    pub participants: Vec<PinnedParticipant>,
    /// For each step, the indexes of its direct dependencies.
    #[n(5)]
    pub dependencies: Vec<Vec<StepIndex>>,
    /// Every step index, each after those of its dependencies.
    #[n(6)]
    pub topological_order: Vec<StepIndex>,
    /// When the store was last found to have lost writes, as of `created_at`.
    #[n(7)]
    pub epoch: Option<Timestamp>,
    /// Set if the store may have lost a transaction with the same id: the earliest time at which
    /// that one can have begun.
    #[n(8)]
    pub lost_since: Option<Timestamp>,
}

/// The version and settings that a step's participant had when the transaction began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct PinnedParticipant {
    #[n(0)]
    pub version_id: VersionId,
    #[n(1)]
    pub idempotent: Idempotence,
    #[n(2)]
    pub policy: Policy,
    /// `Some(true)` if the adapter names lock keys. Trailing `None` fields take no bytes.
    #[n(3)]
    pub uses_locks: Option<bool>,
}

impl PinnedParticipant {
    /// How long an attempt of `phase` waits for the reply to a request that it has sent.
    ///
    /// Closing the connection does not stop the participant. So wherever a later "not applied"
    /// would be acted on, the attempt waits for `reply_timeout`.
    pub fn get_reply_timeout(&self, mode: Mode, phase: Phase) -> Duration {
        let is_vote = mode.is_voting() && phase == mode.action_phase();
        let tolerates_late_request = if is_vote {
            self.idempotent.blocks_late_action(phase)
        } else {
            self.idempotent.contains(phase)
        };
        let reply_timeout = self.policy.reply_timeout.filter(|_| !tolerates_late_request);
        reply_timeout.unwrap_or_default().max(self.policy.call_timeout)
    }
}

/// Identifies one version of a participant: one component with one set of settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct VersionId(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 16]);

impl fmt::Display for VersionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// The set of phases in which a repeated request has no further effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Idempotence(u8);

impl Idempotence {
    /// Whether a compensation that arrives first keeps a later `action` from having an effect.
    pub fn blocks_late_action(self, action: Phase) -> bool {
        self.contains(action) && self.contains(Phase::Compensate)
    }

    /// The phases that are idempotent in both this set and `other`.
    pub(crate) fn intersect(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether `phase` is idempotent.
    pub fn contains(self, phase: Phase) -> bool {
        self.0 & (1 << phase as u8) != 0
    }
}

impl FromIterator<Phase> for Idempotence {
    /// Marks each of `phases` as idempotent.
    fn from_iter<I: IntoIterator<Item = Phase>>(phases: I) -> Self {
        Self(phases.into_iter().fold(0, |bits, phase| bits | 1 << phase as u8))
    }
}

/// A participant's timeouts and retry settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Policy {
    #[n(0)]
    pub call_timeout: Duration,
    /// A request takes effect within this time or never.
    #[n(1)]
    pub settle: Duration,
    /// The delay after the first failure.
    #[n(2)]
    pub backoff: Duration,
    /// The number of consecutive failures that parks a step.
    #[n(3)]
    pub park_after: u32,
    /// See [`PinnedParticipant::get_reply_timeout`]. `None` means `call_timeout`.
    #[n(4)]
    pub reply_timeout: Option<Duration>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            call_timeout: Duration::from_secs(10),
            settle: Duration::from_secs(30),
            backoff: Duration::from_millis(100),
            park_after: 10,
            reply_timeout: None,
        }
    }
}

impl Plan {
    /// Validates `request` and, on success, moves its content into the plan. `pin_participant` is
    /// called for each well-formed step in order, and its errors must name a field of that step.
    pub fn new(
        request: &mut Request,
        caller: &str,
        created_at: Timestamp,
        trace: Trace,
        mut pin_participant: impl FnMut(&Step) -> Result<PinnedParticipant, ValidationError>,
    ) -> Result<Self, ValidationError> {
        check_request_fields(request)?;
        request.assign_default_step_names();
        let mut names = HashSet::with_capacity(request.steps.len());
        let mut participants = Vec::with_capacity(request.steps.len());
        for (index, step) in request.steps.iter().enumerate() {
            check_step(step).map_err(|error| error.in_step(index))?;
            if !names.insert(&step.name) {
                let problem = format!("an earlier step is named {:?} too; rename one", step.name);
                return Err(ValidationError::new("name", problem).in_step(index));
            }
            participants.push(pin_participant(step).map_err(|error| error.in_step(index))?);
        }
        let dependencies = dependencies::list_dependencies(&request.steps)?;
        let topological_order = dependencies::sort_topologically(&request.steps, &dependencies)?;
        data_flow::check_input(request)?;
        let request = std::mem::take(request);
        Ok(Self {
            request,
            caller: caller.into(),
            created_at,
            trace,
            participants,
            dependencies,
            topological_order,
            epoch: None,
            lost_since: None,
        })
    }

    /// Whether the adapter of some step names lock keys.
    pub fn has_adapter_locks(&self) -> bool {
        self.participants.iter().any(|participant| participant.uses_locks == Some(true))
    }

    /// The steps in request order. Step indexes refer to this slice.
    pub fn steps(&self) -> &[Step] {
        &self.request.steps
    }

    /// The index of every step, in request order.
    pub fn step_indexes(
        &self,
    ) -> impl DoubleEndedIterator<Item = StepIndex> + ExactSizeIterator + Clone + use<> {
        StepIndex::range(self.steps().len())
    }

    /// The index of the step called `name`, or `None` if there is none.
    pub fn find_step(&self, name: &str) -> Option<StepIndex> {
        self.steps().iter().position(|step| step.name == name).map(StepIndex::new)
    }

    /// The earliest time at which an attempt that the store lost can have been made.
    pub(crate) fn get_earliest_attempt_time(&self) -> Timestamp {
        self.lost_since.unwrap_or(self.created_at)
    }

    /// When the transaction aborts if it is still undecided. `None` for a job with no timeout.
    pub fn deadline(&self) -> Option<Timestamp> {
        let has_no_deadline = self.request.from_job && self.request.timeout_seconds.is_none();
        (!has_no_deadline)
            .then(|| self.created_at + Duration::from_secs(self.request.timeout_seconds().into()))
    }
}

/// Validates the step count, pivot count, timeout, list lengths and field sizes of `request`.
fn check_request_fields(request: &Request) -> Result<(), ValidationError> {
    if request.steps.is_empty() {
        return Err(ValidationError::new(
            "steps",
            "a transaction needs at least one step, or a `flow`",
        ));
    }
    if request.steps.len() > limits::MAX_STEPS {
        return Err(ValidationError::too_many_steps());
    }
    let mut pivots = request.steps.iter().enumerate().filter(|(_, step)| step.mode == Mode::Pivot);
    if let Some((index, _)) = pivots.nth(1) {
        let problem = "a transaction has at most one pivot; make the other a saga or deferred step";
        return Err(ValidationError::new("mode", problem).in_step(index));
    }
    if !(1..=limits::MAX_TIMEOUT_SECONDS).contains(&request.timeout_seconds()) {
        let problem = format!("use 1 to {}, or leave it out", limits::MAX_TIMEOUT_SECONDS);
        return Err(ValidationError::new("timeout_seconds", problem));
    }
    check_list_limits(request)?;
    check_size("input", request.input.as_ref().map(Json::as_str), limits::MAX_PAYLOAD_BYTES)?;
    check_size("description", request.description.as_deref(), limits::MAX_TEXT_BYTES)?;
    check_size("context", request.context.as_deref(), limits::MAX_TEXT_BYTES)
}

/// Validates the names, field sizes and `bind` targets of `step`.
fn check_step(step: &Step) -> Result<(), ValidationError> {
    let check_name_field =
        |field, name| check_name(name).map_err(|problem| ValidationError::new(field, problem));
    check_name_field("name", &step.name)?;
    check_name_field("participant", &step.participant)?;
    if !step.operation.is_empty() {
        check_name_field("operation", &step.operation)?;
    }
    step.after.iter().flatten().try_for_each(|name| check_name_field("after", name))?;
    check_size("input", Some(step.input.as_str()), limits::MAX_PAYLOAD_BYTES)?;
    check_size("resource_id", step.resource_id.as_deref(), limits::MAX_TEXT_BYTES)?;
    check_size("endpoint_url", step.endpoint_url.as_deref(), limits::MAX_TEXT_BYTES)?;
    data_flow::check_targets(step)
}
