//! The state machine of one request: from its creator, through its approvers, to the archive.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::offset;

/// The user who creates every request.
pub const CREATOR: u64 = 1;
/// The user who receives a copy of every request.
pub const COPY_RECIPIENT: u64 = 9999;

/// How a request's workflow is configured.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestOptions {
    /// A form field that each approval must set. It is checked only with `judgeFormMustInput`.
    pub required_field: Option<&'static str>,
    /// An action attached to each node fails every approval that arrives through the API.
    pub vetoes_approvals: bool,
    /// The approvers' nodes are ad hoc nodes, with the ids -101, -102 and so on.
    pub has_ad_hoc_nodes: bool,
    /// Approves automatically for a user who has already approved at an earlier node.
    pub auto_approves: bool,
}

/// What a user can do to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Submits the request from the creator's node.
    Submit,
    /// Approves. The request advances once all of the node's users have approved.
    Approve,
    /// Returns the request to an earlier node.
    Reject,
    /// Saves a remark, and moves nothing.
    Save,
    /// What the submit of a copy recipient becomes. It moves nothing.
    Comment,
}

/// A row of a request's log.
#[derive(Clone, Debug)]
pub struct LogEntry {
    /// The acting user.
    pub user: u64,
    /// The action taken.
    pub action: Action,
    /// The request's node before the action.
    pub node: i64,
    /// The request's node after the action.
    pub destination: i64,
    /// The users that the request was sent to. In the archive, that is the creator.
    pub receivers: Vec<u64>,
    /// The remark, as HTML.
    pub remark: String,
    /// The day in the server's time zone, UTC+8.
    pub date: Date,
}

/// A snapshot of a request.
#[derive(Clone, Debug)]
pub struct RequestState {
    /// The id of its current node.
    pub node: i64,
    /// Whether it has passed its last approver.
    pub archived: bool,
    /// The users who have yet to act at its current node.
    pub reviewers: Vec<u64>,
    /// The log, oldest first, starting with the creator's submit.
    pub log: Vec<LogEntry>,
}

impl RequestState {
    /// Returns the user of each approval in the log, in order.
    pub fn approvals(&self) -> Vec<u64> {
        let approvals = self.log.iter().filter(|entry| entry.action == Action::Approve);
        approvals.map(|entry| entry.user).collect()
    }
}

/// One user's task at one node. Rows remain after the user has acted.
pub struct Operator {
    pub user: u64,
    pub node: i64,
    pub is_pending: bool,
}

/// One request and its route.
pub struct Workflow {
    pub options: RequestOptions,
    /// The users of each node, from the creator's to the archive.
    nodes: Vec<Vec<u64>>,
    /// The index of the current node in `nodes`.
    position: usize,
    pub operators: Vec<Operator>,
    pub log: Vec<LogEntry>,
}

impl Workflow {
    /// Creates a request with one node for each group of `approvers`, and submits it.
    pub fn start(approvers: &[&[u64]], options: RequestOptions) -> Self {
        let creator: &[&[u64]] = &[&[CREATOR]];
        let nodes = [creator, approvers, creator].concat().into_iter().map(Vec::from).collect();
        let mut workflow =
            Self { options, nodes, position: 0, operators: Vec::new(), log: Vec::new() };
        workflow.enter_node(0);
        workflow.apply_action(CREATOR, Action::Submit, "", None);
        workflow
    }

    /// The id of the current node.
    pub fn node(&self) -> i64 {
        self.get_node_id(self.position)
    }

    /// Returns the id of the node at `position`, which is negative for an ad hoc node.
    fn get_node_id(&self, position: usize) -> i64 {
        let is_ad_hoc =
            self.options.has_ad_hoc_nodes && (1..self.nodes.len() - 1).contains(&position);
        (100 + position as i64) * if is_ad_hoc { -1 } else { 1 }
    }

    /// Whether the request is at its creator's node.
    pub fn is_at_creator(&self) -> bool {
        self.position == 0
    }

    /// Whether the request has passed its last approver.
    pub fn is_archived(&self) -> bool {
        self.position == self.nodes.len() - 1
    }

    /// The users who have yet to act at the current node.
    pub fn reviewers(&self) -> Vec<u64> {
        self.operators.iter().filter(|row| row.is_pending).map(|row| row.user).collect()
    }

    /// Returns a snapshot of the request.
    pub fn state(&self) -> RequestState {
        RequestState {
            node: self.node(),
            archived: self.is_archived(),
            reviewers: self.reviewers(),
            log: self.log.clone(),
        }
    }

    /// Applies `action` as `user` and logs it with `remark`. A rejection returns to `target_node`,
    /// or to the creator. Returns false, with nothing changed, if the action is not permitted.
    pub fn apply_action(
        &mut self,
        user: u64,
        action: Action,
        remark: &str,
        target_node: Option<i64>,
    ) -> bool {
        if user == COPY_RECIPIENT && action != Action::Reject {
            self.append_log(user, Action::Comment, self.node(), Vec::new(), remark);
            return true;
        }
        let Some(task_index) =
            self.operators.iter().position(|task| task.is_pending && task.user == user)
        else {
            return false;
        };
        let node = self.node();
        let (action, receivers) = match action {
            Action::Save | Action::Comment => (action, Vec::new()),
            Action::Reject => {
                let is_target =
                    |earlier: &usize| target_node.is_none_or(|id| id == self.get_node_id(*earlier));
                let Some(earlier) = (0..self.position).find(is_target) else { return false };
                (action, self.enter_node(earlier))
            }
            Action::Submit | Action::Approve => {
                let action = if self.is_at_creator() { Action::Submit } else { Action::Approve };
                self.operators[task_index].is_pending = false;
                let is_done = self.reviewers().is_empty();
                (action, if is_done { self.enter_node(self.position + 1) } else { Vec::new() })
            }
        };
        self.append_log(user, action, node, receivers, remark);
        if self.options.auto_approves && action == Action::Approve {
            let approvers = self.state().approvals();
            if let Some(user) =
                self.reviewers().into_iter().find(|reviewer| approvers.contains(reviewer))
            {
                self.apply_action(user, Action::Approve, "", None);
            }
        }
        true
    }

    /// Logs an `action` taken at `node`, with the current node as its destination.
    fn append_log(
        &mut self,
        user: u64,
        action: Action,
        node: i64,
        receivers: Vec<u64>,
        remark: &str,
    ) {
        let destination = self.node();
        let remark = remark.to_owned();
        let date = offset(8).to_datetime(Timestamp::now()).date();
        self.log.push(LogEntry { user, action, node, destination, receivers, remark, date });
    }

    /// Moves to the node at `position`, replaces the pending tasks and returns the node's users.
    fn enter_node(&mut self, position: usize) -> Vec<u64> {
        self.position = position;
        self.operators.iter_mut().for_each(|row| row.is_pending = false);
        let node = self.node();
        let is_pending = !self.is_archived();
        let users = self.nodes[position].clone();
        self.operators.extend(users.iter().map(|&user| Operator { user, node, is_pending }));
        users
    }
}
