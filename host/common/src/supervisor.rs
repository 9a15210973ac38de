//! Restarts background tasks that panic, and reports them.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::health_indicator::Problem;

const FIRST_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(10);
/// How long a panic stays in the health report.
const REPORT_DURATION: Duration = Duration::from_mins(10);

/// When each task last panicked.
static PANICS: Mutex<BTreeMap<&str, Instant>> = Mutex::new(BTreeMap::new());

/// Runs the future that `start` returns, and a new one after each panic, until one completes.
/// `task` is its name in logs and health reports.
pub async fn supervise<F: Future<Output = ()>>(task: &'static str, mut start: impl FnMut() -> F) {
    let mut delay = FIRST_RESTART_DELAY;
    loop {
        let started_at = Instant::now();
        if AssertUnwindSafe(start()).catch_unwind().await.is_ok() {
            return;
        }
        tracing::error!(code = "TASK_PANICKED", task, "a background task panicked; restarting it");
        PANICS.lock().insert(task, Instant::now());
        if started_at.elapsed() > MAX_RESTART_DELAY {
            delay = FIRST_RESTART_DELAY;
        }
        sleep(delay).await;
        delay = (2 * delay).min(MAX_RESTART_DELAY);
    }
}

/// One problem for each task that panicked within [`REPORT_DURATION`].
pub fn list_recent_panics() -> Vec<Problem> {
    let panics = PANICS.lock();
    let recent = panics.iter().filter(|(_, time)| time.elapsed() < REPORT_DURATION);
    recent.map(|(task, _)| Problem::new("TASK_PANICKED", task, "the task was restarted")).collect()
}
