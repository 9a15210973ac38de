//! Removes the content and transfer codings of a reply, so that adapters get the plain body.
//!
//! A request without `Accept-Encoding` accepts every coding (RFC 9110, section 12.5.3).

use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING},
};

use crate::{
    Response, SendError,
    response_memory::{BodyLimit, ResponseMemory},
};

/// Each coding can cost `limit` bytes of work.
const MAX_CODINGS: usize = 3;
/// 8 MiB, the most that RFC 9659 allows for `zstd` in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;
/// The first byte of a nonstandard Brotli stream, whose window can take 1 GiB.
const BROTLI_LARGE_WINDOW_MARKER: u8 = 0x11;

/// Decodes the body of `response`, within its limit, and corrects its headers.
pub(crate) async fn decompress_response(
    mut response: Response,
    BodyLimit { bytes: limit, participant }: BodyLimit,
) -> Result<Response, SendError> {
    let codings = list_codings(response.message.headers());
    if codings.is_empty() || response.message.body().is_empty() {
        return Ok(response);
    }
    let status = response.message.status().as_u16();
    let encoded = std::mem::take(response.message.body_mut());
    // The body may decode to any size up to the limit, which is reserved only while decoding.
    let memory =
        response.message.extensions_mut().get_or_insert_default::<ResponseMemory>().clone();
    memory.reserve(participant, limit).await;
    let decoded = tokio::task::spawn_blocking(move || decode_body(encoded, &codings, limit)).await;
    let body = (decoded.map_err(|error| error.to_string()).flatten())
        .map_err(|reason| SendError::MaybeSent(format!("the HTTP {status} reply {reason}")))?;
    memory.shrink_to(body.len());
    let headers = response.message.headers_mut();
    headers.remove(CONTENT_ENCODING);
    headers.remove(TRANSFER_ENCODING);
    headers.insert(CONTENT_LENGTH, body.len().into());
    *response.message.body_mut() = body;
    Ok(response)
}

/// Returns the codings in the order in which they were applied. hyper has removed `chunked`.
fn list_codings(headers: &HeaderMap) -> Vec<String> {
    let values = headers.get_all(CONTENT_ENCODING).iter().chain(headers.get_all(TRANSFER_ENCODING));
    let names = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let is_no_op = |name: &[u8]| {
        ["", "identity", "chunked"].iter().any(|no_op| name.eq_ignore_ascii_case(no_op.as_bytes()))
    };
    (names.map(<[u8]>::trim_ascii).filter(|name| !is_no_op(name)))
        .map(|name| String::from_utf8_lossy(name).to_ascii_lowercase())
        .collect()
}

/// Removes `codings` from `body`, last first, producing at most `limit` bytes for each.
/// The error continues the sentence "the reply …".
fn decode_body(mut body: Bytes, codings: &[String], limit: usize) -> Result<Bytes, String> {
    if codings.len() > MAX_CODINGS {
        return Err(format!("has {} encodings; at most {MAX_CODINGS} are decoded", codings.len()));
    }
    for coding in codings.iter().rev() {
        let describe_error = |error| format!("is not valid in its encoding {coding:?}: {error}");
        let Some(decoder) = create_decoder(coding, &body).map_err(describe_error)? else {
            // Some servers put a charset or "none" in `Content-Encoding`.
            if str::from_utf8(&body).is_ok() {
                continue;
            }
            return Err(format!(
                "has the unsupported encoding {coding:?}; use gzip, deflate, br or zstd"
            ));
        };
        let mut decoded = Vec::new();
        let max_bytes = (limit as u64).saturating_add(1);
        decoder.take(max_bytes).read_to_end(&mut decoded).map_err(describe_error)?;
        if decoded.len() > limit {
            return Err(format!("exceeds the `limits.response` of {limit} bytes once decoded"));
        }
        body = decoded.into();
    }
    Ok(body)
}

/// Returns a reader that decodes `body`, or `None` if `coding` is unknown.
fn create_decoder<'a>(coding: &str, body: &'a [u8]) -> io::Result<Option<Box<dyn Read + 'a>>> {
    Ok(Some(match coding {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(body)),
        "deflate" if has_zlib_header(body) => Box::new(ZlibDecoder::new(body)),
        // Some servers omit the zlib wrapper (RFC 9110, section 8.4.1.2).
        "deflate" => Box::new(DeflateDecoder::new(body)),
        "br" if body.first() == Some(&BROTLI_LARGE_WINDOW_MARKER) => {
            return Err(io::Error::other("the Brotli window exceeds 16 MiB"));
        }
        "br" => Box::new(brotli_decompressor::Decompressor::new(body, 4096)),
        "zstd" => {
            let mut decoder = zstd::Decoder::with_buffer(body)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        _ => return Ok(None),
    }))
}

