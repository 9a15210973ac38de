//! What the methods of every gRPC service share: their result type, and access to the caller.

use std::sync::Arc;

use assent_engine::Caller;
use tonic::Response;

/// The result of a gRPC method whose response message is `T`.
pub(crate) type GrpcResult<T> = Result<Response<T>, tonic::Status>;

/// Splits `request` into its authenticated caller, its headers and its message.
pub(crate) fn split_request<T>(request: tonic::Request<T>) -> (Arc<Caller>, http::HeaderMap, T) {
    let (metadata, mut extensions, message) = request.into_parts();
    (extensions.remove().expect("`grpc::routes` adds the caller"), metadata.into_headers(), message)
}
