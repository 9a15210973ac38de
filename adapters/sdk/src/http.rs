//! Buffered HTTP requests. Sending one updates the count of [`effects`].

use std::borrow::Cow;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::bindings::assent::adapter::http as wire;
use crate::effects::{self, Effect};
use crate::host::imports;
use crate::{Error, Json, Result, charset, encode, failure, json, retry_after};

/// Names and values, in order. A name can repeat.
pub type Headers = Vec<(String, String)>;

/// A request to a URL that the participant's `allow` list covers.
#[must_use = "a request does nothing until it is sent"]
pub struct Request {
    wire: wire::Request,
    has_effect: bool,
}

impl Request {
    /// Creates a request that has an effect, unless `method` is `GET`, `HEAD` or `OPTIONS`.
    pub fn new(method: &str, url: impl Into<String>) -> Self {
        let wire = wire::Request {
            method: method.to_owned(),
            url: url.into(),
            headers: Vec::with_capacity(8),
            body: Vec::new(),
            http2: false,
        };
        Self { wire, has_effect: !matches!(method, "GET" | "HEAD" | "OPTIONS") }
    }

    /// Creates a `GET` request for `url`.
    pub fn get(url: impl Into<String>) -> Self {
        Self::new("GET", url)
    }

    /// Creates a `POST` request for `url`.
    pub fn post(url: impl Into<String>) -> Self {
        Self::new("POST", url)
    }

    /// Overrides what the method implies: `false` for a `POST` that only logs in
    /// or looks something up, `true` for a `GET` that acts.
    pub fn has_effect(mut self, has_effect: bool) -> Self {
        self.has_effect = has_effect;
        self
    }

    /// Sets the header `name` to `value`, replacing any earlier value. Pass untrusted text
    /// through [`encode::header_value`].
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.wire.headers.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
        self.wire.headers.push((name.to_owned(), value.into()));
        self
    }

    /// Percent-encodes `name` and `value`, and appends them to the URL's query.
    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.wire.url.push(if self.wire.url.contains('?') { '&' } else { '?' });
        self.wire.url.push_str(&encode::form([(name, value)]));
        self
    }

    /// Sets `body`, and the `Content-Type` header to `content_type`.
    pub fn body(mut self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        self.wire.body = body.into();
        self.header("content-type", content_type)
    }

    /// Sets `body` as an `application/json` body.
    pub fn json(self, body: impl Into<Json>) -> Self {
        self.body("application/json", body.into().into_string())
    }

    /// Sets `pairs` as an `application/x-www-form-urlencoded` body.
    pub fn form<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.body("application/x-www-form-urlencoded", encode::form(pairs))
    }

    /// Uses only HTTP/2, as gRPC requires, even without TLS.
    pub fn http2(mut self) -> Self {
        self.wire.http2 = true;
        self
    }

    /// Sends the request at most once. Every status is `Ok`, and no redirect is followed.
    pub fn send(self) -> Result<Response> {
        let effect = || self.has_effect.then(effects::record);
        match imports::http::send(&self.wire) {
            Ok(wire::Response { status, headers, body, trailers }) => {
                Ok(Response { status, headers, body, trailers, effect: effect() })
            }
            Err(wire::Failure::NotSent(reason)) => Err(Error::retry(reason)),
            Err(wire::Failure::MaybeSent(reason)) => {
                effect();
                Err(Error::retry(reason))
            }
        }
    }
}

/// A fully buffered response.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The headers, with names in lower case.
    pub headers: Headers,
    /// The body.
    pub body: Vec<u8>,
    /// The trailers, with names in lower case.
    pub trailers: Headers,
    effect: Option<Effect>,
}

impl Response {
    /// The value of the first header called `name`, ignoring case.
    pub fn header(&self, name: &str) -> Option<&str> {
        find_header(&self.headers, name)
    }

    /// The value of the first trailer called `name`, ignoring case.
    pub fn trailer(&self, name: &str) -> Option<&str> {
        find_header(&self.trailers, name)
    }

