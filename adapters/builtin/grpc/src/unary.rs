//! One unary gRPC call over HTTP/2: message framing, and the classification of failures.

use std::io::Read;
use std::time::Duration;

use assent_adapter::Result;
use assent_adapter::auth::Auth;
use assent_adapter::http::{Request, Response};
use flate2::bufread::{GzDecoder, ZlibDecoder};
use percent_encoding::percent_decode_str;

/// Indexed by status code.
const STATUS_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

const UNCOMPRESSED: u8 = 0;
const COMPRESSED: u8 = 1;
/// The limit for a decompressed message: twice the largest output.
const MAX_MESSAGE_BYTES: usize = 2 << 20;

/// The result of a call that got an HTTP response. `delay` is its `Retry-After`.
pub enum Reply {
    Message {
        message: Vec<u8>,
        delay: Option<Duration>,
    },
    Failed {
        kind: FailureKind,
        reason: String,
        delay: Option<Duration>,
        /// Whether the participant is available. With `None`, the host uses the HTTP status.
        is_available: Option<bool>,
    },
}

/// What a failed call proves about its effect.
pub enum FailureKind {
    /// The server does not implement the method.
    NoSuchMethod,
    /// Rejected by authentication, authorization or a rate limit, before the handler ran.
    Denied,
    /// No repeat can succeed. The handler returned this, perhaps after some of its work.
    InvalidRequest,
    /// The handler may have run. A proxy can return `UNAVAILABLE` after forwarding, and a server
    /// returns `RESOURCE_EXHAUSTED` for a reply that is too large.
    Indeterminate,
}

/// Whether gRPC or the adapter sets `header`, so that the settings may not.
pub fn is_reserved(header: &str) -> bool {
    let header = header.to_ascii_lowercase();
    header.starts_with("grpc-") || matches!(&*header, "content-type" | "te" | "traceparent")
}

/// Builds a POST to `url` whose body is `message` in one uncompressed gRPC frame.
pub fn build_request(url: String, message: &[u8]) -> Request {
    let length = u32::try_from(message.len()).expect("a call is far below 4 GiB");
    let frame = [&[UNCOMPRESSED], &length.to_be_bytes()[..], message].concat();
    Request::post(url).http2().header("te", "trailers").body("application/grpc", frame)
}

/// Sends `request` with `auth`, and classifies the response. A transport failure is an error.
pub fn send(request: Request, auth: &Auth) -> Result<Reply> {
    let response = auth.send(request)?;
    let delay = response.retry_after();
    let build_failure = |kind, reason| Reply::Failed { kind, reason, delay, is_available: None };
    let Some(code) = get_metadata(&response, "grpc-status") else {
        let kind = match response.status {
            404 => FailureKind::NoSuchMethod,
            401 | 403 | 429 => FailureKind::Denied,
            _ => FailureKind::Indeterminate,
        };
        return Ok(build_failure(kind, format!("no gRPC status: {}", response.summary())));
    };
    let name = code.parse().ok().and_then(|code: usize| STATUS_NAMES.get(code).copied());
    let kind = match name {
        Some("OK") => {
            return Ok(match read_message(&response) {
                Ok(message) => Reply::Message { message, delay },
                Err(reason) => build_failure(FailureKind::Indeterminate, reason),
            });
        }
        // The handler has produced a message, so the status did not precede its work.
        _ if response.status == 200 && !response.body.is_empty() => FailureKind::Indeterminate,
        Some("UNIMPLEMENTED") => FailureKind::NoSuchMethod,
        Some("INVALID_ARGUMENT" | "FAILED_PRECONDITION" | "OUT_OF_RANGE") => {
            FailureKind::InvalidRequest
        }
        Some("PERMISSION_DENIED") => FailureKind::Denied,
        Some("UNAUTHENTICATED") => {
            auth.forget_token();
            FailureKind::Denied
        }
        _ => FailureKind::Indeterminate,
    };
    let encoded_message = get_metadata(&response, "grpc-message").unwrap_or_default();
    let message = percent_decode_str(encoded_message).decode_utf8_lossy();
    let reason = format!("gRPC {}: {message}", name.unwrap_or(code));
    Ok(Reply::Failed { kind, reason, delay, is_available: name.and_then(infer_availability) })
}

/// Whether a status shows that the participant is available. The host cannot infer it,
/// because every gRPC status arrives in an HTTP 200.
fn infer_availability(status_name: &str) -> Option<bool> {
    match status_name {
        "UNAVAILABLE" | "RESOURCE_EXHAUSTED" | "DEADLINE_EXCEEDED" => Some(false),
        // gRPC libraries never generate these, so the handler has run.
        "INVALID_ARGUMENT"
        | "FAILED_PRECONDITION"
        | "OUT_OF_RANGE"
        | "NOT_FOUND"
        | "ALREADY_EXISTS"
        | "ABORTED" => Some(true),
        _ => None,
    }
}

/// Returns the trailer `name`, or else the header: a reply with no message sends its trailers as
/// headers.
fn get_metadata<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.trailer(name).or_else(|| response.header(name))
}

/// Returns the only message of a reply, decompressed as `grpc-encoding` declares.
fn read_message(response: &Response) -> Result<Vec<u8>, String> {
    let frame = response.body.split_first_chunk::<5>().filter(|([_, length @ ..], message)| {
        u32::try_from(message.len()) == Ok(u32::from_be_bytes(*length))
    });
    let ([flag, ..], message) = frame.ok_or("the reply does not hold exactly one message")?;
    let encoding = response.header("grpc-encoding").unwrap_or("identity");
    let decoder: Box<dyn Read> = match (*flag, encoding) {
        (UNCOMPRESSED, _) => return Ok(message.to_vec()),
        (COMPRESSED, "gzip") => Box::new(GzDecoder::new(message)),
        (COMPRESSED, "deflate") => Box::new(ZlibDecoder::new(message)),
        _ => {
            return Err(format!(
                "the reply has the compressed flag {flag} and grpc-encoding {encoding:?}; \
                 use gzip, deflate or no compression"
            ));
        }
    };
    let mut decoded = Vec::new();
    match decoder.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut decoded) {
        Ok(..=MAX_MESSAGE_BYTES) => Ok(decoded),
        Ok(_) => Err(format!("the reply exceeds {MAX_MESSAGE_BYTES} bytes once decompressed")),
        Err(error) => Err(format!("the reply is not valid {encoding}: {error}")),
    }
}
