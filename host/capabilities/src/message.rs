//! The requests, responses and errors of the outbound HTTP client.

/// A request with a buffered body. Version `HTTP_2` forces HTTP/2, even without TLS.
pub type Request = http::Request<bytes::Bytes>;

/// A response with its buffered body and its trailers.
#[derive(Clone, Debug)]
pub struct Response {
    pub message: http::Response<bytes::Bytes>,
    pub trailers: http::HeaderMap,
}

/// Why a request got no response, and whether the participant may have acted on it.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SendError {
    /// The participant has not processed the request.
    NotSent(String),
    /// The participant may have processed the request.
    MaybeSent(String),
}
