//! Runs adapters in WebAssembly, with access only to what their participant is granted.
//!
//! [`Sandbox`] compiles a [`Component`], an [`Adapter`] combines that with settings, and each call
//! gets the current `Grants`. Whatever the guest does, a call ends in a reply. Each capability
//! has a module: `http`, `secrets`, `cache`, `sql` and `system`. Start at `adapter`.

mod adapter;
mod background;
mod bindings;
mod cache;
mod convert;
mod guest;
mod http;
mod instance;
mod loader;
mod memory;
mod refinements;
mod runtime;
mod secrets;
mod sql;
mod system;
mod ticker;
mod trap;

pub use self::{
    adapter::Adapter,
    runtime::{Component, Sandbox},
};
