//! API errors. Each has one [`Code`], and converts to a JSON response or a gRPC status.

use std::time::Duration;

use assent_config::ConfigError;
use assent_engine::Error;
use assent_protocol::{Conflict, ValidationError};
use assent_store::StoreError;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use schemars::JsonSchema;
use serde::Serialize;

use crate::json::reply::Reply;

/// A parser's error message can quote all of a large value, so messages are truncated to this.
const MAX_MESSAGE_BYTES: usize = 1024;

/// An error as a caller sees it.
#[derive(Debug)]
pub(crate) struct ApiError {
    code: Code,
    cause: Cause,
    retry_after: Duration,
}

/// What an [`ApiError`] reports. It becomes text only once the response's protocol is known.
#[derive(Debug)]
enum Cause {
    /// A request field is invalid. JSON and gRPC name some fields differently.
    InvalidField(ValidationError),
    Message {
        text: String,
        /// The key and value of the one entry in the JSON body's `details`.
        detail: Option<(&'static str, String)>,
    },
}

/// The body of an error response.
#[derive(Serialize, JsonSchema)]
pub(crate) struct ErrorBody {
    error: ErrorDescription,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Explanation")]
struct ErrorDescription {
    code: Code,
    message: String,
    details: std::collections::BTreeMap<&'static str, String>,
}

/// Defines [`Code`] from rows of a variant, its API name, its HTTP status and its gRPC status.
macro_rules! codes {
    ($($code:ident $name:literal $http:literal $grpc:ident,)+) => {
        /// The stable code of an error.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
        pub enum Code { $(#[serde(rename = $name)] $code,)+ }

        impl Code {
            /// Every code, in declaration order.
            pub const ALL: &[Self] = &[$(Self::$code,)+];

            /// The code as the API spells it, such as `HOST_FULL`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$code => $name,)+ }
            }

            /// The HTTP status.
            pub fn status(self) -> u16 {
                match self { $(Self::$code => $http,)+ }
            }

            fn grpc_status(self) -> tonic::Code {
                match self { $(Self::$code => tonic::Code::$grpc,)+ }
            }
        }
    };
}

codes! {
    InvalidRequest "INVALID_REQUEST" 400 InvalidArgument,
    ConfigRefused "CONFIG_REFUSED" 400 FailedPrecondition,
    Unauthenticated "UNAUTHENTICATED" 401 Unauthenticated,
    Forbidden "FORBIDDEN" 403 PermissionDenied,
    TransactionNotFound "TRANSACTION_NOT_FOUND" 404 NotFound,
    JobSourceNotFound "JOB_SOURCE_NOT_FOUND" 404 NotFound,
    RouteNotFound "ROUTE_NOT_FOUND" 404 Unimplemented,
    MethodNotAllowed "METHOD_NOT_ALLOWED" 405 Unimplemented,
    IdConflict "ID_CONFLICT" 409 AlreadyExists,
    DecisionConflict "DECISION_CONFLICT" 409 FailedPrecondition,
    PivotInDoubt "PIVOT_IN_DOUBT" 409 FailedPrecondition,
    Unreconciled "UNRECONCILED" 409 FailedPrecondition,
    RecoveryRefused "RECOVERY_REFUSED" 409 FailedPrecondition,
    RepairRefused "REPAIR_REFUSED" 409 FailedPrecondition,
    RotationRefused "ROTATION_REFUSED" 409 FailedPrecondition,
    TooLarge "TOO_LARGE" 413 InvalidArgument,
    HostFull "HOST_FULL" 429 ResourceExhausted,
    RateLimited "RATE_LIMITED" 429 ResourceExhausted,
    WatchLagged "WATCH_LAGGED" 429 ResourceExhausted,
    RecordDamaged "RECORD_DAMAGED" 500 DataLoss,
    RecordTooLarge "RECORD_TOO_LARGE" 500 ResourceExhausted,
    StoreUnavailable "STORE_UNAVAILABLE" 503 Unavailable,
    StoreHeld "STORE_HELD" 503 Unavailable,
    ArchiveUnavailable "ARCHIVE_UNAVAILABLE" 503 Unavailable,
    JwtKeysFailed "JWT_KEYS_FAILED" 503 Unavailable,
    KeyMissing "KEY_MISSING" 503 Unavailable,
    NodeSilent "NODE_SILENT" 503 Unavailable,
    Stopping "STOPPING" 503 Unavailable,
    Paused "PAUSED" 503 Unavailable,
}

impl Code {
    /// The error class used in metrics and logs.
    pub(crate) fn class(self) -> &'static str {
        match (self, self.status()) {
            (Self::JwtKeysFailed, _) => "external",
            (Self::HostFull, _) | (_, 500..) => "infrastructure",
            (_, 404 | 409) => "domain",
            _ => "validation",
        }
    }
}

impl ApiError {
    /// Creates an error with no details and the minimum retry delay.
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        let cause = Cause::Message { text: message.into(), detail: None };
        Self { code, cause, retry_after: Duration::ZERO }
    }

    pub(crate) fn code(&self) -> Code {
        self.code
    }

    /// Creates an error whose JSON body has `key` and `value` as the one entry of its `details`.
    pub(crate) fn with_detail(
        code: Code,
        message: String,
        key: &'static str,
        value: impl ToString,
    ) -> Self {
        let cause = Cause::Message { text: message, detail: Some((key, value.to_string())) };
        Self { code, cause, retry_after: Duration::ZERO }
    }

