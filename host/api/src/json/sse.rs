//! Encodes a live event stream as server-sent events.

use std::convert::Infallible;

use assent_protocol::TransactionEvent;
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{Event, KeepAlive},
};
use futures_util::{StreamExt, stream};
use schemars::SchemaGenerator;
use serde_json::{Value, json};

use super::{
    reply::{self, DocumentedResponse},
    routes::RequestContext,
};
use crate::{
    error::Result,
    methods::{WatchQuery, WatchStream},
};

/// Handles `GET /v1/events`. A `Last-Event-ID` of the watched transaction overrides `after`.
pub(super) async fn stream_server_sent_events(
    RequestContext { api, caller, headers, mut query, .. }: RequestContext<WatchQuery>,
) -> Result<WatchStream> {
    let last_event_id =
        headers.get("last-event-id").and_then(|id| id.to_str().ok()?.split_once('/'));
    if let Some((_, sequence)) = last_event_id.filter(|(id, _)| *id == query.transaction_id) {
        query.after = sequence.parse().unwrap_or(query.after);
    }
    api.watches.watch_events(caller, headers, query).await
}

impl IntoResponse for WatchStream {
    /// Streams the events as server-sent events, with keep-alives. An error is an `error` event.
    fn into_response(self) -> Response {
        let events = self.0.map(|event| match event {
            Ok(json) => Event::default().id(TransactionEvent::extract_id(&json)).data(json),
            Err(error) => {
                Event::default().event("error").data(json!(error.into_body()).to_string())
            }
        });
        // Send a comment first, because a proxy may buffer the headers until the body starts.
        let events = stream::iter([Event::default().comment("watching")]).chain(events);
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
    }
}

impl DocumentedResponse for WatchStream {
    /// Describes the event stream for OpenAPI, and adds `TransactionEvent` to `schemas`.
    fn describe_responses(schemas: &mut SchemaGenerator) -> Value {
        schemas.subschema_for::<TransactionEvent>();
        let description =
            "The `data` of each event is a TransactionEvent, or that of an `error` an ErrorBody.";
        json!({ "200": reply::describe_response(description, "text/event-stream", json!({ "type": "string" })) })
    }
}
