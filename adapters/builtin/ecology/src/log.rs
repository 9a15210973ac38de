//! The rows of a request's log, and the marker that ties a row to a step.

use std::collections::BTreeMap;

use assent_adapter::{Call, Error, Json, Result};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use rsa::sha2::{Digest, Sha256};

use crate::id::{Id, NodeId};

const MARKER_PREFIX: &str = "assent-";
const MARKER_BYTES: usize = 10;
/// A row's date is in the server's unknown time zone. This is the westernmost UTC offset, plus
/// an hour of clock skew.
const MIN_LOCAL_OFFSET: Offset = Offset::constant(-13);

/// A row of a reply, by field name.
pub type Fields = BTreeMap<String, Json>;

/// The kind of a log row, from its `logtype` field.
#[derive(Clone, Copy, PartialEq)]
pub enum LogType {
    Approval,
    Rejection,
    /// A withdrawal, a forced archiving or an administrator's intervention.
    OtherMove,
    /// A remark that was saved and not submitted.
    Saved,
    /// A submit by a user to whom the request was only forwarded, copied or circulated.
    Comment,
    Other,
}

/// One row of `getRequestLog`.
pub struct LogRow {
    pub id: Id,
    pub log_type: LogType,
    /// The acting user and, if that user was an agent, the principal.
    pub operators: [Option<Id>; 2],
    pub is_by_robot: bool,
    /// The node at which the action was taken.
    pub node: Option<NodeId>,
    /// The node that the request moved to.
    pub destination: Option<NodeId>,
    /// The users that the request was sent to.
    pub receivers: Vec<Id>,
    remark: String,
    date: Option<Date>,
}

impl LogRow {
    /// Parses the `fields` of a row. Fails with a retry if the row has no id.
    pub fn new(fields: &Fields) -> Result<Self> {
        let get_id = |name| fields.get(name).and_then(Id::from_json);
        let get_node = |name| fields.get(name).and_then(NodeId::from_json);
        let get_text = |name| fields.get(name).and_then(Json::scalar_text).unwrap_or_default();
        Ok(Self {
            id: get_id("id").ok_or_else(|| Error::retry("a row of the log has no id"))?,
            log_type: match get_text("logtype").as_str() {
                // An approval node logs `0`, and a creation or submit node logs `2`.
                "0" | "2" => LogType::Approval,
                "3" => LogType::Rejection,
                "r" | "e" | "i" => LogType::OtherMove,
                "1" => LogType::Saved,
                "9" | "b" => LogType::Comment,
                _ => LogType::Other,
            },
            operators: [get_id("operator"), get_id("agentorbyagentid")],
            is_by_robot: get_text("isRobotNode") == "1" || get_text("operator") == "0",
            node: get_node("nodeid"),
            destination: get_node("destnodeid"),
            receivers: get_text("receivedPersonids").split(',').filter_map(Id::parse).collect(),
            remark: get_text("remarkHtml"),
            date: parse_date(&get_text("operatedate")),
        })
    }

    /// Whether `user` acted, directly or through an agent.
    pub fn is_by(&self, user: Id) -> bool {
        self.operators.contains(&Some(user))
    }

    /// Whether this kind of row can move the request to another node.
    pub fn is_move(&self) -> bool {
        matches!(self.log_type, LogType::Approval | LogType::Rejection | LogType::OtherMove)
    }

    /// Whether the remark contains `marker`.
    pub fn has_marker(&self, marker: &str) -> bool {
        self.remark.contains(marker)
    }

    /// Whether the remark has the intact marker of any step.
    pub fn has_any_marker(&self) -> bool {
        self.remark.split(MARKER_PREFIX).skip(1).any(|rest| {
            let digits = rest.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            digits.count() == 2 * MARKER_BYTES
        })
    }

    /// False only if the row's date rules out that it was written after `unix_ms`.
    pub fn may_be_after(&self, unix_ms: u64) -> bool {
        let timestamp = Timestamp::from_millisecond(unix_ms.cast_signed()).ok();
        let earliest = timestamp.map(|timestamp| MIN_LOCAL_OFFSET.to_datetime(timestamp).date());
        self.date.zip(earliest).is_none_or(|(date, earliest)| date >= earliest)
    }
}

/// Derives a step's marker from the transaction id and step name of `call`. It has only letters,
/// digits and a hyphen, which e-cology's filters preserve. Markers are stored in the log, so a
/// change to the format would hide the decisions of open transactions.
pub fn build_marker(call: &Call) -> String {
    let digest = Sha256::digest(format!("{}/{}", call.transaction, call.step));
    let bytes = digest[..MARKER_BYTES].iter();
    bytes.fold(MARKER_PREFIX.to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

/// Parses `text` as `YYYY-MM-DD`, with or without leading zeros.
fn parse_date(text: &str) -> Option<Date> {
    let (year, rest) = text.split_once('-')?;
    let (month, day) = rest.split_once('-')?;
    Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?).ok()
}
