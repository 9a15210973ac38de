//! Serves JSON and gRPC on one port. Both are thin layers over one [`Service`].
//!
//! `server` accepts connections, and `pipeline` admits each request and records its metrics. `json`
//! and `grpc` convert it to a call into `methods`, which implements each API method once.
//! `operator_routes` exposes the operator methods through both protocols. [`view`] and [`history`]
//! hold the response types that the protocols share.

mod certificate;
mod error;
mod fields;
mod grpc;
pub mod history;
mod json;
mod methods;
mod operator_routes;
mod pipeline;
mod server;
mod service;
pub mod view;

pub use self::{certificate::Certificate, error::Code, server::serve, service::Service};

/// Generated from `proto/transaction.proto`, with a client.
pub mod proto {
    tonic::include_proto!("transaction.v1");

    /// The encoded descriptors of both `.proto` files, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}

/// Generated from `proto/operator.proto`, with a client.
pub mod operator {
    tonic::include_proto!("assent.operator.v1");
}
