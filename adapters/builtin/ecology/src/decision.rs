//! `approve` and `reject`: sends one submit, and builds the output from the log row it wrote.
//!
//! The output describes this decision's effect, however late it is read. The request's current
//! state cannot be used for that, because a later approval may have archived the request.

use std::collections::BTreeMap;
use std::time::Duration;

use assent_adapter::{Call, Error, Json, Outcome, Resolution, Result, cache, json};
use builtin_bpm::Verdict;
use serde::{Deserialize, Serialize};

use crate::id::{Id, NodeId};
use crate::log::{self, LogRow, LogType};
use crate::progress::Progress;
use crate::settings::Settings;
use crate::workflow::{CallResult, Status, Workflow};

/// How long a confirmed submit is cached while the log does not show it.
const CONFIRMATION_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// The cached confirmation's value if the reply announced an automatic approval.
const AUTO_APPROVAL: &str = "auto";

/// The input of `approve` and `reject`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    request_id: Id,
    user: Option<Id>,
    /// If set, the step is refused unless the user's task is at this node.
    node: Option<NodeId>,
    remark: Option<String>,
    /// Form fields to set. Only `approve` accepts them.
    #[serde(default)]
    fields: BTreeMap<String, Json>,
    /// The node to return the request to. Only `reject` accepts it.
    to_node: Option<NodeId>,
}

/// The result of searching the request's log for a step's marker.
enum LogLookup {
    /// The log has the decision. Contains the step's output.
    Decision(Json),
    /// The marker is on a comment, because the user was not a reviewer.
    Comment,
    /// No row has the marker. The status was read before the log.
    Missing(Status, Vec<LogRow>),
}

/// One `approve` or `reject` step on one request.
pub struct Decision<'a> {
    workflow: Workflow<'a>,
    verdict: Verdict,
    input: Input,
    /// The text in the remark that identifies this step's log row.
    marker: String,
}

impl<'a> Decision<'a> {
    /// Parses the input of `call`. Refuses an invalid input or a missing acting user.
    pub fn new(settings: &'a Settings, call: &'a Call, verdict: Verdict) -> Result<Self> {
        let input: Input = call.input()?;
        match verdict {
            Verdict::Approve if input.to_node.is_some() => Err("only `reject` takes `to_node`"),
            Verdict::Reject if !input.fields.is_empty() => Err("only `approve` takes `fields`"),
            _ => Ok(()),
        }
        .map_err(|problem| Error::refused(format!("bad input: {problem}")))?;
        let user = settings.get_acting_user(call, input.user)?;
        let workflow = Workflow::new(settings, call, input.request_id, user);
        Ok(Self { workflow, verdict, input, marker: log::build_marker(call) })
    }

    /// Submits the decision unless an earlier attempt is in the log, and returns the outcome.
    pub fn perform(&self) -> Result<Outcome> {
        // An HTTP request that outlived `settle` may have taken effect after `resolve` ran.
        if self.workflow.call.attempt > 1
            && let LogLookup::Decision(output) = self.find_record()?
        {
            return Ok(Outcome::applied(output));
        }
        self.check_task()?;
        let veto = match self.send_submit()? {
            CallResult::Denied(reason) => return Ok(Outcome::refused(reason)),
            CallResult::Vetoed(reason) => Some(reason),
            CallResult::Success(body) => {
                let flag = body.pointer("/reqFailMsg/otherParams/doAutoApprove");
                let is_automatic =
                    flag.and_then(|value| value.scalar_text()).is_some_and(|value| value == "1");
                let value = if is_automatic { AUTO_APPROVAL } else { "" };
                cache::set(&self.confirmation_key(), value, CONFIRMATION_TTL);
                None
            }
        };
        let record = self.find_record().map_err(|error| error.context("after the submit"))?;
        Ok(match (record, veto) {
            // The next node's action can fail after the request has moved.
            (LogLookup::Decision(output), _) => Outcome::applied(output),
            (_, Some(reason)) => Outcome::refused(reason),
            (LogLookup::Comment, None) => Outcome::refused(format!(
                "user {} is not a reviewer, so e-cology recorded only a comment",
                self.workflow.user
            )),
            (LogLookup::Missing(..), None) => {
                Outcome::unknown("the decision was submitted, but the log does not show it")
            }
        })
    }

