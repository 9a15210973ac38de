//! The external form of a state change, as event sinks and watchers receive it.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{EventType, ParkReason, State, StateChange, Timestamp, Transaction};

/// One change of one transaction's state.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TransactionEvent<'a> {
    /// The transaction's id, a slash and `sequence`. A redelivered event has the same id.
    pub id: String,
    /// The version of this event format.
    #[schemars(range(min = 1, max = 1))]
    pub version: u32,
    pub event_type: EventType,
    pub timestamp: Timestamp,
    pub transaction_id: Cow<'a, str>,
    /// Counts the transaction's events from 1, with no gaps.
    #[schemars(range(min = 1))]
    pub sequence: u32,
    /// The transaction's state after the change.
    pub state: State,
    /// The participant's name, in a participant event.
    pub participant_id: Option<Cow<'a, str>>,
    pub details: EventDetails<'a>,
}

/// Further information about an event.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventDetails<'a> {
    pub caller: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked_reason: Option<ParkReason>,
    /// The transaction aborted after some step had, or may have had, an effect.
    pub compensation_required: bool,
}

impl StateChange {
    /// Builds the published event, with the id and names from `transaction`.
    pub fn to_event(self, transaction: &Transaction) -> TransactionEvent<'_> {
        let Transaction { id, plan, .. } = transaction;
        let step = self.step.map(|index| &plan.steps()[index]);
        TransactionEvent {
            id: format!("{id}/{}", self.sequence),
            version: 1,
            event_type: self.event_type,
            timestamp: self.at,
            transaction_id: id.as_str().into(),
            sequence: self.sequence,
            state: self.state,
            participant_id: step.map(|step| step.participant.as_str().into()),
            details: EventDetails {
                caller: plan.caller.as_str().into(),
                flow: plan.request.flow.as_deref().map(Into::into),
                step: step.map(|step| step.name.as_str().into()),
                parked_reason: self.park_reason,
                compensation_required: self.compensation_required,
            },
        }
    }
}

impl TransactionEvent<'_> {
    /// Returns the `id` member of the serialized event `json`, or `""` if it has none.
    pub fn extract_id(json: &str) -> &str {
        /// An id never contains an escape, so it can be borrowed.
        #[derive(Deserialize)]
        struct Header<'a> {
            id: &'a str,
        }

        serde_json::from_str::<Header>(json).map_or("", |header| header.id)
    }
}
