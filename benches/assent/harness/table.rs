//! Rows of results. A failed row is printed, and fails the run only after the others have run.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::store;
use crate::options::Options;

const ROW_TIMEOUT: Duration = Duration::from_secs(600);

/// Prints rows and counts the failures.
#[derive(Default)]
pub struct Table {
    failures: usize,
}

impl Table {
    /// Prints `title` with the text or the error of `result`, which has `ROW_TIMEOUT` to finish.
    pub async fn print_row(&mut self, title: &str, result: impl Future<Output = Result<String>>) {
        let result = tokio::time::timeout(ROW_TIMEOUT, Box::pin(result)).await;
        print!("{title:<34} ");
        match result.context("the measurement timed out").flatten() {
            Ok(text) => println!("{text}"),
            Err(error) => self.record_failure(&error),
        }
    }

    /// Prints `error` and counts it.
    pub fn record_failure(&mut self, error: &anyhow::Error) {
        println!("FAILED: {error:#}");
        self.failures += 1;
    }

    /// Returns an error if any measurement failed.
    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} measurements failed", self.failures);
        Ok(())
    }
}

/// Iterates over each `--store`, printing a heading with `title` before each.
pub fn iterate_stores<'a>(title: &str, options: &'a Options) -> impl Iterator<Item = &'a String> {
    options
        .store
        .iter()
        .inspect(move |url| println!("\n{title}, on {}", store::get_url_scheme(url)))
}

/// Formats `time` in total and for each of `count` items, which exposes super-linear growth.
pub fn format_time_per_item(count: usize, time: Duration) -> String {
    let rate = count as f64 / time.as_secs_f64();
    let each = time / count as u32;
    format!("{time:>8.1?}  {each:>8.1?} each  {rate:>6.0} a second")
}
