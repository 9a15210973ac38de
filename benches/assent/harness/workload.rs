//! The transactions that a load is made of.

use assent_api::proto;

use super::{connection::BEARER, participant::build_payload};

/// The API that a client uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Json,
    Grpc,
    Peer(PeerKind),
}

/// A third-party coordinator that the benchmark has a client for.
#[derive(Clone, Copy, PartialEq)]
pub enum PeerKind {
    Dtm,
    Dtmrs,
}

/// The shape of each transaction of a load, and how it is sent.
#[derive(Clone, Copy)]
pub struct Workload {
    pub transport: Transport,
    /// The reply waits for the final state.
    pub waits: bool,
    pub mode: &'static str,
    /// The prefix of each step's operation, which the step's index follows.
    pub operation: &'static str,
    pub step_count: usize,
    pub input_bytes: usize,
    /// Uses UUIDv4, which inserts anywhere in an index, instead of v7, which appends.
    pub random_ids: bool,
    /// One status is read for every [`CREATES_PER_READ`] creates.
    pub reads: bool,
    /// Every transaction takes the same lock.
    pub locks: bool,
    /// The steps go to a database, so the participant sees none of them.
    pub in_sql: bool,
    /// The `authorization` header.
    pub bearer: &'static str,
}

/// The number of creates before each status read, in a workload with `reads`.
pub const CREATES_PER_READ: usize = 4;

/// The baseline: a two-step saga over JSON with 200-byte inputs.
pub const SAGA: Workload = Workload {
    transport: Transport::Json,
    waits: false,
    mode: "saga",
    operation: "s",
    step_count: 2,
    input_bytes: 200,
    random_ids: false,
    reads: false,
    locks: false,
    in_sql: false,
    bearer: BEARER,
};

/// The baseline with two-phase steps.
pub const TWO_PHASE: Workload = Workload { mode: "two-phase", ..SAGA };

/// A deferred step that is refused. It parks if the participant is configured by
/// [`format_parking_config`](super::participant::Participant::format_parking_config).
pub const REFUSED_JOB: Workload =
    Workload { mode: "deferred", operation: "refuse", step_count: 1, ..SAGA };

/// The number of events that one committed `SAGA` emits.
pub const EVENTS_PER_SAGA: usize = 6;

impl Workload {
    /// Whether the steps prepare and then commit.
    pub fn is_two_phase(&self) -> bool {
        self.mode == TWO_PHASE.mode
    }

    /// The number of calls that one committed transaction makes.
    pub fn call_count(&self) -> usize {
        self.step_count * if self.is_two_phase() { 2 } else { 1 }
    }

    /// Returns a new transaction id.
    pub fn generate_id(&self) -> String {
        if self.random_ids {
            uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string()
        } else {
            uuid::Uuid::now_v7().to_string()
        }
    }

    /// Builds the JSON body that creates transaction `id`.
    pub fn build_json_request(&self, id: &str) -> String {
        let input = build_payload(id, self.input_bytes);
        let operation = self.operation;
        let step = |index| {
            // Only the last step can be a pivot.
            let mode = if self.mode == "pivot" && index + 1 < self.step_count {
                "saga"
            } else {
                self.mode
            };
            // A two-phase commit spans two participants, each with its own adapter instances.
            let participant = if self.is_two_phase() && index > 0 { "shop" } else { "bank" };
            format!(
                r#"{{"participant":"{participant}","mode":"{mode}","operation":"{operation}{index}","input":{input}}}"#
            )
        };
        let steps_json = (0..self.step_count).map(step).collect::<Vec<_>>().join(",");
        let wait = if self.waits { r#""wait_seconds":60,"# } else { "" };
        let locks = if self.locks { r#""locks":["one"],"# } else { "" };
        format!(r#"{{"id":"{id}","commit":"auto",{wait}{locks}"steps":[{steps_json}]}}"#)
    }

    /// Builds the gRPC request that creates transaction `id`. Its steps are always saga steps.
    pub fn build_grpc_request(&self, id: &str) -> proto::CreateTransactionRequest {
        let step = |index| proto::TransactionParticipant {
            service_name: "bank".into(),
            mode: proto::StepMode::ModeSaga.into(),
            operation: format!("{}{index}", self.operation),
            input_json: build_payload(id, self.input_bytes),
            ..Default::default()
        };
        let transaction_id = id.into();
        let participants = (0..self.step_count).map(step).collect();
        proto::CreateTransactionRequest { transaction_id, participants, ..Default::default() }
    }
}
