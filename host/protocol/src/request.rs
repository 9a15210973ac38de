//! A caller's request. A resubmission under the same transaction id must have the same content.

use std::{collections::BTreeMap, fmt};

use minicbor::{Decode, Encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de};

use crate::{Json, TruncatedList, TruncatedMap, ValidationError, check_name, limits};

const DEFAULT_TIMEOUT_SECONDS: u32 = 60;

/// The content of a transaction as submitted, independent of the API's wire format.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Request {
    #[n(0)]
    pub steps: Vec<Step>,
    #[n(1)]
    pub commit: Option<CommitBy>,
    #[n(2)]
    pub timeout_seconds: Option<u32>,
    #[n(3)]
    pub description: Option<String>,
    /// The acting user.
    #[n(4)]
    pub context: Option<String>,
    #[n(5)]
    pub locks: Vec<String>,
    /// The name of the flow that supplies the steps, locks, commit mode and timeout.
    #[n(6)]
    pub flow: Option<String>,
    /// The flow's input.
    #[n(7)]
    pub input: Option<Json>,
    /// The request comes from a job table. No caller waits, so only its flow can set a deadline.
    #[n(8)]
    pub from_job: bool,
}

/// One operation on one participant.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Encode, Decode, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    #[n(0)]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    #[schemars(with = "Option<String>")]
    pub name: String,
    #[n(1)]
    pub participant: String,
    #[n(2)]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    #[schemars(with = "Option<Mode>")]
    pub mode: Mode,
    #[n(3)]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    #[schemars(with = "Option<String>")]
    pub operation: String,
    #[n(4)]
    #[serde(default, deserialize_with = "deserialize_nullable")]
    pub input: Json,
    #[n(5)]
    #[serde(default, deserialize_with = "deserialize_after")]
    #[schemars(with = "Option<Vec<String>>")]
    pub after: Option<Vec<String>>,
    /// Maps each JSON Pointer into this step's input to the pointer of the value to insert there.
    #[n(6)]
    #[serde(default, deserialize_with = "deserialize_bind")]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub bind: BTreeMap<String, String>,
    #[n(7)]
    pub when: Option<String>,
    #[n(8)]
    pub unless: Option<String>,
    #[n(9)]
    pub resource_id: Option<String>,
    #[n(10)]
    pub endpoint_url: Option<String>,
}

/// Which phases a step has, and whether it runs before or after the commit decision.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[cbor(index_only)]
pub enum Mode {
    #[default]
    #[n(0)]
    TwoPhase,
    #[n(1)]
    Saga,
    #[n(2)]
    Pivot,
    #[n(3)]
    Deferred,
}

/// One phase of a step.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
pub enum Phase {
    #[n(0)]
    Prepare,
    #[n(1)]
    Commit,
    #[n(2)]
    Compensate,
}

/// Whether a prepared transaction commits automatically or waits for its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cbor(index_only)]
pub enum CommitBy {
    #[n(0)]
    Auto,
    #[n(1)]
    Manual,
}

impl Mode {
    /// The step's first phase: the one whose output others may use.
    pub fn action_phase(self) -> Phase {
        match self {
            Self::TwoPhase => Phase::Prepare,
            Self::Saga | Self::Pivot | Self::Deferred => Phase::Commit,
        }
    }

