//! Current health problems. Each code has an entry in `docs/runbook.md`.

use parking_lot::Mutex;

/// One entry of a node's health report.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Problem {
    pub code: String,
    /// The name of the affected participant, sink or job source.
    pub subject: String,
    pub detail: String,
}

/// Holds the current error of one dependency, and logs each change.
pub struct HealthIndicator {
    code: &'static str,
    subject: String,
    detail: Mutex<Option<String>>,
}

impl Problem {
    /// Creates a problem with the runbook `code` for the component named `subject`.
    pub fn new(code: &str, subject: &str, detail: impl Into<String>) -> Self {
        Self { code: code.into(), subject: subject.into(), detail: detail.into() }
    }
}

impl HealthIndicator {
    /// Creates a healthy indicator whose errors are reported with `code` and `subject`.
    pub fn new(code: &'static str, subject: &str) -> Self {
        Self { code, subject: subject.into(), detail: Mutex::default() }
    }

    /// Sets the current `error`, or clears it for `None`. Its text must hold no payload or secret.
    pub fn set_error(&self, error: Option<impl std::fmt::Display>) {
        let code = self.code;
        let subject = Some(&self.subject).filter(|name| !name.is_empty());
        let error = error.map(|error| format!("{error:#}"));
        match (std::mem::replace(&mut *self.detail.lock(), error.clone()), error) {
            (previous_error, Some(error)) if previous_error.as_ref() != Some(&error) => {
                tracing::error!(code, subject, "{error}");
            }
            (Some(_), None) => tracing::info!(over = code, subject, "the dependency works again"),
            _ => {}
        }
    }

    /// The current error as a [`Problem`], or `None` if the dependency is healthy.
    pub fn get_problem(&self) -> Option<Problem> {
        Some(Problem::new(self.code, &self.subject, self.detail.lock().clone()?))
    }
}
