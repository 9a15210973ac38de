//! The responses of JSON routes, and their descriptions in the OpenAPI document.

use std::convert::Infallible;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value, json};

use crate::view::TransactionView;

/// The total size of payloads from which a transaction's response is streamed.
const STREAMING_THRESHOLD_BYTES: usize = 256 << 10;

/// A handler's response type, which can describe itself for the OpenAPI document.
pub(crate) trait DocumentedResponse: IntoResponse {
    /// Returns the OpenAPI Responses Object, and adds the types that it refers to to `schemas`.
    fn describe_responses(schemas: &mut SchemaGenerator) -> Value;
}

/// A 200 response whose body is `T` as JSON, followed by a newline.
pub(crate) struct Reply<T>(pub T);

impl<T: Serialize> IntoResponse for Reply<T> {
    /// Sends the value as JSON, followed by a newline.
    fn into_response(self) -> Response {
        let mut body = serialize_with_prefix(b"", &self.0);
        body.push(b'\n');
        create_response(body.into())
    }
}

impl<T: Serialize + JsonSchema> DocumentedResponse for Reply<T> {
    /// Describes the 200 response for OpenAPI, as JSON with the schema of `T`.
    fn describe_responses(schemas: &mut SchemaGenerator) -> Value {
        json!({ "200": describe_response("OK", "application/json", schemas.subschema_for::<T>()) })
    }
}

/// Returns an OpenAPI Response Object whose content has `media_type` and `schema`.
pub(crate) fn describe_response(
    description: &str,
    media_type: &str,
    schema: impl serde::Serialize,
) -> Value {
    json!({ "description": description, "content": { media_type: { "schema": schema } } })
}

impl IntoResponse for TransactionView {
    /// A large view is serialized one step at a time, as the client reads it.
    fn into_response(mut self) -> Response {
        let payloads =
            self.steps.iter().flat_map(|step| [&step.input, &step.output, &step.commit_output]);
        if payloads.flatten().map(|json| json.as_str().len()).sum::<usize>()
            < STREAMING_THRESHOLD_BYTES
        {
            return Reply(self).into_response();
        }
        let steps = std::mem::take(&mut self.steps);
        let history = self.history.take();
        let mut head = serialize_with_prefix(b"", &self);
        assert!(head.ends_with(b"[]}"), "`steps` is the last member that is left");
        head.truncate(head.len() - b"]}".len());
        let steps = steps.into_iter().enumerate();
        let steps = steps
            .map(|(index, step)| serialize_with_prefix(if index == 0 { b"" } else { b"," }, &step));
        let history =
            history.into_iter().map(|history| serialize_with_prefix(br#","history":"#, &history));
        let chunks = [head].into_iter().chain(steps).chain([b"]".into()]).chain(history);
        let chunks = stream::iter(chunks.chain([b"}\n".into()]).map(Ok::<_, Infallible>));
        create_response(Body::from_stream(chunks))
    }
}

impl DocumentedResponse for TransactionView {
    /// Describes the 200 response for OpenAPI, as the view in JSON.
    fn describe_responses(schemas: &mut SchemaGenerator) -> Value {
        Reply::<Self>::describe_responses(schemas)
    }
}

/// Returns `prefix` followed by `value` as JSON.
fn serialize_with_prefix(prefix: &[u8], value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(1024);
    bytes.extend_from_slice(prefix);
    serde_json::to_writer(&mut bytes, value).expect("views have only string keys");
    bytes
}

/// Returns a 200 response with the body `json` and the JSON content type.
fn create_response(json: Body) -> Response {
    let mut json_response = Response::new(json);
    *json_response.headers_mut() = HeaderMap::with_capacity(10);
    json_response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    json_response
}
