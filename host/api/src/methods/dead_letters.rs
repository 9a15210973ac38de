//! The operator methods for events that a sink has rejected.

use std::sync::Arc;

use assent_engine::{Caller, Engine};
use assent_protocol::{ValidationError, check_name, format_unknown_name};
use assent_store::Store;
use serde_json::json;

use crate::{
    error::Result,
    operator::{
        DeadLetter, EventsRequest, EventsResponse, ListDeadLettersRequest, ListDeadLettersResponse,
    },
};

/// Whether the config still has a sink.
#[derive(PartialEq)]
enum SinkStatus {
    Configured,
    /// The config no longer has the sink, but the outbox has events for it.
    Removed,
}

/// The methods that list, replay and discard dead letters.
pub(crate) struct DeadLetterMethods {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
}

impl DeadLetterMethods {
    /// Lists the oldest events that the sink in `request` has rejected.
    pub async fn list_dead_letters(
        &self,
        _: &Caller,
        request: ListDeadLettersRequest,
    ) -> Result<ListDeadLettersResponse> {
        self.check_sink(&request.sink).await?;
        let letters = self.store.outbox().list_dead_letters(&request.sink).await?.into_iter();
        let letters = letters.map(|row| DeadLetter { event_json: row.lines, why: row.reason });
        Ok(ListDeadLettersResponse { letters: letters.collect() })
    }

    /// Queues the dead letters of `sink` for delivery again, and returns their count.
    pub async fn replay_events(
        &self,
        caller: &Caller,
        EventsRequest { sink, reason }: EventsRequest,
    ) -> Result<EventsResponse> {
        self.engine.node().require_changeable_store()?;
        self.check_sink(&sink).await?;
        self.engine
            .audit_log()
            .audit_operator_action(caller, "events_replayed", &reason, json!({ "sink": sink }))
            .await?;
        Ok(EventsResponse { events: self.store.outbox().replay_dead_letters(&sink).await? })
    }

    /// Deletes the dead letters of `sink`, or all its events if it is no longer configured. Returns
    /// the number deleted.
    pub async fn discard_events(
        &self,
        caller: &Caller,
        EventsRequest { sink, reason }: EventsRequest,
    ) -> Result<EventsResponse> {
        self.engine.node().require_changeable_store()?;
        let is_removed = self.check_sink(&sink).await? == SinkStatus::Removed;
        self.engine
            .audit_log()
            .audit_operator_action(caller, "events_discarded", &reason, json!({ "sink": sink }))
            .await?;
        Ok(EventsResponse { events: self.store.outbox().discard_events(&sink, is_removed).await? })
    }

    /// Returns whether sink `name` is configured. Fails if it is not and has no stored events.
    async fn check_sink(&self, name: &str) -> Result<SinkStatus> {
        check_name(name).map_err(|problem| ValidationError::new("sink", problem))?;
        let deployment = self.engine.registry().current();
        let is_configured = deployment.sinks.contains_key(name);
        if !is_configured && !self.store.outbox().list_sink_backlogs().await?.contains_key(name) {
            return Err(
                ValidationError::new("sink", format_unknown_name(name, &deployment.sinks)).into()
            );
        }
        Ok(if is_configured { SinkStatus::Configured } else { SinkStatus::Removed })
    }
}
