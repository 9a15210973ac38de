//! Builds the request that performs a phase, and the status request that resolves it.

use assent_adapter::http::Request;
use assent_adapter::{Call, Error, Result, encode};

use crate::dtm;
use crate::settings::{Body, Dialect, Method, Route, Settings};

/// The headers that describe a call, which the settings may not replace.
pub const CALL_HEADERS: [&str; 6] = [
    "assent-transaction",
    "assent-step",
    "idempotency-key",
    "traceparent",
    "assent-resource",
    "assent-context",
];

/// Builds the request that performs `call` on `route`. Refuses if a required value is missing.
pub fn build_phase_request(settings: &Settings, route: Route, call: &Call) -> Result<Request> {
    let path = match route.path() {
        Some(template) => template.expand(call)?,
        None => build_default_path(call)?,
    };
    // A phase has an effect whatever its method, so a GET whose reply is lost is unknown too.
    let request =
        Request::new(route.method().name(), build_url(settings, call, &path)).has_effect(true);
    let request = match (route.body(), &call.output) {
        (Body::Input, _) => request.json(&call.input),
        (Body::Output, Some(output)) => request.json(output),
        (Body::Output, None) => return Err(Error::refused("the step has no output to send")),
        (Body::None, _) => request,
    };
    // An intermediate cache would answer without the participant acting.
    let request = match route.method() {
        Method::Get => request.header("cache-control", "no-cache"),
        _ => request,
    };
    let request = match settings.dialect {
        Dialect::Assent => request,
        Dialect::Dtm => dtm::add_branch_query(request, call),
    };
    Ok(with_headers(request, settings, call))
}

/// Builds the GET that asks whether `call` took effect.
pub fn build_status_request(settings: &Settings, route: Route, call: &Call) -> Result<Request> {
    let path = match route.status_path() {
        Some(template) => template.expand(call)?,
        None => build_default_path(call)? + "/status",
    };
    // A stale "not applied" from an intermediate cache would cause a second action.
    let request =
        Request::get(build_url(settings, call, &path)).header("cache-control", "no-cache");
    Ok(with_headers(request, settings, call))
}

/// Returns `/{operation}/{phase}`, or `/{phase}` if `call` names no operation.
fn build_default_path(call: &Call) -> Result<String> {
    Ok(match call.operation.as_str() {
        "" => ["/", call.phase.name()].concat(),
        operation => ["/", &encode::segment(operation)?, "/", call.phase.name()].concat(),
    })
}

/// Appends `path` to the endpoint of `call`, or else to `settings.url`. Both may have a query.
fn build_url(settings: &Settings, call: &Call, path: &str) -> String {
    let base = call.endpoint_url.as_deref().unwrap_or(&settings.url);
    let base = base.split_once('#').map_or(base, |(before, _)| before);
    let (base, base_query) = base.split_once('?').unwrap_or((base, ""));
    let base = if path.starts_with('/') { base.trim_end_matches('/') } else { base };
    let separator = match base_query {
        "" => "",
        _ if path.contains('?') => "&",
        _ => "?",
    };
    [base, path, separator, base_query].concat()
}

/// Adds the configured headers and the `CALL_HEADERS` of `call` to `request`.
fn with_headers(mut request: Request, settings: &Settings, call: &Call) -> Request {
    for (name, value) in &settings.headers {
        request = request.header(name, value);
    }
    let values = [
        Some(call.transaction.clone()),
        Some(call.step.clone()),
        Some(call.idempotency_key.clone()),
        Some(call.traceparent.clone()),
        call.resource_id.as_deref().map(encode::header_value),
        call.context.as_deref().map(encode::header_value),
    ];
    for (name, value) in CALL_HEADERS.into_iter().zip(values) {
        if let Some(value) = value {
            request = request.header(name, value);
        }
    }
    request
}
