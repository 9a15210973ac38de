//! The routes for orchestrators and monitoring: probes, `/health` and `/metrics`.

use assent_access::Operation;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header::CONTENT_TYPE};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    reply::{self, DocumentedResponse, Reply},
    routes::{RequestContext, Routes},
};
use crate::{
    error::Result,
    operator::{GetHealthRequest, Health},
};

/// Accepts any query, because probes and scrapers add parameters of their own.
#[derive(Deserialize, JsonSchema)]
struct IgnoredQuery {}

/// The body of a successful probe.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Fine")]
struct ProbeResponse {
    status: &'static str,
}

/// Metrics in the OpenMetrics text format.
struct MetricsResponse(String);

/// Adds the probe, health and metrics routes to `routes`.
pub(crate) fn add_routes(routes: &mut Routes) {
    // These two always succeed, because the port is served only once the node has its lease.
    routes.add_route(Operation::Live, "GET /live", respond_ok);
    routes.add_route(Operation::Startup, "GET /startup", respond_ok);
    routes.add_route(
        Operation::Ready,
        "GET /ready",
        |context: RequestContext<IgnoredQuery>| async {
            context.api.engine.node().check_ready()?;
            respond_ok(context).await
        },
    );
    routes.add_route(
        Operation::GetHealth,
        "GET /health",
        |RequestContext { api, caller, query, .. }: RequestContext<GetHealthRequest>| async move {
            api.health.get_health(&caller, query).await
        },
    );
    routes.add_route(
        Operation::GetMetrics,
        "GET /metrics",
        |RequestContext { api, .. }: RequestContext<IgnoredQuery>| async move {
            Ok(MetricsResponse(api.health.render_metrics().await))
        },
    );
}

/// Answers a probe with `{"status": "ok"}`.
async fn respond_ok(_: RequestContext<IgnoredQuery>) -> Result<Reply<ProbeResponse>> {
    Ok(Reply(ProbeResponse { status: "ok" }))
}

impl IntoResponse for Health {
    /// Sends the report as JSON, with status 503 if the node is down and 200 otherwise.
    fn into_response(self) -> Response {
        let status =
            if self.status == "down" { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        (status, Reply(self)).into_response()
    }
}

impl DocumentedResponse for Health {
    /// Describes the 200 and 503 responses for OpenAPI. Both have the same schema.
    fn describe_responses(schemas: &mut SchemaGenerator) -> Value {
        let mut responses = Reply::<Self>::describe_responses(schemas);
        responses["503"] =
            reply::describe_response("Down", "application/json", schemas.subschema_for::<Self>());
        responses
    }
}

const OPEN_METRICS_CONTENT_TYPE: &str =
    "application/openmetrics-text; version=1.0.0; charset=utf-8";

impl IntoResponse for MetricsResponse {
    /// Sends the metrics with the OpenMetrics content type.
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, OPEN_METRICS_CONTENT_TYPE)], self.0).into_response()
    }
}

impl DocumentedResponse for MetricsResponse {
    /// Describes the 200 response for OpenAPI, as OpenMetrics text.
    fn describe_responses(_: &mut SchemaGenerator) -> Value {
        json!({ "200": reply::describe_response("OK", OPEN_METRICS_CONTENT_TYPE, json!({ "type": "string" })) })
    }
}
