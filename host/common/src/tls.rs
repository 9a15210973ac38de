//! Loads trusted authorities and identities from PEM files, and builds TLS configurations.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};

use crate::{complete_file, text::strip_bom_bytes};

/// The default `User-Agent` of outbound HTTP requests. Some firewalls reject a request without one.
pub const USER_AGENT: &str = concat!("assent/", env!("CARGO_PKG_VERSION"));

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// The paths of the PEM files for one end of a TLS connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// The certificate authorities to trust instead of the system's.
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// The content of [`TlsFiles`]. Equal values may share connections.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct TlsMaterial {
    authorities: Option<Vec<CertificateDer<'static>>>,
    identity: Option<Arc<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>>,
}

impl TlsFiles {
    /// The paths that are set.
    pub fn list_paths(&self) -> impl Iterator<Item = PathBuf> {
        [&self.ca, &self.certificate, &self.key].into_iter().flatten().cloned()
    }

    /// Makes each relative path relative to `directory`.
    pub fn resolve_paths(&mut self, directory: &Path) {
        for path in [&mut self.ca, &mut self.certificate, &mut self.key].into_iter().flatten() {
            *path = directory.join(&*path);
        }
    }

    /// Reads and parses the files. Fails if only one of `certificate` and `key` is set.
    pub fn read(&self) -> Result<TlsMaterial> {
        let identity = match (&self.certificate, &self.key) {
            (None, None) => None,
            (Some(chain), Some(key)) => {
                Some(Arc::new((read_pem("certificate", chain)?, read_pem("key", key)?.remove(0))))
            }
            _ => bail!("give both `certificate` and `key`, or neither"),
        };
        let authorities = self.ca.as_deref().map(|path| read_pem("ca", path)).transpose()?;
        Ok(TlsMaterial { authorities, identity })
    }
}

/// Parses the PEM blocks of type `T` in `path`, and fails if there are none. Errors name `setting`
/// and not `path`, which may be a private key that was written inline.
fn read_pem<T: PemObject>(setting: &str, path: &Path) -> Result<Vec<T>> {
    let is_inline = path.to_string_lossy().contains("-----BEGIN");
    ensure!(!is_inline, "give the path of a PEM file, and not its text");
    let read = || {
        let bytes = complete_file::read(path)?;
        let items = T::pem_slice_iter(strip_bom_bytes(&bytes)).collect::<Result<Vec<_>, _>>();
        // The parser's error quotes the offending line, which may hold a whole private key.
        let items = items.ok().context("the file has a malformed or truncated PEM block")?;
        ensure!(!items.is_empty(), "the file has no unencrypted PEM block of the right kind");
        Ok(items)
    };
    read().with_context(|| format!("cannot read the `{setting}` file"))
}

impl TlsMaterial {
    /// A configuration that trusts no certificate authority and has no identity.
    pub fn with_empty_trust_store() -> Self {
        Self { authorities: Some(Vec::new()), identity: None }
    }

    /// The configured authorities as a root store, or `None` if no `ca` is configured.
    fn build_custom_roots(&self) -> Result<Option<Arc<RootCertStore>>> {
        let Some(authorities) = &self.authorities else { return Ok(None) };
        let mut roots = RootCertStore::empty();
        (authorities.iter().try_for_each(|authority| roots.add(authority.clone())))
            .context("`ca` is not a usable certificate")?;
        Ok(Some(Arc::new(roots)))
    }

    /// A client configuration that trusts `ca`, or else the system's roots, and has the identity.
    pub fn build_client_config(&self) -> Result<ClientConfig> {
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(
                self.build_custom_roots()?.unwrap_or_else(|| SYSTEM_ROOTS.clone()),
            );
        match self.identity.as_deref() {
            None => Ok(config.with_no_client_auth()),
            Some((chain, key)) => (config.with_client_auth_cert(chain.clone(), key.clone_key()))
                .context("`key` does not go with `certificate`"),
        }
    }

    /// A builder for the host's own HTTP clients, which use no proxy and follow no redirect.
    pub fn create_http_client_builder(&self) -> Result<reqwest::ClientBuilder> {
        let client =
            reqwest::Client::builder().tls_backend_preconfigured(self.build_client_config()?);
        let client = client.no_proxy().redirect(reqwest::redirect::Policy::none());
        Ok(client.user_agent(USER_AGENT).connect_timeout(Duration::from_secs(10)))
    }

    /// A TLS 1.3 server configuration. Fails without an identity. A client certificate is verified
    /// against `ca` but is optional, since health probes have none.
    pub fn build_server_config(&self) -> Result<ServerConfig> {
        let provider = Arc::new(default_provider());
        let client_verifier = match self.build_custom_roots()? {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(roots) => WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
                .allow_unauthenticated()
                .build()?,
        };
        let (chain, key) = self.identity.as_deref().context("give a `certificate` and a `key`")?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(client_verifier)
            .with_single_cert(chain.clone(), key.clone_key())
            .context("`key` does not go with `certificate`")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}
