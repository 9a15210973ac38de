//! Builders for the result of `describe`. Each starts from the most conservative defaults.

use crate::{Description, Mode, Needs, Operation, Phase};

impl Description {
    /// Creates a description with no operations, needs or problems, whose instances are not reused.
    pub fn new() -> Self {
        Self {
            problems: Vec::new(),
            operations: Vec::new(),
            needs: Needs { urls: Vec::new(), secrets: Vec::new(), cache: false },
            reusable: false,
        }
    }

    /// Adds `operation` to those that steps can use.
    pub fn operation(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    /// Rejects the settings. `problem` should name the invalid setting and say how to fix it.
    pub fn problem(mut self, problem: impl Into<String>) -> Self {
        self.problems.push(problem.into());
        self
    }

    /// Declares that the participant's `allow` list must cover `url`.
    pub fn needs_url(mut self, url: impl Into<String>) -> Self {
        self.needs.urls.push(url.into());
        self
    }

    /// Declares that the participant's `databases` list must contain `name`.
    pub fn needs_database(self, name: &str) -> Self {
        self.needs_url(format!("database:{name}"))
    }

    /// Declares that the participant's `secrets` table must contain `name`.
    pub fn needs_secret(mut self, name: impl Into<String>) -> Self {
        self.needs.secrets.push(name.into());
        self
    }

    /// Declares that the participant must have `cache = true`.
    pub fn needs_cache(mut self) -> Self {
        self.needs.cache = true;
        self
    }

    /// Declares that no state kept from one call affects the next, so that the host may reuse an
    /// instance.
    pub fn reusable(mut self) -> Self {
        self.reusable = true;
        self
    }
}

impl Default for Description {
    fn default() -> Self {
        Self::new()
    }
}

impl Operation {
    /// Creates the operation `name`, which supports every mode and has no idempotent phase.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::any() }
    }

    /// Like [`Operation::named`], but matches every name that no other operation has.
    pub fn any() -> Self {
        Self { name: None, modes: Mode::ALL.into(), idempotent: Vec::new() }
    }

    /// Limits the operation to `modes`.
    pub fn modes(mut self, modes: impl IntoIterator<Item = Mode>) -> Self {
        self.modes = modes.into_iter().collect();
        self
    }

    /// Declares that repeating any of `phases` has no second effect. For a step's first phase it
    /// also declares that a compensation which arrives first succeeds, and makes the late action
    /// a no-op.
    pub fn idempotent(mut self, phases: impl IntoIterator<Item = Phase>) -> Self {
        self.idempotent = phases.into_iter().collect();
        self
    }
}
