//! How many transactions of a backlog may be calling a participant at once.
//!
//! The window starts small and doubles while calls succeed. Once the participant has been
//! unavailable it halves, and then grows slowly, as TCP's congestion window does.

use std::time::Duration;

use tokio::time::Instant;

/// The size of a new window, in transactions.
pub(crate) const INITIAL_WINDOW_SIZE: usize = 2;
/// The minimum time between two increases, or two decreases.
const CHANGE_INTERVAL: Duration = Duration::from_millis(250);

/// An adaptive limit on the queued transactions that are loaded at once.
pub(super) struct DrainWindow {
    size: usize,
    max_size: usize,
    changed_at: Instant,
    decreased_at: Option<Instant>,
}

impl DrainWindow {
    pub fn new(max_size: usize, now: Instant) -> Self {
        Self { size: INITIAL_WINDOW_SIZE, max_size, changed_at: now, decreased_at: None }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Grows the window, unless it changed within `CHANGE_INTERVAL` before `now`.
    pub fn record_success(&mut self, now: Instant) {
        if now >= self.changed_at + CHANGE_INTERVAL {
            let growth = if self.decreased_at.is_some() { 1 + self.size / 16 } else { self.size };
            (self.size, self.changed_at) = ((self.size + growth).min(self.max_size), now);
        }
    }

    /// Halves the window, unless it was halved within `CHANGE_INTERVAL` before `now`.
    pub fn record_overload(&mut self, now: Instant) {
        if self.decreased_at.is_none_or(|time| now >= time + CHANGE_INTERVAL) {
            self.size = self.size.div_ceil(2);
            (self.changed_at, self.decreased_at) = (now, Some(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_converges_to_participant_capacity() {
        let start = Instant::now();
        let capacity = 40;
        let mut window = DrainWindow::new(1024, start);
        let mut sizes = Vec::new();
        for tick in 0..6000 {
            let now = start + tick * Duration::from_millis(10);
            if window.size() > capacity {
                window.record_overload(now);
            }
            window.record_success(now);
            sizes.push(window.size());
        }
        assert_eq!([sizes[0], sizes[25], sizes[50], sizes[100]], [2, 4, 8, 32]);
        assert!(sizes[200..].iter().all(|size| (20..=44).contains(size)), "{sizes:?}");
    }
}