    /// Sets the delay from which the `Retry-After` header is computed.
    pub(crate) fn with_retry_after(self, retry_after: Duration) -> Self {
        Self { retry_after, ..self }
    }

    /// The value of `Retry-After`, rounded up. `None` unless the HTTP status is 429 or 503.
    fn retry_seconds(&self) -> Option<u64> {
        matches!(self.code.status(), 429 | 503).then(|| 1 + self.retry_after.as_secs())
    }

    /// Converts the error to its JSON body.
    pub(crate) fn into_body(self) -> ErrorBody {
        let (message, detail) = match self.cause {
            Cause::InvalidField(invalid) => (
                truncate_message(&invalid.to_string()),
                Some(("field", truncate_message(&invalid.field))),
            ),
            Cause::Message { text, detail } => (text, detail),
        };
        let details = detail.into_iter().collect();
        ErrorBody { error: ErrorDescription { code: self.code, message, details } }
    }

    /// Converts the error to the message of its gRPC status.
    fn into_grpc_message(self) -> String {
        match self.cause {
            Cause::InvalidField(invalid) => {
                let field = convert_to_grpc_path(&invalid.field);
                truncate_message(&ValidationError { field, ..invalid }.to_string())
            }
            Cause::Message { text, .. } => text,
        }
    }
}

/// Converts `json_path`, such as `steps[0].input`, to the field's path in the `.proto` files.
fn convert_to_grpc_path(json_path: &str) -> String {
    match json_path {
        "id" => "transaction_id".into(),
        "input" | "output" | "set" => format!("{json_path}_json"),
        _ => json_path
            .replace("steps", "participants")
            .replace(".input", ".input_json")
            .replace(".participant", ".service_name"),
    }
}

/// Returns at most the first [`MAX_MESSAGE_BYTES`] of `text`.
fn truncate_message(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].into()
}

impl From<ValidationError> for ApiError {
    fn from(invalid: ValidationError) -> Self {
        let code = if invalid.is_too_large { Code::TooLarge } else { Code::InvalidRequest };
        Self { code, cause: Cause::InvalidField(invalid), retry_after: Duration::ZERO }
    }
}

impl From<ConfigError> for ApiError {
    fn from(error: ConfigError) -> Self {
        Self::new(Code::ConfigRefused, format!("{error}\nThe old config keeps serving."))
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let (code, id) = match error {
            Error::Invalid(invalid) => return invalid.into(),
            Error::Conflict(Conflict::Decided(state)) => {
                return Self::with_detail(Code::DecisionConflict, message, "state", state);
            }
            Error::Conflict(Conflict::PivotInDoubt) => (Code::PivotInDoubt, None),
            Error::Conflict(Conflict::RepairRefused(_)) => (Code::RepairRefused, None),
            Error::Conflict(Conflict::Unreconciled) => (Code::Unreconciled, None),
            Error::RecoveryRefused(_) => (Code::RecoveryRefused, None),
            Error::StoreHeld => (Code::StoreHeld, None),
            Error::CannotRotate(_) => (Code::RotationRefused, None),
            Error::KeyMissing => (Code::KeyMissing, None),
            Error::NodeUnresponsive(_) => (Code::NodeSilent, None),
            Error::Lagged => (Code::WatchLagged, None),
            Error::Forbidden(_) => (Code::Forbidden, None),
            Error::NotFound(id) => (Code::TransactionNotFound, Some(id)),
            Error::IdTaken(id) => (Code::IdConflict, Some(id)),
            Error::Overloaded(_) | Error::Store(StoreError::Busy) => (Code::HostFull, None),
            Error::MayExist(id) => (Code::StoreUnavailable, Some(id)),
            Error::StoreDown | Error::Store(StoreError::Database(_)) => {
                (Code::StoreUnavailable, None)
            }
            Error::Store(StoreError::TooLarge { .. }) => (Code::RecordTooLarge, None),
            Error::Store(StoreError::Unreadable(_)) => (Code::RecordDamaged, None),
            Error::Store(StoreError::Archive(_)) => (Code::ArchiveUnavailable, None),
            Error::Paused => (Code::Paused, None),
            Error::Stopping => (Code::Stopping, None),
        };
        match id {
            Some(id) => Self::with_detail(code, message, "id", id),
            None => Self::new(code, message),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Error::from(error).into()
    }
}

/// The header that carries the error code of a failed response, in both JSON and gRPC.
pub(crate) const CODE_HEADER: &str = "assent-error";

impl IntoResponse for ApiError {
    /// Builds the JSON error response, with the code's HTTP status and header, and with
    /// `Retry-After` and `WWW-Authenticate` where they apply.
    fn into_response(self) -> Response {
        let code = self.code;
        let retry_seconds = self.retry_seconds();
        let status = StatusCode::from_u16(code.status()).expect("each code has a real status");
        let mut response = (status, Reply(self.into_body())).into_response();
        let headers = response.headers_mut();
        headers.insert(CODE_HEADER, HeaderValue::from_static(code.name()));
        headers.extend(retry_seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if code == Code::Unauthenticated {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<ApiError> for tonic::Status {
    fn from(error: ApiError) -> Self {
        let retry_seconds = error.retry_seconds();
        let code = error.code;
        let mut status = Self::new(code.grpc_status(), error.into_grpc_message());
        status
            .metadata_mut()
            .insert(CODE_HEADER, tonic::metadata::MetadataValue::from_static(code.name()));
        if let Some(seconds) = retry_seconds {
            status.metadata_mut().insert("retry-after", seconds.into());
        }
        status
    }
}

/// A result whose error defaults to [`ApiError`].
pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;
