//! The server's TLS certificate, which is reloaded when its files change.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use assent_common::{
    complete_file,
    health_indicator::HealthIndicator,
    tls::{TlsFiles, TlsMaterial},
};
use parking_lot::RwLock;
use tokio_rustls::TlsAcceptor;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The current TLS acceptor, and the files that it is loaded from.
pub struct Certificate {
    files: TlsFiles,
    current: RwLock<(TlsMaterial, TlsAcceptor)>,
}

/// Returns `tls` with an acceptor built from it. Fails if its certificate or key is unusable.
fn build_acceptor(tls: TlsMaterial) -> Result<(TlsMaterial, TlsAcceptor)> {
    let acceptor = Arc::new(tls.build_server_config()?).into();
    Ok((tls, acceptor))
}

impl Certificate {
    /// Loads `files`. Fails if they are unreadable or do not form a valid certificate and key.
    pub fn new(files: TlsFiles) -> Result<Self> {
        Ok(Self { current: build_acceptor(files.read()?)?.into(), files })
    }

    /// The acceptor for the certificate that was last loaded successfully.
    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.current.read().1.clone()
    }

    /// Whether `server.tls.ca` is set, so that callers must present a client certificate.
    pub(crate) fn requires_client_certificate(&self) -> bool {
        self.files.ca.is_some()
    }

    /// Reloads the files when they change, reports errors to `health`, and never returns. Invalid
    /// files, as when only one of the pair has been replaced, leave the previous pair in use.
    pub(crate) async fn watch_files(&self, health: &HealthIndicator) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let reloaded = self.files.read().and_then(|tls| {
                if tls != self.current.read().0 {
                    *self.current.write() = build_acceptor(tls)?;
                    tracing::info!("serving a new certificate");
                }
                Ok(())
            });
            if !reloaded.as_ref().is_err_and(complete_file::is_in_quiet_period) {
                health.set_error(reloaded.err());
            }
        }
    }
}