    /// The body as text, decoded by its byte order mark, the `charset` of its
    /// `Content-Type` or its XML declaration, and otherwise as UTF-8. Invalid
    /// bytes become U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        charset::decode_body(self.content_type(), &self.body).0
    }

    /// Deserializes the JSON body as a `T`. The error names the invalid field.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let (text, has_replacements) = charset::decode_body(self.content_type(), &self.body);
        // Parsing the raw bytes makes an invalid string an error, if `T` reads that string.
        let bytes = if has_replacements { &self.body } else { text.as_bytes() };
        json::parse(bytes).map_err(|error| error.context("unexpected reply"))
    }

    /// The body as a step's output: itself if it is JSON, `null` if it is empty,
    /// and otherwise a JSON string.
    pub fn output(&self) -> Json {
        match charset::decode_body(self.content_type(), &self.body) {
            (text, _) if text.is_empty() => ().into(),
            // A corrupted id must not be addressable by a pointer: it names another resource.
            (text, true) => Json::string(&text),
            (text, false) => Json::new(text.trim_ascii()).unwrap_or_else(|_| Json::string(&text)),
        }
    }

    /// Describes how the body contradicts a 2xx status, or returns `None` if it does
    /// not. It recognizes conventional error fields such as `"success": false`, SOAP
    /// faults, truncated documents, and HTML pages such as a proxy's sign-on page.
    ///
    /// A match does not prove that the request had no effect, so answer `unknown`.
    pub fn find_failure(&self) -> Option<String> {
        failure::find_failure(self.content_type(), &self.text())
    }

    /// The status and the start of the body, for use as a reason.
    pub fn summary(&self) -> String {
        let text = self.text();
        match text[..text.floor_char_boundary(1024)].trim() {
            "" => format!("HTTP {}", self.status),
            start => format!("HTTP {}: {start}", self.status),
        }
    }

    /// The delay in the `Retry-After` header, or `None` if it is missing or invalid.
    pub fn retry_after(&self) -> Option<Duration> {
        retry_after::parse_delay(self.header("retry-after")?)
    }

    /// Whether the status says that the request itself is invalid, so that no repeat can
    /// succeed: 400, 402, 405, 406, 410 to 417, 428, 431 or 451. A 413 with `Retry-After`
    /// is temporary (RFC 9110, section 15.5.14), and does not count.
    ///
    /// A match does not prove that the request had no effect, so answer
    /// [`Outcome::rejected`](crate::Outcome::rejected).
    pub fn is_invalid_request(&self) -> bool {
        match self.status {
            413 => self.header("retry-after").is_none(),
            status => matches!(status, 400 | 402 | 405 | 406 | 410..=417 | 428 | 431 | 451),
        }
    }

    /// Declares that this response proves its request had no effect, as a rejected token does.
    /// That request then no longer turns a later error in this call into `unknown`.
    pub fn had_no_effect(&mut self) {
        if let Some(effect) = self.effect.take() {
            effect.rule_out();
        }
    }

    fn content_type(&self) -> &str {
        self.header("content-type").unwrap_or_default()
    }
}

/// Returns the value of the first of `headers` called `name`, ignoring case.
pub(crate) fn find_header<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    let header = headers.iter().find(|(candidate, _)| candidate.eq_ignore_ascii_case(name));
    header.map(|(_, value)| value.as_str())
}

/// Validates a `url` from the settings, for `describe`. Returns the error, or `None` if valid.
pub fn url_problem(url: &str) -> Option<&'static str> {
    let Some(rest) = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://")) else {
        return Some("must start with http:// or https://");
    };
    match rest.split(['/', '?']).next().unwrap_or_default() {
        "" => Some("must name a host"),
        host if host.contains('@') => Some("must not hold a user or password; use `auth`"),
        _ if url.contains(['#', ' ']) || url.contains(char::is_control) => {
            Some("must not hold `#`, a space or a control character; percent-encode it")
        }
        _ => None,
    }
}

/// Validates a header's `name` and `value` from the settings, for `describe`. Returns the error,
/// or `None` if they are valid.
pub fn header_problem(name: &str, value: &str) -> Option<&'static str> {
    const SET_BY_HOST: [&str; 7] = [
        "connection",
        "content-length",
        "host",
        "keep-alive",
        "proxy-connection",
        "transfer-encoding",
        "upgrade",
    ];
    let is_token_byte =
        |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    if name.is_empty() || !name.bytes().all(is_token_byte) {
        Some("is not a header name; use letters, digits and `-`")
    } else if SET_BY_HOST.iter().any(|reserved| name.eq_ignore_ascii_case(reserved)) {
        Some("is set by the host; remove it")
    } else if !value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
        Some("must hold only printable ASCII")
    } else {
        None
    }
}
