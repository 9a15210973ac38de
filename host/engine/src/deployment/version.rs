//! One version of a participant: a component with its settings.

use std::sync::{Arc, OnceLock};

use assent_capabilities::{LoadedAdapter, compute_digest};
use assent_protocol::{Json, VersionId};
use assent_store::VersionRecord;
use bytes::Bytes;
use tokio::sync::OnceCell;

/// A stored version and, once loaded, its adapter.
pub(crate) struct Version {
    pub record: VersionRecord,
    /// For a version that this node did not deploy, compiled on the first call.
    pub adapter: OnceCell<Box<dyn LoadedAdapter>>,
    /// The component, kept to store it again if others delete it while this node is disconnected.
    pub wasm: OnceLock<Bytes>,
}

impl Version {
    pub fn new(record: VersionRecord) -> Arc<Self> {
        Arc::new(Self { record, adapter: OnceCell::new(), wasm: OnceLock::new() })
    }
}

/// Creates a record whose id is a hash of `participant`, the component `digest` and `settings`.
pub(crate) fn create_version_record(
    participant: &str,
    digest: &str,
    settings: &Json,
) -> VersionRecord {
    let version_digest =
        compute_digest(format!("{participant}\n{digest}\n{}", settings.as_str()).as_bytes());
    let version_id = VersionId(
        hex::FromHex::from_hex(&version_digest[version_digest.len() - 32..])
            .expect("a digest ends in hex"),
    );
    VersionRecord {
        version_id,
        participant: participant.into(),
        digest: digest.into(),
        settings: settings.clone(),
    }
}
