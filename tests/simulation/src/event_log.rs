//! The log of one run, which orders its events and is printed if the run fails.

use std::fmt::Display;

use parking_lot::Mutex;
use tokio::time::Instant;

/// One line for each event, with the virtual time since the start of the run.
pub struct EventLog {
    started_at: Instant,
    lines: Mutex<Vec<String>>,
}

impl EventLog {
    /// Creates an empty log whose times count from now.
    pub fn start() -> Self {
        Self { started_at: Instant::now(), lines: Mutex::default() }
    }

    /// Appends `event` to the log, and returns its position, which totally orders all events.
    pub fn append(&self, event: impl Display) -> usize {
        let mut lines = self.lines.lock();
        lines.push(format!("{:>6} ms  {event}", self.started_at.elapsed().as_millis()));
        lines.len()
    }

    /// Removes and returns all lines.
    pub fn take_lines(&self) -> Vec<String> {
        std::mem::take(&mut self.lines.lock())
    }
}
