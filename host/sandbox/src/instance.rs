//! One instance of a component, and the calls to its exports.

use std::time::Duration;

use assent_capabilities::CallTag;
use assent_protocol::{CallKind, ErrorCode, Outcome, Phase, Reply};
use wasmtime::Store;

use crate::{
    bindings::{self, types as wit},
    convert,
    guest::Guest,
    refinements::Refinements,
};

/// An instance's store and exports. It runs one call at a time.
pub(crate) struct Instance {
    pub store: Store<Guest>,
    /// `None` until the component is instantiated, in its first call.
    pub exports: Option<(wasmtime::component::Instance, bindings::Adapter)>,
}

impl Instance {
    /// Refines `reply`, which the instance has just returned, in place. `is_action` is whether the
    /// call was for the step's first phase. Returns whether the participant is available, if the
    /// adapter reports that.
    pub async fn refine_failure(
        &mut self,
        refinements: Refinements,
        reply: &mut Reply,
        is_action: bool,
    ) -> wasmtime::Result<Option<bool>> {
        let store = &mut self.store;
        let instance = self.exports.as_ref().expect("instantiated").0;
        if let Reply::Outcome(Outcome::Unknown(reason)) = reply
            && reason.code == ErrorCode::Adapter
        {
            let delay_ms = refinements.get_retry_delay(store, instance).await?;
            let reason = reason.clone().with_delay(delay_ms.map(Duration::from_millis));
            *reply = if is_action && refinements.has_failed(store, instance).await? {
                Reply::failed(reason)
            } else if is_action && refinements.is_rejected(store, instance).await? {
                Reply::rejected(reason)
            } else {
                Reply::Outcome(Outcome::Unknown(reason))
            };
        }
        refinements.is_participant_available(store, instance).await
    }

    /// Calls the export for the kind and phase in `tag`. An error is a trap.
    pub async fn call_export(&mut self, tag: CallTag, call: &wit::Call) -> wasmtime::Result<Reply> {
        let store = &mut self.store;
        let adapter = self.exports.as_ref().expect("instantiated").1.assent_adapter_participant();
        Ok(convert::convert_outcome(match (tag.kind, tag.phase) {
            (CallKind::Attempt, Phase::Prepare) => adapter.call_prepare(store, call).await?,
            (CallKind::Attempt, Phase::Commit) => adapter.call_commit(store, call).await?,
            (CallKind::Attempt, Phase::Compensate) => adapter.call_compensate(store, call).await?,
            (CallKind::Resolve, phase) => {
                return adapter
                    .call_resolve(store, call, phase.into())
                    .await
                    .map(convert::convert_resolution);
            }
        }))
    }
}
