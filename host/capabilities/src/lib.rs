//! What an adapter is granted, and the interface through which the engine calls it.
//!
//! This crate holds the outbound HTTP client and its allow-list, the grants, and the [`Loader`]
//! trait. It does not depend on wasmtime: `assent-sandbox` implements the traits.

mod allow_list;
mod connection;
mod connection_pool;
mod decompress;
mod description;
mod egress;
mod fetcher;
mod grants;
mod loaded_adapter;
mod loader;
mod memory_pool;
mod message;
mod response_memory;
mod shared_resources;
mod source;
#[cfg(test)]
mod tests;
mod wasm;

pub use self::{
    allow_list::AllowList,
    description::{DATABASE_SCHEME, Description, Operation},
    egress::{CallTag, Egress, HttpInterceptor, Network},
    fetcher::ComponentFetcher,
    grants::{Grants, SqlGrant},
    loaded_adapter::{CallResult, Invocation, LoadedAdapter},
    loader::Loader,
    memory_pool::{MemoryPool, MemoryReservation},
    message::{Request, Response, SendError},
    response_memory::ResponseMemory,
    source::Source,
    wasm::{Wasm, compute_digest},
};