    /// Every phase that a step in this mode can have, starting with its action.
    pub fn get_phases(self) -> &'static [Phase] {
        match self {
            Self::TwoPhase => &[Phase::Prepare, Phase::Commit, Phase::Compensate],
            Self::Saga => &[Phase::Commit, Phase::Compensate],
            Self::Pivot | Self::Deferred => &[Phase::Commit],
        }
    }

    /// Whether the step's action runs before the decision and can be compensated.
    pub fn is_voting(self) -> bool {
        matches!(self, Self::TwoPhase | Self::Saga)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Phase {
    /// The phase's name in the API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Prepare => "prepare",
            Self::Commit => "commit",
            Self::Compensate => "compensate",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Request {
    /// The commit mode. It defaults to `Manual` if any step is two-phase, and otherwise to `Auto`.
    pub fn commit_by(&self) -> CommitBy {
        self.commit.unwrap_or_else(|| {
            let has_two_phase_step = self.steps.iter().any(|step| step.mode == Mode::TwoPhase);
            if has_two_phase_step { CommitBy::Manual } else { CommitBy::Auto }
        })
    }

    /// The requested timeout, or the default of 60 seconds.
    pub fn timeout_seconds(&self) -> u32 {
        self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS)
    }

    /// Checks that the request either defines its own steps or names a flow, but not both.
    pub fn check_form(&self) -> Result<(), ValidationError> {
        let flow_fields = [
            ("steps", !self.steps.is_empty()),
            ("locks", !self.locks.is_empty()),
            ("commit", self.commit.is_some()),
            ("timeout_seconds", self.timeout_seconds.is_some()),
        ];
        match (&self.flow, flow_fields.iter().find(|(_, is_set)| *is_set)) {
            (Some(_), Some((field, _))) => {
                Err(ValidationError::new(*field, "the flow sets this; leave it out"))
            }
            (Some(name), None) => {
                check_name(name).map_err(|problem| ValidationError::new("flow", problem))
            }
            (None, _) if self.input.is_some() => Err(ValidationError::new(
                "input",
                "a top-level input is only for a flow; name one, or give each step its input",
            )),
            (None, _) => check_list_limits(self),
        }
    }

    /// Names each unnamed step `step-N`, where N is its position from 1.
    pub(crate) fn assign_default_step_names(&mut self) {
        for (index, step) in self.steps.iter_mut().enumerate() {
            if step.name.is_empty() {
                step.name = format!("step-{}", index + 1);
            }
        }
    }

    /// Whether this request and `other` are equal apart from formatting and explicit defaults.
    pub fn has_same_content(&self, other: &Self) -> bool {
        self == other || self.canonicalize() == other.canonicalize()
    }

    /// Returns a normal form that is equal for all requests with [`Self::has_same_content`].
    pub fn canonicalize(&self) -> Self {
        // Ignore the fields that the flow supplies: it may have been edited between submissions.
        if self.flow.is_some() {
            return Self {
                flow: self.flow.clone(),
                input: Some(self.input.clone().unwrap_or_default().canonicalize()),
                description: self.description.clone(),
                context: self.context.clone(),
                ..Self::default()
            };
        }
        let mut normalized = Self {
            commit: Some(self.commit_by()),
            timeout_seconds: Some(self.timeout_seconds()),
            ..self.clone()
        };
        normalized.assign_default_step_names();
        normalized.locks.sort_unstable();
        normalized.locks.dedup();
        for step in &mut normalized.steps {
            // A stored step can have a `null` input, which a repeat of its request parses as `{}`.
            let is_null = step.input.as_str() == "null";
            step.input = if is_null { Json::default() } else { step.input.canonicalize() };
        }
        normalized
    }
}

/// Reads `null` as the field's default, as if it were left out.
pub fn deserialize_nullable<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: de::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Reads a step's `after`, keeping at most one name past the limit.
fn deserialize_after<'de, D: de::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Option::<TruncatedList<{ limits::MAX_STEPS }>>::deserialize(deserializer)?
        .map(|names| names.0))
}

/// Reads a step's `bind`, keeping at most one member past the limit.
fn deserialize_bind<'de, D: de::Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    let bindings =
        Option::<TruncatedMap<String, { limits::MAX_BINDINGS }>>::deserialize(deserializer)?;
    Ok(bindings.map(|bindings| bindings.0).unwrap_or_default())
}

/// Reads a step list or `null`, and fails at the first step past the limit.
pub fn deserialize_bounded_steps<'de, D: de::Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Step>, D::Error> {
    struct StepsVisitor;

    impl<'de> de::Visitor<'de> for StepsVisitor {
        type Value = Vec<Step>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of steps")
        }

        /// Treats `null` as an empty list of steps.
        fn visit_unit<E: de::Error>(self) -> Result<Vec<Step>, E> {
            Ok(Vec::new())
        }

        /// Collects the steps, and fails as soon as there are more than `MAX_STEPS`.
        fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<Vec<Step>, A::Error> {
            let mut steps = Vec::new();
            while let Some(step) = seq.next_element()? {
                if steps.len() == limits::MAX_STEPS {
                    return Err(de::Error::custom(ValidationError::too_many_steps().problem));
                }
                steps.push(step);
            }
            Ok(steps)
        }
    }

    deserializer.deserialize_any(StepsVisitor)
}

/// Checks the limits of `locks`, `after` and `bind` in `request`. Short items take many times their
/// size in memory, so this runs before the request waits for anything.
pub(crate) fn check_list_limits(request: &Request) -> Result<(), ValidationError> {
    let has_valid_length = |key: &String| (1..=limits::MAX_LOCK_KEY_BYTES).contains(&key.len());
    if request.locks.len() > limits::MAX_LOCKS || !request.locks.iter().all(has_valid_length) {
        return Err(ValidationError::locks_out_of_range());
    }
    for (index, step) in request.steps.iter().enumerate() {
        if step.after.as_ref().is_some_and(|after| after.len() > limits::MAX_STEPS) {
            return Err(ValidationError::too_many_dependencies().in_step(index));
        }
        if step.bind.len() > limits::MAX_BINDINGS {
            return Err(ValidationError::too_many_bindings().in_step(index));
        }
    }
    Ok(())
}
