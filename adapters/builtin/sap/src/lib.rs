//! `builtin:sap`: journal entries and OData writes in SAP S/4HANA.
//!
//! SAP does not deduplicate posts. Each write therefore includes a `reference`, and an unknown
//! outcome is resolved by looking it up. Start at `journal`, or at `odata` for the operations
//! that the settings define. The manual is `docs/sap.md`.

mod amount;
mod date;
mod entry;
mod journal;
mod ledger;
mod odata;
mod odata_settings;
mod posting;
mod reference;
mod reversal;
mod settings;
mod soap;
mod template;
#[cfg(test)]
mod tests;

use std::time::Duration;

use assent_adapter::{Adapter, Call, Description, LockKeysFn, Outcome, Resolution, Result};

use crate::posting::Posting;
use crate::settings::{POST_OPERATION, Settings};

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

impl Adapter for Settings {
    /// SAP's default limit of 10 minutes for a dialog work process, plus lookup lag.
    const MINIMUM_SETTLE: Option<Duration> = Some(Duration::from_mins(15));

    const LOCK_KEYS: Option<LockKeysFn<Self>> = Some(|settings, call| {
        let posting = (call.operation == POST_OPERATION).then(|| Posting::new(settings, call));
        posting.and_then(|posting| posting.ok()?.build_lock_key()).into_iter().collect()
    });

    /// Lists the journal posting and OData operations, and reports invalid settings.
    fn describe(&self) -> Description {
        self.build_description()
    }

    /// Runs the phase of `call` as a journal posting, or as the OData operation that it names.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        match call.operation.as_str() {
            POST_OPERATION => Posting::new(self, call)?.perform(),
            name => self.get_odata_operation(name)?.perform(self, call),
        }
    }

    /// Asks SAP whether the posting or OData operation of `call` was applied.
    fn resolve(&self, call: &Call) -> Result<Resolution> {
        match call.operation.as_str() {
            POST_OPERATION => Posting::new(self, call)?.resolve(),
            name => self.get_odata_operation(name)?.resolve(self, call),
        }
    }
}

assent_adapter::export!(Settings);