    /// Determines from the log whether the decision took effect.
    pub fn resolve(&self) -> Result<Resolution> {
        let (status, rows) = match self.find_record()? {
            LogLookup::Decision(output) => return Ok(Resolution::applied(output)),
            LogLookup::Comment => return Ok(Resolution::NotApplied),
            LogLookup::Missing(status, rows) => (status, rows),
        };
        let user = self.workflow.user;
        let first_attempt_at = self.workflow.call.first_attempt_at;
        // A server that filters or truncates remarks logs the decision without its marker.
        let unmarked = rows.iter().rfind(|row| {
            row.log_type == self.expected_log_type()
                && row.is_by(user)
                && !row.has_any_marker()
                && row.may_be_after(first_attempt_at)
                && self.input.node.is_none_or(|node| row.node == Some(node))
        });
        if let Some(row) = unmarked {
            return Ok(Resolution::cannot_tell(format!(
                "log row {} by user {user} has no marker, but may be this step's; check whether \
                 e-cology removed [{}] from its remark",
                row.id, self.marker
            )));
        }
        if cache::get(&self.confirmation_key()).is_some() {
            return Err(Error::retry("the decision was submitted, but the log does not show it"));
        }
        if rows.is_empty() && !status.is_at_creator() {
            return Ok(Resolution::cannot_tell(format!(
                "the log is hidden from user {}; set `lookup_user` to a monitor of the workflow",
                self.workflow.lookup_user()
            )));
        }
        Ok(Resolution::NotApplied)
    }

    /// Refuses a user who cannot decide, or whose task is not at the input's `node`. The
    /// server itself refuses a user who has no open task.
    fn check_task(&self) -> Result<()> {
        let user = self.workflow.user;
        let status = self.workflow.get_status(user)?;
        if let Some(state) = status.comment_only_state() {
            return Err(Error::refused(format!(
                "user {user} is not a reviewer, and can only comment on the request (isremark \
                 {state})"
            )));
        }
        match self.input.node {
            Some(NodeId(expected)) if expected != status.user_node.0 => {
                Err(Error::refused(format!(
                    "the task of user {user} is at node {}, not {expected}",
                    status.user_node.0
                )))
            }
            _ => Ok(()),
        }
    }

    /// Sends `submitRequest` or `rejectRequest`, with the marker appended to the remark.
    fn send_submit(&self) -> Result<CallResult> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Field<'a> {
            field_name: &'a str,
            field_value: &'a Json,
        }
        let remark = escape_html(self.input.remark.as_deref().unwrap_or_default());
        let remark = format!("{remark} [{}]", self.marker).trim_start().to_owned();
        let (action, parameters) = match (self.verdict, self.input.to_node) {
            (Verdict::Approve, _) => {
                ("submitRequest", json!({"src": "submit", "judgeFormMustInput": "1"}))
            }
            (Verdict::Reject, None) => ("rejectRequest", json!({})),
            (Verdict::Reject, Some(NodeId(node))) => {
                ("rejectRequest", json!({"RejectToType": 0, "RejectToNodeid": node}))
            }
        };
        let mut form = vec![("remark", remark), ("otherParams", parameters.to_string())];
        if !self.input.fields.is_empty() {
            let fields = self.input.fields.iter();
            let fields = fields.map(|(field_name, field_value)| Field { field_name, field_value });
            form.push(("mainData", Json::of(&fields.collect::<Vec<_>>())?.into_string()));
        }
        self.workflow.post_action(action, &form)
    }

    /// Searches the log for this step's row. Fails if the row has an unexpected `logtype`.
    fn find_record(&self) -> Result<LogLookup> {
        // The status comes first, so that the log holds every move which the status reflects.
        let status = self.workflow.get_status(self.workflow.lookup_user())?;
        let rows = self.workflow.read_log()?;
        let is_own = |row: &LogRow| row.is_by(self.workflow.user) && row.has_marker(&self.marker);
        let expected = self.expected_log_type();
        let Some(index) = rows.iter().position(|row| is_own(row) && row.log_type == expected)
        else {
            return match rows.iter().rfind(|row| is_own(row) && row.log_type != LogType::Saved) {
                None => Ok(LogLookup::Missing(status, rows)),
                Some(row) if row.log_type == LogType::Comment => {
                    cache::delete(&self.confirmation_key());
                    Ok(LogLookup::Comment)
                }
                Some(row) => Err(Error::refused(format!(
                    "log row {} has this step's marker, but an unexpected logtype",
                    row.id
                ))),
            };
        };
        let is_auto_approval_announced =
            cache::get(&self.confirmation_key()).is_some_and(|value| value == AUTO_APPROVAL);
        let progress = Progress::new(&status, &rows, index);
        let output = progress.build_output(&self.workflow, is_auto_approval_announced)?;
        cache::delete(&self.confirmation_key());
        Ok(LogLookup::Decision(output))
    }

    fn expected_log_type(&self) -> LogType {
        match self.verdict {
            Verdict::Approve => LogType::Approval,
            Verdict::Reject => LogType::Rejection,
        }
    }

    /// The cache key that records a confirmed submit until the log shows it.
    fn confirmation_key(&self) -> String {
        self.workflow.settings.build_cache_key(&self.marker)
    }
}

/// Escapes `text` for a remark, which is HTML: an unescaped `<!--` would hide the marker.
fn escape_html(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace('"', "&quot;").replace('\n', "<br>")
}