/// Whether `body` starts with a zlib header: method 8, and a multiple of 31 (RFC 1950, 2.2).
fn has_zlib_header(body: &[u8]) -> bool {
    body.first_chunk().is_some_and(|header: &[u8; 2]| {
        header[0] & 0x0f == 8 && u16::from_be_bytes(*header).is_multiple_of(31)
    })
}

#[cfg(test)]
mod tests {
    use flate2::{
        Compression,
        bufread::{DeflateEncoder, GzEncoder, ZlibEncoder},
    };

    use super::*;

    const BODY: &[u8] = br#"{"id": 731}"#;
    const LIMIT: usize = 1000;

    fn read_all(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn encode_gzip(body: &[u8]) -> Vec<u8> {
        read_all(GzEncoder::new(body, Compression::fast()))
    }

    /// Returns `BODY` in each supported coding, with that coding's name.
    fn list_encoded_bodies() -> [(&'static str, Vec<u8>); 5] {
        [
            ("GZip", encode_gzip(BODY)),
            ("deflate", read_all(ZlibEncoder::new(BODY, Compression::fast()))),
            ("deflate", read_all(DeflateEncoder::new(BODY, Compression::fast()))),
            // One uncompressed meta-block of 11 bytes, then the empty last one.
            ("br", [b"\x0b\x05\x80", BODY, b"\x03"].concat()),
            ("zstd", zstd::encode_all(BODY, 1).unwrap()),
        ]
    }

    /// Decompresses a response with `body` whose `header` has the value `codings`.
    async fn decompress(header: &str, codings: &str, body: &[u8]) -> Result<Bytes, SendError> {
        let message = http::Response::builder().header(header, codings).body(body.to_vec().into());
        let response = Response { message: message.unwrap(), trailers: HeaderMap::new() };
        let message =
            decompress_response(response, BodyLimit { bytes: LIMIT, ..BodyLimit::default() })
                .await?
                .message;
        assert!(message.body().is_empty() || list_codings(message.headers()).is_empty());
        Ok(message.into_body())
    }

    #[tokio::test]
    async fn each_coding_is_decoded() {
        let others = [
            ("gzip, identity, x-gzip", encode_gzip(&encode_gzip(BODY))),
            ("gzip", [encode_gzip(&BODY[..4]), encode_gzip(&BODY[4..])].concat()),
            ("UTF-8", BODY.to_vec()),
        ];
        for (codings, body) in list_encoded_bodies().into_iter().chain(others) {
            let decoded = decompress("content-encoding", codings, &body).await;
            assert_eq!(decoded.as_deref(), Ok(BODY), "{codings}");
        }
        let decoded = decompress("transfer-encoding", "gzip, chunked", &encode_gzip(BODY)).await;
        assert_eq!(decoded.as_deref(), Ok(BODY));
        assert_eq!(decompress("content-encoding", "gzip", b"").await, Ok(Bytes::new()));
    }

    #[tokio::test]
    async fn a_truncated_body_is_an_error() {
        for (coding, body) in list_encoded_bodies() {
            let decoded = decompress("content-encoding", coding, &body[..body.len() - 3]).await;
            assert!(matches!(decoded, Err(SendError::MaybeSent(_))), "{coding}: {decoded:?}");
        }
    }

    #[tokio::test]
    async fn an_oversized_or_unsupported_body_names_the_cause() {
        let at_limit = decompress("content-encoding", "gzip", &encode_gzip(&[0; LIMIT])).await;
        assert_eq!(at_limit.unwrap().len(), LIMIT);
        for (codings, body, expected) in [
            ("gzip", encode_gzip(&[0; LIMIT + 1]), "`limits.response` of 1000 bytes"),
            ("compress", b"\x1f\x9d\x90".to_vec(), "unsupported encoding \"compress\""),
            ("br", vec![BROTLI_LARGE_WINDOW_MARKER, 0x1e], "window"),
            ("gzip,gzip,gzip,gzip", BODY.to_vec(), "4 encodings"),
        ] {
            let decoded = decompress("content-encoding", codings, &body).await;
            assert!(
                matches!(&decoded, Err(SendError::MaybeSent(reason)) if reason.contains(expected)),
                "{codings}: {decoded:?}"
            );
        }
    }
}
