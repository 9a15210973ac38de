//! The gRPC transaction service. It converts protobuf messages to [`Service`] calls.

use assent_protocol::{CommitBy, Mode, Request, Step, TransactionEvent, ValidationError};
use futures_util::{StreamExt, stream::BoxStream};
use tonic::Response;

use super::{
    messages::STATE_MAPPING,
    request::{GrpcResult, split_request},
};
use crate::{
    Service,
    error::{ApiError, Code},
    fields::{filter_non_empty, parse_json_field},
    methods::{ListQuery, RequestedDecision, WatchQuery},
    proto::{self, transaction_service_server::TransactionService},
};

#[tonic::async_trait]
impl TransactionService for Service {
    /// Creates the transaction in `request`, waits up to `wait_seconds`, and returns its status.
    async fn create_transaction(
        &self,
        request: tonic::Request<proto::CreateTransactionRequest>,
    ) -> GrpcResult<proto::CreateTransactionResponse> {
        let (caller, headers, mut message) = split_request(request);
        let id = filter_non_empty(std::mem::take(&mut message.transaction_id));
        let wait_seconds = Some(message.wait_seconds);
        let request = convert_create_request(message).map_err(ApiError::from)?;
        let view = self
            .transactions
            .create_transaction(&caller, headers, id.as_deref(), request, wait_seconds)
            .await?;
        Ok(Response::new(proto::CreateTransactionResponse {
            transaction_id: view.id.to_string(),
            created_at: view.created_at.0,
            status: Some(view.into()),
        }))
    }

    /// Returns a transaction's status, optionally with history, waiting up to `wait_seconds`.
    async fn get_transaction_status(
        &self,
        request: tonic::Request<proto::GetTransactionStatusRequest>,
    ) -> GrpcResult<proto::TransactionStatus> {
        let (caller, _, message) = split_request(request);
        let view = self
            .transactions
            .get_transaction(
                &caller,
                &message.transaction_id,
                Some(message.wait_seconds),
                message.history,
            )
            .await?;
        Ok(Response::new(view.into()))
    }

    /// Requests a commit, waits up to `wait_seconds`, and returns the transaction's status.
    async fn commit_transaction(
        &self,
        request: tonic::Request<proto::CommitTransactionRequest>,
    ) -> GrpcResult<proto::TransactionStatus> {
        let (caller, _, message) = split_request(request);
        let decision = RequestedDecision::Commit;
        let view = self
            .transactions
            .decide_transaction(&caller, &message.transaction_id, decision, message.wait_seconds)
            .await?;
        Ok(Response::new(view.into()))
    }

    /// Requests a rollback, waits up to `wait_seconds`, and returns the transaction's status.
    async fn rollback_transaction(
        &self,
        request: tonic::Request<proto::RollbackTransactionRequest>,
    ) -> GrpcResult<proto::TransactionStatus> {
        let (caller, _, message) = split_request(request);
        let decision = RequestedDecision::Rollback;
        let view = self
            .transactions
            .decide_transaction(&caller, &message.transaction_id, decision, message.wait_seconds)
            .await?;
        Ok(Response::new(view.into()))
    }

    /// Returns the current status of each step of a transaction.
    async fn get_transaction_participants(
        &self,
        request: tonic::Request<proto::GetTransactionParticipantsRequest>,
    ) -> GrpcResult<proto::GetTransactionParticipantsResponse> {
        let (caller, _, message) = split_request(request);
        let steps = self
            .transactions
            .get_transaction(&caller, &message.transaction_id, None, false)
            .await?
            .steps;
        let participants = steps.into_iter().map(Into::into).collect();
        Ok(Response::new(proto::GetTransactionParticipantsResponse { participants }))
    }

    type WatchTransactionsStream = BoxStream<'static, tonic::Result<proto::TransactionEvent>>;

    /// Streams transaction events, filtered by the request's `transaction_id` and `after`.
    async fn watch_transactions(
        &self,
        request: tonic::Request<proto::WatchTransactionsRequest>,
    ) -> GrpcResult<Self::WatchTransactionsStream> {
        let (caller, headers, proto::WatchTransactionsRequest { transaction_id, after }) =
            split_request(request);
        let query = WatchQuery { transaction_id, after };
        let stream = self.watches.watch_events(caller, headers, query).await?;
        let events = stream.0.map(|json| Ok(parse_event(&json?)?));
        Ok(events.boxed().into())
    }

