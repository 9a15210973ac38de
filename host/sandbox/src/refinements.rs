//! The optional exports of `assent:adapter/refinements`.
//!
//! Each function is looked up by name. One that a component lacks gives its type's default, so
//! components of every version of the interface take the same path through the host.

use wasmtime::{
    Result, Store,
    component::{Component, ComponentExportIndex, ComponentNamedList, Instance, Lift, Lower},
};

use crate::{bindings::types::Call, guest::Guest};

/// Wasmtime also finds a later minor version under this name.
const INTERFACE: &str = "assent:adapter/refinements@1.1.0";

/// A component's exports of the interface. Each method calls the WIT function of the same name.
#[derive(Clone, Copy)]
pub(crate) struct Refinements {
    get_minimum_settle: OptionalExport,
    uses_locks: OptionalExport,
    get_lock_keys: OptionalExport,
    has_failed: OptionalExport,
    is_rejected: OptionalExport,
    get_retry_delay: OptionalExport,
    is_participant_available: OptionalExport,
}

/// The index of an exported function, or `None` if the component lacks it.
#[derive(Clone, Copy)]
struct OptionalExport(Option<ComponentExportIndex>);

impl Refinements {
    /// Looks up the functions that `component` exports.
    pub fn from_component(component: &Component) -> Self {
        let interface = component.get_export_index(None, INTERFACE);
        let find = |name| {
            OptionalExport(
                interface.and_then(|parent| component.get_export_index(Some(&parent), name)),
            )
        };
        Self {
            get_minimum_settle: find("get-minimum-settle"),
            uses_locks: find("uses-locks"),
            get_lock_keys: find("get-lock-keys"),
            has_failed: find("has-failed"),
            is_rejected: find("is-rejected"),
            get_retry_delay: find("get-retry-delay"),
            is_participant_available: find("is-participant-available"),
        }
    }

    /// The shortest safe `settle` under `settings`, in milliseconds, if the adapter states one.
    pub async fn get_minimum_settle(
        self,
        store: &mut Store<Guest>,
        instance: Instance,
        settings: &str,
    ) -> Result<Option<u64>> {
        self.get_minimum_settle.call(store, instance, (settings,)).await
    }

    /// Whether the adapter's steps have lock keys under `settings`.
    pub async fn uses_locks(
        self,
        store: &mut Store<Guest>,
        instance: Instance,
        settings: &str,
    ) -> Result<bool> {
        self.uses_locks.call(store, instance, (settings,)).await
    }

    /// The lock keys that the transaction must hold before `call`.
    pub async fn get_lock_keys(
        self,
        store: &mut Store<Guest>,
        instance: Instance,
        call: &Call,
    ) -> Result<Vec<String>> {
        self.get_lock_keys.call(store, instance, (call,)).await
    }

    /// Whether the last `unknown` outcome is a permanent failure that may have a partial effect.
    pub async fn has_failed(self, store: &mut Store<Guest>, instance: Instance) -> Result<bool> {
        self.has_failed.call(store, instance, ()).await
    }

    /// Whether the last `unknown` outcome is a rejection, so that no retry can succeed.
    pub async fn is_rejected(self, store: &mut Store<Guest>, instance: Instance) -> Result<bool> {
        self.is_rejected.call(store, instance, ()).await
    }

    /// The minimum delay after the last `unknown` outcome, in milliseconds, if there is one.
    pub async fn get_retry_delay(
        self,
        store: &mut Store<Guest>,
        instance: Instance,
    ) -> Result<Option<u64>> {
        self.get_retry_delay.call(store, instance, ()).await
    }

    /// Whether the participant was available in the last failed call. `None` if unknown.
    pub async fn is_participant_available(
        self,
        store: &mut Store<Guest>,
        instance: Instance,
    ) -> Result<Option<bool>> {
        self.is_participant_available.call(store, instance, ()).await
    }
}

impl OptionalExport {
    /// Calls the export with `params`, or returns `R::default()` if the component lacks it.
    async fn call<P, R>(self, store: &mut Store<Guest>, instance: Instance, params: P) -> Result<R>
    where
        P: ComponentNamedList + Lower + Send + Sync,
        R: Lift + Default + Send + Sync + 'static,
    {
        let Some(index) = self.0 else { return Ok(R::default()) };
        let function = instance.get_typed_func::<P, (R,)>(&mut *store, index)?;
        Ok(function.call_async(store, params).await?.0)
    }
}
