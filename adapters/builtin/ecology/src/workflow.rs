//! The calls under `/api/workflow/paService/`, for one request.

use std::collections::{BTreeMap, BTreeSet};

use assent_adapter::http::Request;
use assent_adapter::{Call, Error, Json, Result, json};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::id::{Id, NodeId};
use crate::log::{Fields, LogRow};
use crate::session;
use crate::settings::Settings;

const PAGE_SIZE: usize = 100;
/// A server may ignore or cap the requested page size, so only a page shorter than this default
/// is certain to be the last.
const DEFAULT_PAGE_SIZE: usize = 10;
const MAX_PAGES: usize = 200;

/// A client for one workflow request, acting as `user`.
pub struct Workflow<'a> {
    pub settings: &'a Settings,
    pub call: &'a Call,
    pub request_id: Id,
    pub user: Id,
}

/// The data of `getRequestStatus`.
#[derive(Deserialize)]
pub struct Status {
    /// The node of the reading user's task, and the request's only if the user has none.
    #[serde(rename = "currentNodeId")]
    pub user_node: NodeId,
    /// The type of the request's node.
    #[serde(rename = "currentNodeType")]
    node_type: Json,
    /// The state of the reading user's task.
    isremark: Option<Json>,
}

impl Status {
    pub fn is_at_creator(&self) -> bool {
        self.has_node_type(&["0"])
    }

    pub fn is_archived(&self) -> bool {
        self.has_node_type(&["3"])
    }

    /// Whether the request is at a wait node or an automatic node, which no user holds.
    pub fn is_at_robot_node(&self) -> bool {
        self.has_node_type(&["5", "6"])
    }

    /// Returns the user's `isremark` if a submit would only record a comment, because the
    /// request was forwarded, copied or circulated to the user. `None` otherwise.
    pub fn comment_only_state(&self) -> Option<String> {
        let state = self.isremark.as_ref()?.scalar_text()?;
        ["1", "8", "9", "11"].contains(&state.as_str()).then_some(state)
    }

    /// Whether `currentNodeType` is one of `types`.
    fn has_node_type(&self, types: &[&str]) -> bool {
        self.node_type.scalar_text().is_some_and(|text| types.contains(&text.as_str()))
    }
}

/// One user's task at one node. Rows remain after the user has acted.
pub struct Operator {
    pub user: Option<Id>,
    pub node: Option<NodeId>,
    /// The task's state: `0` is pending, `2` is done and `4` is archived.
    isremark: String,
}

impl Operator {
    /// Whether the user has yet to act.
    pub fn is_pending(&self) -> bool {
        self.isremark == "0"
    }

    /// Whether the user has acted.
    pub fn is_done(&self) -> bool {
        self.isremark == "2"
    }

    /// Whether the task is at the archive node.
    pub fn is_in_archive(&self) -> bool {
        self.isremark == "4"
    }
}

