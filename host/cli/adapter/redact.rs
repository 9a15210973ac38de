//! Serializable HTTP exchanges, and the redaction of secrets from them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use assent_capabilities::{Request, Response, SendError};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The text that replaces a secret.
pub const MASK: &str = "REDACTED";
/// Parts of the names of headers and JSON members that hold credentials.
const SENSITIVE_NAME_PARTS: [&str; 7] =
    ["authorization", "cookie", "token", "secret", "password", "api-key", "api_key"];

/// One HTTP request and its outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub method: String,
    pub url: String,
    pub request: Message,
    /// The response's status and message, or why there was no response.
    pub reply: Result<(u16, Message), SendError>,
}

/// The headers, trailers and body of a request or response.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub headers: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trailers: Vec<(String, String)>,
    pub body: Body,
}

/// A body as text, or in Base64 if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Text(String),
    Base64(String),
}

impl Exchange {
    /// Copies `request` and `reply`, without the headers `traceparent` and `Content-Length`.
    pub fn new(request: &Request, reply: &Result<Response, SendError>) -> Self {
        let reply = reply.as_ref().map(|Response { message, trailers }| {
            (message.status().as_u16(), Message::new(message.headers(), trailers, message.body()))
        });
        let mut message = Message::new(request.headers(), &HeaderMap::new(), request.body());
        // `traceparent` differs in every call, so a replay would never match.
        message.headers.retain(|(name, _)| name != "traceparent");
        let method = request.method().to_string();
        let url = request.uri().to_string();
        Self { method, url, request: message, reply: reply.map_err(Clone::clone) }
    }

    /// Whether `other` has the same method, URL, request headers and request body.
    pub fn has_same_request(&self, other: &Self) -> bool {
        (&self.method, &self.url, &self.request) == (&other.method, &other.url, &other.request)
    }

    /// Rebuilds the recorded response or failure. The outer error means that it is malformed.
    pub fn to_response(&self) -> Result<Result<Response, SendError>> {
        let (status, reply) = match &self.reply {
            Ok(reply) => reply,
            Err(failure) => return Ok(Err(failure.clone())),
        };
        let to_header_map = |list: &[(String, String)]| {
            list.iter()
                .map(|(name, value)| Ok((name.parse()?, value.parse()?)))
                .collect::<Result<HeaderMap>>()
        };
        let mut message =
            http::Response::builder().status(*status).body(reply.body.bytes().into())?;
        *message.headers_mut() = to_header_map(&reply.headers)?;
        Ok(Ok(Response { message, trailers: to_header_map(&reply.trailers)? }))
    }

    /// The request's message, followed by the response's if there is one.
    fn messages_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        [&mut self.request].into_iter().chain(self.reply.iter_mut().map(|(_, message)| message))
    }
}

impl Message {
    fn new(headers: &HeaderMap, trailers: &HeaderMap, body: &[u8]) -> Self {
        let to_pairs = |map: &HeaderMap| {
            // Omit `Content-Length`, because masking changes the length.
            let kept = map.iter().filter(|(name, _)| *name != http::header::CONTENT_LENGTH);
            kept.map(|(name, value)| {
                (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
            })
            .collect()
        };
        Self {
            headers: to_pairs(headers),
            trailers: to_pairs(trailers),
            body: Body::new(body.into()),
        }
    }
}

impl Body {
    fn new(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes)
            .map_or_else(|error| Self::Base64(BASE64_STANDARD.encode(error.as_bytes())), Self::Text)
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.clone().into(),
            Self::Base64(text) => BASE64_STANDARD.decode(text).unwrap_or_default(),
        }
    }
}

/// The secrets seen so far, each in its common encodings, longest first.
#[derive(Default)]
pub struct Secrets(BTreeMap<std::cmp::Reverse<usize>, BTreeSet<String>>);

impl Secrets {
    /// Registers `secret` for masking: verbatim, JSON-escaped, URL-encoded and in Base64.
    pub fn add(&mut self, secret: &str) {
        let quoted = Value::from(secret).to_string();
        let percent_encoded =
            percent_encoding::utf8_percent_encode(secret, percent_encoding::NON_ALPHANUMERIC)
                .to_string();
        let unreserved = [("%2D", "-"), ("%2E", "."), ("%5F", "_"), ("%7E", "~")];
        let encodings = [
            secret.into(),
            quoted[1..quoted.len() - 1].into(),
            unreserved.iter().fold(percent_encoded.clone(), |text, (code, character)| {
                text.replace(code, character)
            }),
            percent_encoded,
            url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
            BASE64_STANDARD.encode(secret),
        ];
        for encoding in encodings.into_iter().filter(|encoding| !encoding.is_empty()) {
            self.0.entry(std::cmp::Reverse(encoding.len())).or_default().insert(encoding);
        }
    }

    /// Registers the credentials in `exchange`: those in the response body, which later requests
    /// repeat, and those in `Authorization`, which derive from a secret and may be echoed.
    pub fn collect_from_exchange(&mut self, exchange: &Exchange) {
        for (_, value) in
            exchange.request.headers.iter().filter(|(name, _)| name == "authorization")
        {
            self.add(value.rsplit(' ').next().unwrap_or_default());
        }
        if let Ok((_, Message { body: Body::Text(text), .. })) = &exchange.reply {
            self.collect_from_json(&serde_json::from_str(text).unwrap_or_default());
        }
    }

    /// Registers each string in `value` whose member name suggests a credential.
    fn collect_from_json(&mut self, value: &Value) {
        value.as_array().into_iter().flatten().for_each(|item| self.collect_from_json(item));
        for (name, member) in value.as_object().into_iter().flatten() {
            match member {
                Value::String(text) if is_sensitive(name) && !name.ends_with("_type") => {
                    self.add(text)
                }
                other => self.collect_from_json(other),
            }
        }
    }

    /// Returns `text` with every registered secret replaced by [`MASK`].
    pub fn mask(&self, text: &str) -> String {
        self.0
            .values()
            .flatten()
            .fold(text.into(), |text: String, secret| text.replace(secret, MASK))
    }

    /// Returns a copy of `exchange` with sensitive headers and registered secrets masked.
    pub fn redact(&self, exchange: &Exchange) -> Exchange {
        let mut exchange = Exchange { url: self.mask(&exchange.url), ..exchange.clone() };
        for message in exchange.messages_mut() {
            for (name, value) in message.headers.iter_mut().chain(&mut message.trailers) {
                *value = if is_sensitive(name) { MASK.into() } else { self.mask(value) };
            }
            // Secrets are text, so they lie within the chunks that are valid UTF-8.
            let bytes = message.body.bytes();
            let masked = bytes
                .utf8_chunks()
                .flat_map(|chunk| [self.mask(chunk.valid()).as_bytes(), chunk.invalid()].concat());
            message.body = Body::new(masked.collect());
        }
        exchange
    }
}

/// Whether the header or JSON member `name` suggests a credential.
fn is_sensitive(name: &str) -> bool {
    let name = name.to_lowercase();
    SENSITIVE_NAME_PARTS.iter().any(|part| name.contains(part))
}