    /// Makes the job source in `request` check for new jobs without waiting for its next scan.
    async fn kick_jobs(
        &self,
        request: tonic::Request<proto::KickJobsRequest>,
    ) -> GrpcResult<proto::KickJobsResponse> {
        let (caller, _, message) = split_request(request);
        self.transactions.kick_job_source(&caller, &message.source)?;
        Ok(Response::new(proto::KickJobsResponse {}))
    }

    /// Returns one page of transactions, filtered by `state` and `parked`.
    /// A `limit` of 0 selects the default.
    async fn list_transactions(
        &self,
        request: tonic::Request<proto::ListTransactionsRequest>,
    ) -> GrpcResult<proto::ListTransactionsResponse> {
        let (caller, _, message) = split_request(request);
        let state: proto::TransactionState =
            decode_enum("state", message.state).map_err(ApiError::from)?;
        let query = ListQuery {
            state: STATE_MAPPING
                .iter()
                .find(|pair| pair.1 == state)
                .map(|pair| pair.0.to_string())
                .unwrap_or_default(),
            parked: message.parked,
            cursor: message.cursor,
            limit: Some(message.limit).filter(|limit| *limit > 0),
        };
        let page = self.transactions.list_transactions(&caller, query).await?;
        Ok(Response::new(proto::ListTransactionsResponse {
            transactions: page.transactions.into_iter().map(Into::into).collect(),
            next_cursor: page.next_cursor.unwrap_or_default(),
        }))
    }
}

/// Converts the stored event `json` to its gRPC message. Fails if it is malformed.
fn parse_event(json: &str) -> Result<proto::TransactionEvent, ApiError> {
    let event: TransactionEvent = serde_json::from_str(json)
        .map_err(|_| ApiError::new(Code::RecordDamaged, "a stored event cannot be read"))?;
    Ok(event.into())
}

/// Converts `message` to the protocol's request. Fails on an unknown enum value or invalid JSON.
fn convert_create_request(
    message: proto::CreateTransactionRequest,
) -> Result<Request, ValidationError> {
    let steps = message.participants.into_iter().enumerate();
    let steps = steps.map(|(index, participant)| {
        convert_step(participant).map_err(|invalid| invalid.in_step(index))
    });
    Ok(Request {
        steps: steps.collect::<Result<_, _>>()?,
        commit: match decode_enum("commit", message.commit)? {
            proto::CommitBy::Default => None,
            proto::CommitBy::Auto => Some(CommitBy::Auto),
            proto::CommitBy::Manual => Some(CommitBy::Manual),
        },
        // A negative number wraps to a large one, which the range check rejects.
        timeout_seconds: Some(message.timeout_seconds.cast_unsigned())
            .filter(|seconds| *seconds > 0),
        description: filter_non_empty(message.description),
        context: filter_non_empty(message.context),
        locks: message.locks,
        flow: filter_non_empty(message.flow),
        input: parse_json_field("input", message.input_json)?,
        from_job: false,
    })
}

/// Converts `message` to a step. Fails on an unsupported enum value or invalid JSON input.
fn convert_step(message: proto::TransactionParticipant) -> Result<Step, ValidationError> {
    use proto::TransactionPhase::{PhasePrepare, PhaseUnknown};
    if !matches!(decode_enum("phase", message.phase)?, PhaseUnknown | PhasePrepare) {
        return Err(ValidationError::new("phase", "leave the field unset or use PHASE_PREPARE"));
    }
    Ok(Step {
        name: message.name,
        participant: message.service_name,
        mode: match decode_enum("mode", message.mode)? {
            proto::StepMode::ModeTwoPhase => Mode::TwoPhase,
            proto::StepMode::ModeSaga => Mode::Saga,
            proto::StepMode::ModePivot => Mode::Pivot,
            proto::StepMode::ModeDeferred => Mode::Deferred,
        },
        operation: message.operation,
        input: parse_json_field("input", message.input_json)?.unwrap_or_default(),
        after: message.after.map(|after| after.names),
        bind: message.bind,
        when: filter_non_empty(message.when),
        unless: filter_non_empty(message.unless),
        resource_id: filter_non_empty(message.resource_id),
        endpoint_url: filter_non_empty(message.endpoint_url),
    })
}

/// Converts `number` to the enum `E`, or fails naming `field`. prost's getters would silently map
/// an unknown number to the first variant.
fn decode_enum<E: TryFrom<i32>>(field: &str, number: i32) -> Result<E, ValidationError> {
    number.try_into().map_err(|_| {
        ValidationError::new(field, format!("{number} is not one of the enum's values"))
    })
}
