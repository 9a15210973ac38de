//! Weaver e-cology 9: the token handshake, and requests that pass along a chain of nodes.
//!
//! It fails authentication inside a 200, lets a session cookie override `userid`, mixes
//! string and number ids, pages its log ten rows at a time with the newest first, and
//! approves the next node on a repeat if the same person holds it. Its status names the
//! calling user's node, and it accepts a submit from a copy recipient as a comment.

mod api;
mod auth;
mod call;
mod options;
mod workflow;

use std::collections::BTreeMap;

use http::Method;
use serde_json::json;

pub use self::call::EcologyCall;
pub use self::options::EcologyOptions;
use self::workflow::Workflow;
pub use self::workflow::{Action, LogEntry, RequestOptions, RequestState};
use crate::server::{Reply, Request, Server, SimulatedSystem};
use crate::{Faults, Secret};

const FIRST_REQUEST_ID: u64 = 3_000_001;

/// A running e-cology simulator. Its methods panic on a request id that it did not issue.
pub struct Ecology(Server<Installation>);

impl Ecology {
    /// The required value of the secret in [`Ecology::participant_toml`].
    pub const SECRET: &str = auth::SECRET;
    /// The user who creates every request, and to whom a rejection returns it.
    pub const CREATOR: u64 = workflow::CREATOR;
    /// A user who receives a copy of every request at every node.
    pub const COPY_RECIPIENT: u64 = workflow::COPY_RECIPIENT;

    /// Starts a simulator with `options` on a free loopback port.
    pub async fn start(options: EcologyOptions) -> Self {
        let auth = auth::Auth::new(options.token_lifetime);
        Self(Server::start(Installation { options, auth, requests: BTreeMap::new() }).await)
    }

    /// The base URL, such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        self.0.url()
    }

    /// The fault injector, which can be reconfigured at any time.
    pub fn faults(&self) -> &Faults<EcologyCall> {
        self.0.faults()
    }

    /// Returns the host config of a participant `name` that reads `secret`. The text ends inside
    /// the participant's table, so keys such as `settle` can be appended.
    pub fn participant_toml(&self, name: &str, secret: Secret) -> String {
        let url = self.url();
        let secret = secret.to_toml();
        let app_id = auth::APP_ID;
        let public_key = auth::encode_public_key();
        format!(
            r#"[participants.{name}]
adapter = "builtin:ecology"
allow = ["{url}"]
cache = true
secrets.secret = {secret}
settings.url = "{url}"
settings.app_id = "{app_id}"
settings.public_key = "{public_key}"
settings.secret = "secret"
"#
        )
    }

    /// Starts a request with one node for each of `approvers`, and returns its id.
    pub fn create_request(&self, approvers: &[u64]) -> u64 {
        self.create_countersigned_request(&approvers.chunks(1).collect::<Vec<_>>())
    }

    /// Starts a request whose nodes each need the approval of all their users.
    pub fn create_countersigned_request(&self, nodes: &[&[u64]]) -> u64 {
        self.create_request_with(nodes, RequestOptions::default())
    }

    /// Like [`Ecology::create_countersigned_request`], in a workflow that has `options`.
    pub fn create_request_with(&self, nodes: &[&[u64]], options: RequestOptions) -> u64 {
        let requests = &mut self.0.system().requests;
        let id = FIRST_REQUEST_ID + requests.len() as u64;
        requests.insert(id, Workflow::start(nodes, options));
        id
    }

    /// Returns a snapshot of the state and log of request `id`.
    pub fn get_request_state(&self, id: u64) -> RequestState {
        self.0.system().requests[&id].state()
    }

    /// Applies `action` to request `id` as `user` would in the UI. False if it is not permitted.
    pub fn apply_action(&self, id: u64, user: u64, action: Action, remark: &str) -> bool {
        let mut system = self.0.system();
        system
            .requests
            .get_mut(&id)
            .expect("the request exists")
            .apply_action(user, action, remark, None)
    }

    /// Expires every token.
    pub fn expire_tokens(&self) {
        self.0.system().expire_sessions();
    }
}

/// The state of the simulated server.
struct Installation {
    options: EcologyOptions,
    auth: auth::Auth,
    requests: BTreeMap<u64, Workflow>,
}

impl SimulatedSystem for Installation {
    type Call = EcologyCall;

    /// Identifies the e-cology call by the method and path of `request`. `None` if it is unknown.
    fn classify(request: &Request) -> Option<EcologyCall> {
        let action = request.path.strip_prefix("/api/workflow/paService/");
        match (&request.method, action.unwrap_or(&request.path)) {
            (&Method::POST, "/api/ec/dev/auth/applytoken") => Some(EcologyCall::Token),
            (&Method::POST, "submitRequest") => Some(EcologyCall::Submit),
            (&Method::POST, "rejectRequest") => Some(EcologyCall::Reject),
            (&Method::GET, "getRequestStatus") => Some(EcologyCall::Status),
            (&Method::GET, "getRequestOperatorInfo") => Some(EcologyCall::Operators),
            (&Method::GET, "getRequestLog") => Some(EcologyCall::Log),
            _ => None,
        }
    }

    /// Issues a token, or authenticates `request` and runs `call`. Failures also have status 200.
    fn handle(&mut self, call: EcologyCall, request: &Request, must_refuse: bool) -> Reply {
        if call == EcologyCall::Token {
            return Reply::json(200, self.auth.issue_token(request));
        }
        match self.auth.authenticate(request) {
            Ok(user) => {
                let body = api::handle_request(
                    &mut self.requests,
                    &self.options,
                    call,
                    request,
                    user,
                    must_refuse,
                );
                Reply::json(200, body).header("set-cookie", auth::build_session_cookie(user))
            }
            Err(failure) => Reply::json(200, failure),
        }
    }

    /// Expires every issued token.
    fn expire_sessions(&mut self) {
        self.auth.expire_tokens();
    }

    /// Builds e-cology's `SYSTEM_INNER_ERROR` reply, which has status 200.
    fn build_internal_error() -> Reply {
        Reply::json(200, json!({"code": "SYSTEM_INNER_ERROR", "errMsg": {}}))
    }
}
