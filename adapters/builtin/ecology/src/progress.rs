//! Builds a step's output: how far one logged decision moved its request.

use assent_adapter::{Error, Json, Result};
use builtin_bpm::DecisionOutput;

use crate::id::NodeId;
use crate::log::{LogRow, LogType};
use crate::workflow::{Operator, Status, Workflow, list_pending_users};

/// A decision's log row, and the automatic approvals that it caused.
pub struct Progress<'a> {
    /// The request's status, read before the log.
    status: &'a Status,
    own_row: &'a LogRow,
    /// The last of the automatic approvals that directly follow `own_row`, or else `own_row`.
    last_row: &'a LogRow,
    /// Whether no row after `last_row` moved the request.
    is_last_move: bool,
}

impl<'a> Progress<'a> {
    /// `rows` is the whole log, oldest first, and `rows[own_index]` is the decision.
    pub fn new(status: &'a Status, rows: &'a [LogRow], own_index: usize) -> Self {
        let own_row = &rows[own_index];
        let mut progress = Self { status, own_row, last_row: own_row, is_last_move: true };
        for (index, row) in rows.iter().enumerate().skip(own_index + 1) {
            if !row.is_move() {
                continue;
            }
            if own_row.log_type != LogType::Approval || !may_be_automatic(row, &rows[..index]) {
                progress.is_last_move = false;
                break;
            }
            progress.last_row = row;
        }
        progress
    }

    /// Builds the step's output. Fails with a retry while an automatic move is pending, because
    /// `"finished": false` cannot be corrected later.
    pub fn build_output(
        &self,
        workflow: &Workflow,
        is_auto_approval_announced: bool,
    ) -> Result<Json> {
        let Self { status, own_row, last_row, .. } = self;
        let destination = last_row.destination.filter(|node| Some(*node) != last_row.node);
        let is_last_approval = self.is_last_move && own_row.log_type == LogType::Approval;
        if is_last_approval && !status.is_archived() {
            if status.is_at_robot_node() {
                return Err(Error::retry("the request is at an automatic node or a wait node"));
            }
            if is_auto_approval_announced && last_row.id == own_row.id {
                return Err(Error::retry("e-cology has yet to log its automatic approval"));
            }
        }
        let needs_operators = is_last_approval || destination.is_none();
        let operators = if needs_operators { workflow.list_operators()? } else { Vec::new() };
        let finished = is_last_approval && self.has_archived_request(destination, &operators)?;
        let next_reviewers = match destination {
            _ if finished => Vec::new(),
            Some(_) => last_row.receivers.clone(),
            // The node waits for more signatures.
            None => list_pending_users(&operators, last_row.node),
        };
        let output = DecisionOutput {
            finished,
            next_reviewers,
            node: own_row.node,
            next_node: destination.or(last_row.node),
            record: own_row.id,
        };
        Ok(output.to_json())
    }

    /// Whether the approval that is the log's last move archived the request. `destination` is
    /// `None` if the request stayed at its node. `operators` must be read after the log.
    fn has_archived_request(
        &self,
        destination: Option<NodeId>,
        operators: &[Operator],
    ) -> Result<bool> {
        if !self.status.is_archived() {
            // A stalled submit can take effect between the reads of the status and of the log.
            return match operators.iter().any(Operator::is_pending) {
                true => Ok(false),
                false => Err(Error::retry("the request has no reviewer, and was not archived")),
            };
        }
        if destination.is_none() {
            return Err(Error::refused(format!(
                "the request is archived, but its last move, log row {}, names no other node in \
                 destnodeid; check whether that approval archived it, or set `lookup_user` if \
                 later rows are hidden",
                self.last_row.id
            )));
        }
        // The log can hide a later approval from this user. The operators still show that
        // someone acted at the destination, and that the archive is another node.
        let (at_destination, elsewhere): (Vec<_>, Vec<_>) =
            operators.iter().partition(|operator| operator.node == destination);
        let has_hidden_move = at_destination.iter().any(|operator| operator.is_done())
            && !at_destination.iter().any(|operator| operator.is_in_archive())
            && elsewhere.iter().any(|operator| operator.is_in_archive());
        Ok(!has_hidden_move)
    }
}

/// Whether `row` may be an automatic approval, given the `earlier_rows` of the log.
///
/// A workflow can approve automatically at a robot node, or for a user who approved before. The
/// log does not distinguish the latter from that user's manual approval. Counting both is safe,
/// because no step owns a row without a marker, so at most one step reports `finished`.
fn may_be_automatic(row: &LogRow, earlier_rows: &[LogRow]) -> bool {
    let has_approved_before = |user| {
        earlier_rows
            .iter()
            .any(|earlier| earlier.log_type == LogType::Approval && earlier.is_by(user))
    };
    row.log_type == LogType::Approval
        && !row.has_any_marker()
        && (row.is_by_robot || row.operators.into_iter().flatten().any(has_approved_before))
}
