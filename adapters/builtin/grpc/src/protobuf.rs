//! The messages of `participant.proto`, which documents their fields.
//!
//! The strings of a reply are declared as `bytes`. Invalid UTF-8 would otherwise fail the decoding
//! of the whole reply, and put a step in doubt that the participant reported as applied.

use prost::{Enumeration, Message, Oneof};

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum Mode {
    Unspecified = 0,
    TwoPhase = 1,
    Saga = 2,
    Pivot = 3,
    Deferred = 4,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum Phase {
    Unspecified = 0,
    Prepare = 1,
    Commit = 2,
    Compensate = 3,
}

#[derive(Message)]
pub struct Call {
    #[prost(string, tag = "1")]
    pub transaction: String,
    #[prost(string, tag = "2")]
    pub step: String,
    #[prost(enumeration = "Mode", tag = "3")]
    pub mode: i32,
    #[prost(enumeration = "Phase", tag = "4")]
    pub phase: i32,
    #[prost(string, tag = "5")]
    pub operation: String,
    #[prost(uint32, tag = "6")]
    pub attempt: u32,
    #[prost(string, tag = "7")]
    pub idempotency_key: String,
    #[prost(string, tag = "8")]
    pub input_json: String,
    #[prost(string, optional, tag = "9")]
    pub output_json: Option<String>,
    #[prost(string, optional, tag = "10")]
    pub context: Option<String>,
    #[prost(string, optional, tag = "11")]
    pub resource_id: Option<String>,
}

#[derive(Message)]
pub struct Outcome {
    #[prost(oneof = "OutcomeCase", tags = "1, 2, 3, 4")]
    pub case: Option<OutcomeCase>,
}

#[derive(Oneof)]
pub enum OutcomeCase {
    #[prost(message, tag = "1")]
    Applied(Applied),
    #[prost(message, tag = "2")]
    Refused(Reason),
    #[prost(message, tag = "3")]
    Retry(Later),
    #[prost(message, tag = "4")]
    Unknown(Reason),
}

#[derive(Message)]
pub struct Resolution {
    #[prost(oneof = "ResolutionCase", tags = "1, 2, 3, 4")]
    pub case: Option<ResolutionCase>,
}

#[derive(Oneof)]
pub enum ResolutionCase {
    #[prost(message, tag = "1")]
    Applied(Applied),
    #[prost(message, tag = "2")]
    NotApplied(NotApplied),
    #[prost(message, tag = "3")]
    Retry(Later),
    #[prost(message, tag = "4")]
    CannotTell(Reason),
}

#[derive(Message)]
pub struct Applied {
    #[prost(bytes = "vec", tag = "1")]
    pub output_json: Vec<u8>,
}

#[derive(Message)]
pub struct NotApplied {}

#[derive(Message)]
pub struct Reason {
    #[prost(bytes = "vec", tag = "1")]
    pub reason: Vec<u8>,
}

#[derive(Message)]
pub struct Later {
    #[prost(bytes = "vec", tag = "1")]
    pub reason: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub delay_ms: u64,
}
