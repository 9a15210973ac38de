//! Implements [`Loader`] for the sandbox: fetches components and loads them as adapters.

use anyhow::Result;
use assent_capabilities::{Grants, LoadedAdapter, Loader, Source, Wasm, compute_digest};
use assent_common::secret::SecretSource;
use assent_protocol::Json;
use futures_util::future::BoxFuture;

use crate::{Adapter, Sandbox, background};

impl Loader for Sandbox {
    /// Reads or downloads the component at `source`, using `login`, and computes its digest.
    fn fetch<'a>(
        &'a self,
        source: &'a Source,
        login: Option<&'a SecretSource>,
    ) -> BoxFuture<'a, Result<Wasm>> {
        Box::pin(async move {
            let bytes = self.fetcher.fetch_bytes(source, login).await?;
            // Hashing a large component would block a runtime thread noticeably.
            Ok(background::run_in_background(|| Wasm { digest: compute_digest(&bytes), bytes })
                .await)
        })
    }

    /// Compiles `wasm`, and creates a sandboxed adapter with `settings` and `grants`.
    fn load<'a>(
        &'a self,
        wasm: &'a Wasm,
        settings: &'a Json,
        grants: &'a Grants,
    ) -> BoxFuture<'a, Result<Box<dyn LoadedAdapter>>> {
        Box::pin(async move {
            let adapter = Adapter::new(self.compile(wasm).await?, settings.clone(), grants).await?;
            Ok(Box::new(adapter) as _)
        })
    }
}
