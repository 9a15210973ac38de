//! The `settings` table, and the precedence of its levels for one phase of one operation.

use std::collections::BTreeMap;

use assent_adapter::auth::Auth;
use assent_adapter::{Mode, Phase};
use serde::Deserialize;

use crate::path::Template;

/// The settings of one HTTP participant.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `url` and `idempotent`")]
pub struct Settings {
    pub url: String,
    /// Required. It is an `Option` so that `describe` can give a more helpful error than serde.
    pub idempotent: Option<bool>,
    #[serde(default)]
    pub dialect: Dialect,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    #[serde(default)]
    pub auth: Auth,
    pub modes: Option<Vec<Mode>>,
    prepare: Option<PhaseSettings>,
    commit: Option<PhaseSettings>,
    compensate: Option<PhaseSettings>,
    #[serde(default)]
    pub operations: BTreeMap<String, OperationSettings>,
}

/// The convention for requests and replies.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    #[default]
    Assent,
    Dtm,
}

/// The overrides for one operation: `operations.NAME`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct OperationSettings {
    idempotent: Option<bool>,
    pub modes: Option<Vec<Mode>>,
    prepare: Option<PhaseSettings>,
    commit: Option<PhaseSettings>,
    compensate: Option<PhaseSettings>,
}

/// A `prepare`, `commit` or `compensate` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct PhaseSettings {
    idempotent: Option<bool>,
    method: Option<Method>,
    path: Option<Template>,
    body: Option<Body>,
    /// The path of the request that `resolve` sends.
    status_path: Option<Template>,
    /// Overrides the outcome for an HTTP status.
    #[serde(default)]
    pub statuses: BTreeMap<u16, Verdict>,
}

/// The HTTP method of a phase.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Method {
    Get,
    Post,
    Put,
    Patch,
    Delete,
}

/// The source of a phase's request body.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Body {
    Input,
    Output,
    None,
}

/// The kind of outcome that a reply maps to.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Applied,
    Refused,
    Retry,
    Unknown,
    /// `Unknown`, and no repeat of the request can succeed.
    Rejected,
}

/// The settings of one phase of one operation. The operation's override the shared ones by key.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    own: Option<&'a PhaseSettings>,
    shared: Option<&'a PhaseSettings>,
}

impl Settings {
    /// Returns the route for `phase` of the operation named `operation`.
    pub fn get_route(&self, operation: &str, phase: Phase) -> Route<'_> {
        self.build_route(self.operations.get(operation), phase)
    }

    /// Returns the route for `phase`. `operation` is `None` for a name with no table of its own.
    pub fn build_route<'a>(
        &'a self,
        operation: Option<&'a OperationSettings>,
        phase: Phase,
    ) -> Route<'a> {
        Route {
            own: operation.and_then(|own| own.get_phase_settings(phase)),
            shared: self.get_phase_settings(phase),
        }
    }

    /// The table for `phase` that all operations share, if any.
    pub fn get_phase_settings(&self, phase: Phase) -> Option<&PhaseSettings> {
        select_phase_settings(phase, [&self.prepare, &self.commit, &self.compensate])
    }

    /// Returns the modes of `operation`, or else the participant's, or else all modes.
    pub fn list_modes<'a>(&'a self, operation: Option<&'a OperationSettings>) -> &'a [Mode] {
        let own = operation.and_then(|operation| operation.modes.as_deref());
        own.or(self.modes.as_deref()).unwrap_or(&Mode::ALL)
    }

    /// Whether `phase` of `operation` is idempotent, by the most specific level that says so.
    pub fn is_idempotent(&self, operation: Option<&OperationSettings>, phase: Phase) -> bool {
        let own = || {
            operation?
                .get_phase_settings(phase)
                .and_then(|own| own.idempotent)
                .or(operation?.idempotent)
        };
        let shared = || self.get_phase_settings(phase)?.idempotent;
        own().or_else(shared).or(self.idempotent) == Some(true)
    }
}

impl OperationSettings {
    /// This operation's table for `phase`, if any.
    pub fn get_phase_settings(&self, phase: Phase) -> Option<&PhaseSettings> {
        select_phase_settings(phase, [&self.prepare, &self.commit, &self.compensate])
    }
}

/// Selects the table for `phase` from `phases`, which are prepare, commit and compensate.
fn select_phase_settings(
    phase: Phase,
    phases: [&Option<PhaseSettings>; 3],
) -> Option<&PhaseSettings> {
    let [prepare, commit, compensate] = phases.map(Option::as_ref);
    match phase {
        Phase::Prepare => prepare,
        Phase::Commit => commit,
        Phase::Compensate => compensate,
    }
}

impl PhaseSettings {
    /// Whether the body or a path refers to the step's output.
    pub fn uses_output(&self) -> bool {
        matches!(self.body, Some(Body::Output))
            || self.path.iter().chain(&self.status_path).any(Template::uses_output)
    }
}

impl<'a> Route<'a> {
    /// The configured method, or `POST`.
    pub fn method(self) -> Method {
        self.find_setting(|phase| phase.method).unwrap_or(Method::Post)
    }

    /// The configured body. The default is none for `GET` and `DELETE`, and otherwise the input.
    pub fn body(self) -> Body {
        self.find_setting(|phase| phase.body).unwrap_or_else(|| match self.method() {
            Method::Get | Method::Delete => Body::None,
            Method::Post | Method::Put | Method::Patch => Body::Input,
        })
    }

    /// The configured path, or `None` for the default.
    pub fn path(self) -> Option<&'a Template> {
        self.find_setting(|phase| phase.path.as_ref())
    }

    /// The configured path of the status request, or `None` for the default.
    pub fn status_path(self) -> Option<&'a Template> {
        self.find_setting(|phase| phase.status_path.as_ref())
    }

    /// Returns the outcome that `statuses` configures for `status`, if any.
    pub fn get_verdict(self, status: u16) -> Option<Verdict> {
        self.find_setting(|phase| phase.statuses.get(&status).copied())
    }

    /// Returns what `read` finds in the operation's table, or else in the shared table.
    fn find_setting<T>(self, read: impl Fn(&'a PhaseSettings) -> Option<T>) -> Option<T> {
        self.own.and_then(&read).or_else(|| self.shared.and_then(&read))
    }
}

impl Method {
    /// The method's name in upper case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "GET",
            Self::Post => "POST",
            Self::Put => "PUT",
            Self::Patch => "PATCH",
            Self::Delete => "DELETE",
        }
    }
}
