//! Measures a scenario's effect on the test system as the change in an observer's numbers.

use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use assent_common::tls::USER_AGENT;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cli::terminal;

const OBSERVE_TIMEOUT: Duration = Duration::from_secs(30);

/// The source of the test system's numbers, from `--observe` and `--pointer`.
pub struct Observer {
    /// A URL or a shell command.
    pub source: String,
    /// A JSON Pointer to the part of the output to use.
    pub pointer: String,
}

/// Numbers and array lengths by JSON Pointer: a reading, or the nonzero changes between two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Effect(BTreeMap<String, f64>);

impl Observer {
    /// Reads the test system's current numbers. Fails if `source` fails or does not return JSON.
    pub async fn read_counters(&self) -> Result<Effect> {
        let bytes = tokio::time::timeout(OBSERVE_TIMEOUT, self.fetch_output())
            .await
            .map_err(Into::into)
            .flatten();
        let observation: Value = serde_json::from_slice(&bytes.context("--observe failed")?)
            .context("--observe must give JSON; a single number is enough")?;
        let mut numbers = Effect::default();
        // The target of `pointer` may not exist until the first effect.
        numbers.collect_numbers(
            self.pointer.clone(),
            observation.pointer(&self.pointer).unwrap_or(&Value::Null),
        );
        Ok(numbers)
    }

    /// Returns the response body if `source` is a URL, and otherwise the command's output.
    async fn fetch_output(&self) -> Result<Vec<u8>> {
        if self.source.starts_with("http://") || self.source.starts_with("https://") {
            let client = reqwest::Client::builder().no_proxy().user_agent(USER_AGENT).build()?;
            let response = client.get(&self.source).send();
            return Ok(response.await?.error_for_status()?.bytes().await?.into());
        }
        let mut shell = tokio::process::Command::new("sh");
        let output = shell.args(["-c", &self.source]).kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(output.stdout)
    }
}

impl Effect {
    /// Adds each number, numeric string and array length in `value`, located at `pointer`.
    fn collect_numbers(&mut self, pointer: String, value: &Value) {
        let number = match value {
            Value::Object(members) => {
                return members.iter().for_each(|(key, member)| {
                    self.collect_numbers(format!("{pointer}/{key}"), member)
                });
            }
            Value::Array(items) => Some(items.len() as f64),
            // Amounts are often written as strings.
            Value::String(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
            other => other.as_f64(),
        };
        self.0.extend(number.map(|number| (pointer, number)));
    }

    /// Returns the change from `baseline` to `self`, omitting unchanged numbers.
    pub fn subtract_baseline(mut self, baseline: Self) -> Self {
        for (pointer, number) in baseline.0 {
            *self.0.entry(pointer).or_default() -= number;
        }
        // Rounding hides the error of subtracting decimal amounts as binary floats.
        self.0.values_mut().for_each(|change| *change = (*change * 1e4).round() / 1e4);
        self.0.retain(|_, change| *change != 0.0);
        self
    }

    /// Whether no number changed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes = self
            .0
            .iter()
            .map(|(pointer, change)| format!("{pointer} {change:+}").trim().to_owned());
        f.write_str(&if self.is_empty() {
            "no change".into()
        } else {
            terminal::format_list(changes)
        })
    }
}
