//! The JSON API. `routes` builds the router and its OpenAPI document from the same definitions.

pub(crate) mod monitoring;
mod openapi;
pub(crate) mod raw_text;
pub(crate) mod reply;
pub(crate) mod routes;
mod sse;
pub(crate) mod transactions;
