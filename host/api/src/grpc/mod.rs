//! The gRPC API. `routes` sends each service through the request pipeline.

pub(crate) mod codec;
mod list_limits;
mod messages;
pub(crate) mod request;
pub(crate) mod routes;
mod transactions;
