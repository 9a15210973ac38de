//! The bodies of the calls under `/api/workflow/paService/`.

use std::collections::BTreeMap;

use http::Method;
use serde_json::{Value, json};

use super::call::EcologyCall;
use super::options::EcologyOptions;
use super::workflow::{Action, COPY_RECIPIENT, LogEntry, Operator, Workflow};
use crate::server::{self, Request};

const MAX_PAGE_SIZE: u64 = 10;

/// Handles the authenticated `request` of kind `call` from `user`, and returns the reply's body.
/// With `must_refuse`, a write fails with `NO_PERMISSION`.
pub fn handle_request(
    requests: &mut BTreeMap<u64, Workflow>,
    options: &EcologyOptions,
    call: EcologyCall,
    request: &Request,
    user: u64,
    must_refuse: bool,
) -> Value {
    let mut parameters = request.query.clone();
    let is_form = request.header("content-type").starts_with("application/x-www-form-urlencoded");
    if request.method == Method::POST && is_form {
        parameters.extend(server::parse_form(&request.body));
    }
    let id_name = if call == EcologyCall::Operators { "requestid" } else { "requestId" };
    let id = parameters.get(id_name).and_then(|id| id.parse().ok());
    let Some(workflow) = id.and_then(|id| requests.get_mut(&id)) else {
        return json!({"code": "PARAM_ERROR", "errMsg": {"errParam_requestid": id}});
    };
    let Ok(other_params) = parameters.get("otherParams").map_or(Ok(json!({})), |text| text.parse())
    else {
        return json!({"code": "PARAM_ERROR", "errMsg": {"errParam": "otherParams"}});
    };
    let action = match call {
        EcologyCall::Status => return build_status_body(workflow, user),
        EcologyCall::Operators => return build_operators_body(workflow),
        EcologyCall::Log => return build_log_body(workflow, &other_params),
        EcologyCall::Reject => Action::Reject,
        _ if other_params["src"] == "save" => Action::Save,
        _ => Action::Approve,
    };
    let remark = parameters.get("remark").filter(|_| !options.discards_remarks);
    let remark = remark.map_or("", String::as_str);
    let build_denial = || {
        let mut body = build_failure("NO_PERMISSION", "NO_REQUEST_SUBMIT_PERMISSION");
        body["errMsg"] = json!({"isremark": 2});
        body
    };
    if must_refuse {
        return build_denial();
    }
    if action == Action::Approve && workflow.reviewers().contains(&user) {
        let fields = parameters.get("mainData").and_then(|text| text.parse::<Value>().ok());
        let fields = fields.as_ref().and_then(Value::as_array).into_iter().flatten();
        let mut names = fields.map(|field| &field["fieldName"]);
        let is_missing = workflow
            .options
            .required_field
            .is_some_and(|required| !names.any(|name| name == required));
        if is_missing && other_params["judgeFormMustInput"] == "1" {
            return build_failure("FAIL", "JUDGE_MUST_INPUT");
        }
        if workflow.options.vetoes_approvals {
            return build_failure("SYSTEM_INNER_ERROR", "AFTER_NODE_OPERATE_EX_FAIL");
        }
    }
    let row_count = workflow.log.len();
    if !workflow.apply_action(user, action, remark, other_params["RejectToNodeid"].as_i64()) {
        return build_denial();
    }
    let auto_approval = if workflow.log.len() > row_count + 1 { "1" } else { "0" };
    let details = json!({"msgInfo": {}, "otherParams": {"doAutoApprove": auto_approval}});
    json!({"code": "SUCCESS", "errMsg": {}, "reqFailMsg": details})
}

/// Builds a failure body with `code`, and `failure_type` as its `msgType`.
fn build_failure(code: &str, failure_type: &str) -> Value {
    json!({"code": code, "errMsg": {}, "reqFailMsg": {"msgInfo": {}, "msgType": failure_type}})
}

/// Builds the body of `getRequestStatus`, which has no `code`. The node type is the request's, but
/// the node is that of `user`'s task.
fn build_status_body(workflow: &Workflow, user: u64) -> Value {
    let node_type = match (workflow.is_at_creator(), workflow.is_archived()) {
        (true, _) => "0",
        (_, true) => "3",
        _ => "1",
    };
    let (node, isremark) = match workflow.operators.iter().rfind(|task| task.user == user) {
        Some(task) => (task.node, get_isremark(workflow, task)),
        None if user == COPY_RECIPIENT => (workflow.node(), 9),
        None => (workflow.node(), -1),
    };
    let data = json!({
        "currentNodeId": node.to_string(),
        "currentNodeType": node_type,
        "isremark": isremark,
        "status": "出口1",
    });
    json!({"data": data, "errMsg": {}})
}

/// Returns e-cology's state code for `task`: 0 is pending, 2 is done and 4 is archived.
fn get_isremark(workflow: &Workflow, task: &Operator) -> i8 {
    match (task.is_pending, workflow.is_archived() && task.node == workflow.node()) {
        (true, _) => 0,
        (_, true) => 4,
        _ => 2,
    }
}

/// Builds the body of `getRequestOperatorInfo`: every task, and the copy recipient.
fn build_operators_body(workflow: &Workflow) -> Value {
    let row = |task: &Operator| json!({"userid": task.user, "nodeid": task.node, "isremark": get_isremark(workflow, task)});
    let mut rows: Vec<_> = workflow.operators.iter().map(row).collect();
    rows.push(json!({"userid": COPY_RECIPIENT, "nodeid": workflow.node(), "isremark": 9}));
    json!({"code": "SUCCESS", "data": rows, "errMsg": {}})
}

/// Builds the page of `getRequestLog` that `paging` selects, newest first.
fn build_log_body(workflow: &Workflow, paging: &Value) -> Value {
    let size = paging["pageSize"].as_u64().unwrap_or(MAX_PAGE_SIZE).min(MAX_PAGE_SIZE);
    let skipped = paging["pageNumber"].as_u64().unwrap_or(1).saturating_sub(1).saturating_mul(size);
    let row = |(index, entry): (usize, &LogEntry)| {
        let receivers: Vec<_> = entry.receivers.iter().map(u64::to_string).collect();
        json!({
            // The ids reach four digits at the third row, so that they do not sort as text.
            "id": (998 + index).to_string(),
            "operator": entry.user.to_string(),
            "agentorbyagentid": "-1",
            "nodeid": entry.node.to_string(),
            "destnodeid": entry.destination.to_string(),
            "logtype": match entry.action {
                Action::Approve => "0",
                Action::Save => "1",
                Action::Submit => "2",
                Action::Reject => "3",
                Action::Comment => "9",
            },
            "operatedate": entry.date.to_string(),
            "remarkHtml": format!("<p>{}</p>", entry.remark),
            "receivedPersonids": receivers.join(","),
        })
    };
    let newest_first = workflow.log.iter().enumerate().rev();
    let rows: Vec<_> = newest_first.skip(skipped as usize).take(size as usize).map(row).collect();
    json!({"code": "SUCCESS", "data": rows, "errMsg": {}})
}
