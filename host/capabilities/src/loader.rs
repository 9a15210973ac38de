//! The interface through which the engine loads adapters, without depending on wasmtime.

use anyhow::Result;
use assent_common::secret::SecretSource;
use assent_protocol::Json;
use futures_util::future::BoxFuture;

use crate::{Grants, LoadedAdapter, Source, Wasm};

/// Turns an adapter's source into a [`LoadedAdapter`].
pub trait Loader: Send + Sync {
    /// Reads the component at `source`. `login` holds `USER:PASSWORD` for a registry.
    fn fetch<'a>(
        &'a self,
        source: &'a Source,
        login: Option<&'a SecretSource>,
    ) -> BoxFuture<'a, Result<Wasm>>;

    /// Compiles `wasm`, and runs its `describe` on `settings` under the memory limit of `grants`.
    fn load<'a>(
        &'a self,
        wasm: &'a Wasm,
        settings: &'a Json,
        grants: &'a Grants,
    ) -> BoxFuture<'a, Result<Box<dyn LoadedAdapter>>>;
}
