//! Routes the gRPC services: transactions, operator methods, health and reflection.

use std::{convert::Infallible, sync::Arc, time::Duration};

use assent_access::Operation;
use assent_engine::Engine;
use assent_protocol::limits;
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::IntoResponse,
    routing::post,
};
use tonic::server::NamedService;
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::ServiceExt;

use super::codec;
use crate::{
    Service,
    error::{ApiError, Code},
    operator::operator_service_server::{self, OperatorServiceServer},
    pipeline::AdmittedRequest,
    proto::{
        self,
        transaction_service_server::{self, TransactionServiceServer},
    },
};

type Routes = Router<Arc<Service>>;

/// Adds every gRPC service of `api` to `routes`, and spawns the task that reports gRPC health.
pub(crate) fn add_routes(routes: Routes, api: &Arc<Service>) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    api.engine.spawn_task("grpc-health", move |engine| report_readiness(engine, reporter.clone()));
    let create_reflection_builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let transactions = TransactionServiceServer::from_arc(api.clone());
    let routes =
        add_service(routes, transactions.max_decoding_message_size(limits::MAX_REQUEST_BYTES));
    let routes =
        add_service(add_service(routes, OperatorServiceServer::from_arc(api.clone())), health);
    let routes = add_service(
        routes,
        create_reflection_builder().build_v1().expect("the build made these descriptors"),
    );
    add_service(
        routes,
        create_reflection_builder().build_v1alpha().expect("the build made these descriptors"),
    )
}

/// Adds a route that sends each method of `service` through the request pipeline.
fn add_service<S>(routes: Routes, service: S) -> Routes
where
    S: tower::Service<Request, Error = Infallible, Response: IntoResponse, Future: Send>,
    S: NamedService + Clone + Send + Sync + 'static,
{
    let serve = move |State(api): State<Arc<Service>>, request: Request| async move {
        // tonic rejects a method name that belongs to another service or to a JSON route.
        let operation = request.uri().path().rsplit('/').next().and_then(Operation::from_name);
        let handle = async |AdmittedRequest { caller, mut head, body, stream }| {
            operation.ok_or_else(|| ApiError::new(Code::RouteNotFound, "no such method"))?;
            if stream.is_none() {
                codec::check_frame(&body)?;
            }
            head.extensions.insert(caller);
            let request = Request::from_parts(head, stream.unwrap_or_else(|| Body::from(body)));
            let Ok(response) = service.oneshot(request).await;
            Ok(response.into_response())
        };
        api.pipeline.handle_request(operation.unwrap_or(Operation::Unknown), request, handle).await
    };
    routes.route(&format!("/{}/{{method}}", S::NAME), post(serve))
}

/// Publishes the readiness of `engine` through `reporter` whenever it changes. Never returns.
async fn report_readiness(engine: Arc<Engine>, reporter: HealthReporter) {
    let mut reported = None;
    loop {
        let status = if engine.node().check_ready().is_ok() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        if reported.replace(status) != Some(status) {
            for name in [
                "",
                transaction_service_server::SERVICE_NAME,
                operator_service_server::SERVICE_NAME,
            ] {
                reporter.set_service_status(name, status).await;
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
