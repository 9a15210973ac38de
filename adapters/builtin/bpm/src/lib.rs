//! The operations `approve`, `reject` and `reviewers`, which every BPM adapter offers.
//!
//! An adapter implements [`BpmEngine`] for its settings, and exports [`BpmAdapter`] of that type.
//! The manual is `docs/bpm.md`.

mod adapter;
mod output;
mod settings;

pub use adapter::{BpmAdapter, BpmEngine, Verdict};
pub use output::DecisionOutput;
pub use settings::{describe_base_url, select_acting_user};
