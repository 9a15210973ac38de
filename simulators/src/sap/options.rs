//! The configuration of the simulator.

use std::time::Duration;

use jiff::civil::Date;

/// The initial configuration of a [`Sap`](crate::Sap).
#[derive(Clone, Debug, Default)]
pub struct SapOptions {
    /// How long a post or a reversal stays hidden from the lookup.
    pub lookup_delay: Duration,
    /// Stores both header references empty, as a substitution rule can.
    pub clears_references: bool,
    /// Posts a test run like any other message.
    pub posts_test_runs: bool,
    /// The posting periods before this date are closed.
    pub first_open_date: Option<Date>,
}
