//! Adds each JSON route to both the router and the OpenAPI document, from its handler's types.

use std::sync::Arc;

use assent_access::Operation;
use assent_common::text::strip_bom_bytes;
use assent_engine::Caller;
use assent_protocol::ValidationError;
use axum::{
    Router,
    extract::{FromRequestParts, Path, Query, Request, State},
    routing::on,
};
use http::{HeaderMap, Method};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    openapi::OpenApiDocument,
    reply::{DocumentedResponse, Reply},
};
use crate::{
    Service,
    error::{ApiError, Code, Result},
    pipeline::AdmittedRequest,
};

/// The JSON routes added so far, with their OpenAPI description.
#[derive(Default)]
pub(crate) struct Routes {
    router: Router<Arc<Service>>,
    document: OpenApiDocument,
}

/// The input of a handler: an admitted request with parsed query `Q` and body `B`.
pub(crate) struct RequestContext<Q = Empty, B = Empty> {
    pub api: Arc<Service>,
    pub caller: Arc<Caller>,
    pub headers: HeaderMap,
    /// The path parameter, or empty if the route has none.
    pub id: String,
    pub query: Q,
    pub body: B,
}

/// An object with no fields.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Nothing")]
pub(crate) struct Empty {}

impl Routes {
    /// Serves `operation` with `handler` at `route`, such as `GET /v1/nodes`. Panics if `route` is
    /// malformed.
    pub fn add_route<Q, B, R, F>(
        &mut self,
        operation: Operation,
        route: &str,
        handler: fn(RequestContext<Q, B>) -> F,
    ) where
        Q: DeserializeOwned + JsonSchema + Send + 'static,
        B: DeserializeOwned + JsonSchema + Send + 'static,
        R: DocumentedResponse,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let (method, path) = route.split_once(' ').expect("a method and a path");
        let method: Method = method.parse().expect("a method");
        self.document.add_operation::<Q, B, R>(operation, &method, path);
        let has_id = path.contains('{');
        let serve = move |State(api): State<Arc<Service>>, request: Request| async move {
            let handle = async |AdmittedRequest { caller, mut head, body, .. }| {
                let mut id = String::new();
                if has_id {
                    let extracted = Path::from_request_parts(&mut head, &()).await;
                    Path(id) = extracted
                        .map_err(|rejection| ValidationError::new("id", rejection.body_text()))?;
                }
                let Query(query) = (Query::try_from_uri(&head.uri))
                    .map_err(|rejection| ValidationError::new("query", rejection.body_text()))?;
                let api = api.clone();
                let headers = head.headers;
                let parsed = parse_json_body(&body)?;
                drop((head.uri, body));
                let context = RequestContext { api, caller, headers, id, query, body: parsed };
                handler(context).await.map(R::into_response)
            };
            api.pipeline.handle_request(operation, request, handle).await
        };
        let method_router = on(method.try_into().expect("a usual method"), serve);
        self.router = std::mem::take(&mut self.router).route(path, method_router);
    }

    /// Adds `/openapi.json`, the gRPC services and the fallbacks, and binds the router to `api`.
    pub fn into_router(mut self, api: &Arc<Service>) -> Router {
        self.add_route(
            Operation::GetOpenApi,
            "GET /openapi.json",
            |context: RequestContext| async move {
                Ok(Reply(context.api.openapi_document.get().cloned()))
            },
        );
        self.router = crate::grpc::routes::add_routes(self.router, api);
        let create_fallback = |code, message: &'static str| {
            move |State(api): State<Arc<Service>>, request: Request| async move {
                api.pipeline
                    .handle_request(Operation::Unknown, request, async |_| {
                        Err(ApiError::new(code, message))
                    })
                    .await
            }
        };
        let router = (self.router)
            .method_not_allowed_fallback(create_fallback(
                Code::MethodNotAllowed,
                "use a method that the `Allow` header lists",
            ))
            .fallback(create_fallback(Code::RouteNotFound, "no such route; see /openapi.json"));
        api.openapi_document.get_or_init(|| self.document.into_json());
        router.with_state(api.clone())
    }
}

/// Parses `body` as a JSON object. An empty `body` counts as `{}`. An error names the field.
fn parse_json_body<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = strip_bom_bytes(body);
    let body = match body.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => body,
        // serde would accept an array as a struct's fields in declaration order.
        Some(_) => return Err(ValidationError::new("body", "send one JSON object in UTF-8").into()),
    };
    // Tracking the path costs an allocation for each key, so only a failure pays for it.
    serde_json::from_slice(body).map_err(|parse_error| {
        let traced = serde_path_to_error::deserialize::<_, T>(
            &mut serde_json::Deserializer::from_slice(body),
        );
        let path = traced.err().map(|error| error.path().to_string());
        let field = path.filter(|path| !matches!(&**path, "." | "?")).unwrap_or("body".into());
        let hint = if parse_error.is_data() { "" } else { "send one JSON object in UTF-8: " };
        ValidationError::new(field, format!("{hint}{parse_error}")).into()
    })
}