/// The users who have yet to act at `node`, or at any node if it is `None`.
pub fn list_pending_users(operators: &[Operator], node: Option<NodeId>) -> Vec<Id> {
    let pending = operators
        .iter()
        .filter(|operator| operator.is_pending() && (node.is_none() || operator.node == node));
    pending.filter_map(|operator| operator.user).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The result of a call, from the reply's `code` and `reqFailMsg.msgType`.
pub enum CallResult {
    /// The call succeeded. Contains the whole body.
    Success(Json),
    /// The call failed validation, and the request did not move.
    Denied(String),
    /// An action that is attached to a node stopped the submit.
    Vetoed(String),
}

impl<'a> Workflow<'a> {
    pub fn new(settings: &'a Settings, call: &'a Call, request_id: Id, user: Id) -> Self {
        Self { settings, call, request_id, user }
    }

    /// Posts `form` and the request id to the endpoint `action` as the acting user.
    pub fn post_action(&self, action: &str, form: &[(&str, String)]) -> Result<CallResult> {
        let request_id = self.request_id.to_string();
        let body = session::send_as_user(self.settings, self.call, self.user, || {
            let form = form.iter().map(|(name, value)| (*name, value.as_str()));
            Request::post(self.build_action_url(action))
                .form(form.chain([("requestId", request_id.as_str())]))
                .header("content-type", "application/x-www-form-urlencoded; charset=utf-8")
        })?;
        parse_call_result(action, body)
    }

    /// The user as whom the log and the operators are read.
    pub fn lookup_user(&self) -> Id {
        self.settings.lookup_user.unwrap_or(self.user)
    }

    /// Fetches the request's status as `user` sees it.
    pub fn get_status(&self, user: Id) -> Result<Status> {
        self.fetch_data(user, "getRequestStatus", &[])
    }

    /// Fetches every user's task at every node that the request has reached.
    pub fn list_operators(&self) -> Result<Vec<Operator>> {
        // This call is documented with `requestid`, and known to work with `requestId`.
        let query = [("requestid", self.request_id.to_string())];
        let rows: Vec<Fields> =
            self.fetch_data(self.lookup_user(), "getRequestOperatorInfo", &query)?;
        let parse_row = |row: &Fields| Operator {
            user: row.get("userid").and_then(Id::from_json),
            node: row.get("nodeid").and_then(NodeId::from_json),
            isremark: row.get("isremark").and_then(Json::scalar_text).unwrap_or_default(),
        };
        Ok(rows.iter().map(parse_row).collect())
    }

    /// Fetches all pages of the log. Returns the rows oldest first, whatever the server's order.
    pub fn read_log(&self) -> Result<Vec<LogRow>> {
        let mut rows = BTreeMap::new();
        for page_number in 1..=MAX_PAGES {
            let paging = json!({"pageSize": PAGE_SIZE, "pageNumber": page_number}).to_string();
            let page: Vec<Fields> =
                self.fetch_data(self.lookup_user(), "getRequestLog", &[("otherParams", paging)])?;
            let previous_row_count = rows.len();
            for fields in &page {
                let row = LogRow::new(fields)?;
                rows.insert(row.id, row);
            }
            if page.len() < DEFAULT_PAGE_SIZE || rows.len() == previous_row_count {
                return Ok(rows.into_values().collect());
            }
        }
        Err(Error::refused(format!("the log has more than {MAX_PAGES} pages")))
    }

    /// Gets the endpoint `action` with `query` as `user`, and parses the reply's `data`.
    fn fetch_data<T: DeserializeOwned>(
        &self,
        user: Id,
        action: &str,
        query: &[(&str, String)],
    ) -> Result<T> {
        let body = session::send_as_user(self.settings, self.call, user, || {
            let request = Request::get(self.build_action_url(action))
                .query("requestId", &self.request_id.to_string());
            query.iter().fold(request, |request, (name, value)| request.query(name, value))
        })?;
        match parse_call_result(action, body)? {
            CallResult::Success(body) => {
                let data = body.pointer("/data").unwrap_or_else(|| ().into());
                data.parse().map_err(|error| error.context(action))
            }
            CallResult::Denied(reason) | CallResult::Vetoed(reason) => Err(Error::refused(reason)),
        }
    }

    /// Returns the URL of the endpoint `action`.
    fn build_action_url(&self, action: &str) -> String {
        self.settings.build_url(&format!("/api/workflow/paService/{action}"))
    }
}

/// Classifies the reply `body` of the endpoint `action`. An unrecognized code is a retry error.
fn parse_call_result(action: &str, body: Json) -> Result<CallResult> {
    let get_text = |pointer| body.pointer(pointer).and_then(|field| field.scalar_text());
    let reason = || format!("{action}: {}", body.as_str().chars().take(1000).collect::<String>());
    let failure_type = get_text("/reqFailMsg/msgType").unwrap_or_default();
    match get_text("/code").as_deref() {
        Some("SUCCESS") => Ok(CallResult::Success(body)),
        // The status call can leave `code` out.
        None if body.pointer("/data").is_some() => Ok(CallResult::Success(body)),
        Some("NO_PERMISSION" | "PARAM_ERROR" | "USER_EXCEPTION") => {
            Ok(CallResult::Denied(reason()))
        }
        Some("FAIL") if failure_type == "JUDGE_MUST_INPUT" => Ok(CallResult::Denied(reason())),
        Some("SYSTEM_INNER_ERROR") if failure_type.ends_with("_NODE_OPERATE_EX_FAIL") => {
            Ok(CallResult::Vetoed(reason()))
        }
        _ => Err(Error::retry(reason())),
    }
}
