//! Verifies stored versions and components, and reports the damaged ones that a transaction is
//! pinned to.

use std::collections::HashMap;

use anyhow::{Result, bail};
use assent_capabilities::{Wasm, compute_digest};
use assent_protocol::VersionId;
use assent_store::{
    COMPONENTS_TABLE, Store, StoreError, VERSIONS_TABLE, VersionRecord, VersionRow,
};

use super::version::create_version_record;

const UNUSABLE_ROW_MESSAGE: &str =
    "the row is damaged or missing, and the steps that are pinned to it cannot run";

/// Reads all version rows, and clears `record` in those that fail verification. A version id
/// is a hash of the other columns, so it also verifies those that are not encrypted.
pub(super) async fn read_verified_versions(store: &Store) -> Result<Vec<VersionRow>, StoreError> {
    let mut rows = store.versions().list().await?;
    for row in &mut rows {
        row.record.take_if(|record| {
            create_version_record(&record.participant, &record.digest, &record.settings).version_id
                != record.version_id
        });
        if row.record.is_none() {
            store.get_damage_log().log_row(VERSIONS_TABLE, &row.key, "the row is damaged");
        }
    }
    Ok(rows)
}

/// Reads version `version_id`. Fails and reports the row if it is damaged or missing.
pub(super) async fn read_version(store: &Store, version_id: VersionId) -> Result<VersionRecord> {
    let rows = read_verified_versions(store).await?;
    let damage_log = store.get_damage_log();
    let key = version_id.to_string();
    let Some(record) =
        rows.into_iter().flat_map(|row| row.record).find(|record| record.version_id == version_id)
    else {
        damage_log.report_row(VERSIONS_TABLE, &key, UNUSABLE_ROW_MESSAGE);
        bail!("the row {key} of {VERSIONS_TABLE} is damaged or missing");
    };
    damage_log.retain_reports(VERSIONS_TABLE, |other| other != key);
    Ok(record)
}

/// Reads the component `digest`. Fails and reports the row if it is damaged or missing.
pub(super) async fn read_component(store: &Store, digest: &str) -> Result<Wasm> {
    let bytes = store.versions().read_component(digest).await?;
    let damage_log = store.get_damage_log();
    if compute_digest(&bytes) != digest {
        damage_log.report_row(COMPONENTS_TABLE, digest, UNUSABLE_ROW_MESSAGE);
        bail!("a row of {digest} in {COMPONENTS_TABLE} is damaged or missing");
    }
    damage_log.retain_reports(COMPONENTS_TABLE, |other| other != digest);
    Ok(Wasm { bytes: bytes.into(), digest: digest.into() })
}

/// Updates the damage reports: a row is reported only while `pinned_counts` has its version.
pub(super) fn report_versions(
    store: &Store,
    rows: &[VersionRow],
    pinned_counts: &HashMap<VersionId, i64>,
) {
    let damage_log = store.get_damage_log();
    let records = || rows.iter().flat_map(|row| &row.record);
    let unusable_keys = list_unusable_versions(rows, pinned_counts);
    damage_log
        .retain_reports(VERSIONS_TABLE, |key| unusable_keys.iter().any(|unusable| unusable == key));
    damage_log.retain_reports(COMPONENTS_TABLE, |digest| {
        records()
            .any(|record| record.digest == digest && pinned_counts.contains_key(&record.version_id))
    });
    for row in rows.iter().filter(|row| unusable_keys.contains(&row.key)) {
        damage_log.report_row(VERSIONS_TABLE, &row.key, UNUSABLE_ROW_MESSAGE);
    }
}

/// Lists the ids of the versions in `pinned_counts` that have no intact row in `rows`.
pub(super) fn list_unusable_versions(
    rows: &[VersionRow],
    pinned_counts: &HashMap<VersionId, i64>,
) -> Vec<String> {
    let is_intact = |version_id: &VersionId| {
        rows.iter().flat_map(|row| &row.record).any(|record| record.version_id == *version_id)
    };
    pinned_counts
        .keys()
        .filter(|version_id| !is_intact(version_id))
        .map(VersionId::to_string)
        .collect()
}
