//! Reads a component's bytes from its [`Source`], and caches those that come from a registry.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use assent_common::secret::SecretSource;
use bytes::Bytes;
use futures_util::{TryStreamExt, future::BoxFuture};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    manifest::{IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, OciImageManifest},
    secrets::RegistryAuth,
};

use crate::{Source, compute_digest, source::get_builtin_component};

const MAX_COMPONENT_BYTES: usize = 256 << 20;
const PULL_TIMEOUT: Duration = Duration::from_secs(120);

/// Reads the bytes of components, and caches those that it pulls from a registry.
pub struct ComponentFetcher {
    cache_dir: PathBuf,
}

impl ComponentFetcher {
    /// Creates a fetcher that caches pulled manifests and components under `cache_dir`.
    pub fn new(cache_dir: PathBuf) -> Self {
        Self { cache_dir }
    }

    /// Reads the component at `source`. `login` holds `USER:PASSWORD` for a registry.
    pub fn fetch_bytes<'a>(
        &'a self,
        source: &'a Source,
        login: Option<&'a SecretSource>,
    ) -> BoxFuture<'a, Result<Bytes>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            match source {
                Source::Builtin(name) => {
                    get_builtin_component(name).context("the adapter is not built in")
                }
                Source::File(path) => {
                    let path = path.clone();
                    tokio::task::spawn_blocking(move || read_component_file(&path)).await?
                }
                Source::Oci(reference) => {
                    let pull =
                        tokio::time::timeout(PULL_TIMEOUT, self.pull_component(reference, login));
                    pull.await.with_context(|| {
                        format!("the registry did not deliver the component in {PULL_TIMEOUT:?}")
                    })?
                }
            }
        })
    }

    /// Pulls the manifest of `reference` and its WebAssembly layer, unless they are cached.
    async fn pull_component(
        &self,
        reference: &Reference,
        login: Option<&SecretSource>,
    ) -> Result<Bytes> {
        let auth = match login.map(SecretSource::read).transpose().map_err(anyhow::Error::msg)? {
            None => RegistryAuth::Anonymous,
            Some(login) => {
                let (user, password) =
                    login.split_once(':').context("write the login as USER:PASSWORD")?;
                RegistryAuth::Basic(user.into(), password.into())
            }
        };
        // As Docker does, reach a registry on this machine without TLS.
        let is_local =
            matches!(reference.registry().split(':').next(), Some("localhost" | "127.0.0.1"));
        let protocol = if is_local { ClientProtocol::Http } else { ClientProtocol::Https };
        let create_client = || {
            let protocol = protocol.clone();
            let user_agent = assent_common::tls::USER_AGENT;
            Client::try_from(ClientConfig { protocol, user_agent, ..Default::default() })
        };

        let manifest = self.read_cached_or_pull(reference.digest().unwrap_or_default(), async {
            let media_types = [OCI_IMAGE_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];
            match create_client()?.pull_manifest_raw(reference, &auth, &media_types).await {
                Err(
                    error @ (OciDistributionError::UnauthorizedError { .. }
                    | OciDistributionError::AuthenticationFailure(_)),
                ) => Err(error).context("the registry rejected the login; see `registry_login`"),
                Err(OciDistributionError::RequestError(error))
                    if error.is_connect() && !is_local =>
                {
                    Err(error).context(
                        "cannot connect to the registry; for a private certificate authority, \
                         set SSL_CERT_FILE",
                    )
                }
                pulled => Ok(pulled?.0),
            }
        });
        let manifest: OciImageManifest = serde_json::from_slice(&manifest.await?)
            .context("the registry's reply is not an image manifest")?;
        let layer = (manifest.layers.iter().find(|layer| layer.media_type.ends_with("wasm")))
            .context("the image has no layer of type application/wasm; push it as `FILE:application/wasm` with `oras`")?;
        let wasm = self.read_cached_or_pull(&layer.digest, async {
            let client = create_client()?;
            client.store_auth_if_needed(reference.resolve_registry(), &auth).await;
            let mut chunks = client.pull_blob_stream(reference, layer).await?;
            let mut wasm = Vec::new();
            while let Some(chunk) = chunks.try_next().await? {
                wasm.extend(chunk);
                check_size(wasm.len())?;
            }
            Ok(wasm.into())
        });
        wasm.await
    }

    /// Returns the blob with `digest` from the disk cache, or else awaits `download`, verifies the
    /// result and caches it. A restart therefore does not need the registry.
    async fn read_cached_or_pull(
        &self,
        digest: &str,
        download: impl Future<Output = Result<Bytes>>,
    ) -> Result<Bytes> {
        let directory = self.cache_dir.join("pulled");
        // The registry chose the text of `digest`, so it is not safe as a file name.
        let path = directory.join(compute_digest(digest.as_bytes()).replace(':', "-"));
        if let Ok(bytes) = tokio::fs::read(&path).await
            && compute_digest(&bytes) == digest
        {
            return Ok(bytes.into());
        }
        let bytes = download.await?;
        ensure!(
            compute_digest(&bytes) == digest,
            "the registry sent bytes that do not match the digest {digest}"
        );
        tokio::fs::create_dir_all(&directory).await?;
        tokio::fs::write(&path, &bytes).await?;
        Ok(bytes)
    }
}

/// Reads the file at `path`, with blocking I/O. Fails if it exceeds `MAX_COMPONENT_BYTES`.
fn read_component_file(path: &Path) -> Result<Bytes> {
    let wasm = assent_common::complete_file::read_at_most(path, MAX_COMPONENT_BYTES as u64 + 1)
        .context("the component file cannot be read; build it, or fix the path")?;
    check_size(wasm.len())?;
    Ok(wasm.into())
}

/// Fails if a component of `byte_count` bytes exceeds `MAX_COMPONENT_BYTES`.
fn check_size(byte_count: usize) -> Result<()> {
    ensure!(byte_count <= MAX_COMPONENT_BYTES, "the component is too large; the limit is 256 MiB");
    Ok(())
}
