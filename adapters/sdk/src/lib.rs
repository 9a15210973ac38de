//! Write an Assent adapter: implement [`Adapter`] for the type of its settings,
//! name it in [`export!`], and build a `cdylib` for `wasm32-wasip2`.
//!
//! ```
//! use assent_adapter::{Adapter, Call, Description, Operation, Outcome, Result, http};
//!
//! #[derive(serde::Deserialize)]
//! #[serde(deny_unknown_fields)]
//! struct Bank {
//!     url: String,
//! }
//!
//! impl Adapter for Bank {
//!     fn describe(&self) -> Description {
//!         Description::new().operation(Operation::named("debit")).needs_url(&self.url)
//!     }
//!
//!     fn perform(&self, call: &Call) -> Result<Outcome> {
//!         let url = format!("{}/debit/{}", self.url, call.phase);
//!         let response = http::Request::post(url).json(&call.input).send()?;
//!         Ok(match (response.status, response.find_failure()) {
//!             (200 | 201 | 204, None) => Outcome::applied(response.output()),
//!             (409, _) => Outcome::refused(response.summary()),
//!             _ => Outcome::unknown(response.summary()),
//!         })
//!     }
//! }
//!
//! assent_adapter::export!(Bank);
//! ```
//!
//! `?` is always safe: an [`Error`] becomes `unknown` once a request that has an effect may have
//! been sent, and `retry` or `refused` before that. An [`Outcome`] that the adapter returns
//! reaches the host unchanged.
//!
//! Outside WebAssembly the host is an in-memory fake, so `cargo test` runs an
//! adapter's logic natively. See the `testing` module.

#![warn(missing_docs)]

mod adapter;
pub mod auth;
#[doc(hidden)]
#[allow(missing_docs, clippy::all)]
pub mod bindings;
pub mod cache;
mod call;
mod charset;
mod description;
#[doc(hidden)]
pub mod dispatch;
pub mod effects;
pub mod encode;
mod error;
mod failure;
#[cfg(not(target_family = "wasm"))]
mod fake_host;
mod host;
pub mod http;
mod json;
mod outcome;
mod refinement;
mod retry_after;
pub mod sql;
#[cfg(not(target_family = "wasm"))]
pub mod testing;

pub use adapter::{Adapter, LockKeysFn};
pub use bindings::assent::adapter::types::{
    Description, Later, Mode, Needs, Operation, Outcome, Phase, Resolution,
};
pub use call::Call;
pub use error::{Error, Result};
pub use host::{log, now, random, secret};
pub use json::Json;
pub use serde_json::{self, Number, Value, json};

/// Makes an [`Adapter`] the component's export. Use it once in a crate.
#[macro_export]
macro_rules! export {
    ($adapter:ty) => {
        const _: () = {
            type Exported = $crate::dispatch::Component<$adapter>;
            #[cfg(target_family = "wasm")]
    $crate::bindings::export_bindings!(Exported with_types_in $crate::bindings);
            // Native linkers reject the export names. This keeps the adapter
            // type-checked, and prevents dead code warnings.
            let _ = Exported::description;
        };
    };
}
