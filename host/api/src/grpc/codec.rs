//! A prost codec for tonic that reports a malformed message as invalid input, not as `INTERNAL`.

use std::{any::TypeId, marker::PhantomData};

use assent_protocol::ValidationError;
use bytes::Buf;
use prost::Message;
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use super::list_limits::check_list_limits;
use crate::{error::ApiError, proto::CreateTransactionRequest};

/// Encodes `Out` messages and decodes `In` messages. `build.rs` selects it for every service.
pub(crate) struct Codec<Out, In>(PhantomData<fn(Out) -> In>);

impl<Out, In> Default for Codec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + 'static, In: Message + Default + 'static> tonic::codec::Codec
    for Codec<Out, In>
{
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = Self;

    /// Returns the standard protobuf encoder.
    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    /// Returns a new `Codec`, which is its own decoder.
    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Out, In: Message + Default + 'static> Decoder for Codec<Out, In> {
    type Item = In;
    type Error = Status;

    /// Decodes all of `buffer` as one message, after checking the list limits of a create request.
    /// A malformed message is a validation error.
    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<In>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        if TypeId::of::<In>() == TypeId::of::<CreateTransactionRequest>() {
            check_list_limits(&bytes).map_err(ApiError::from)?;
        }
        let create_error =
            |error: prost::DecodeError| ValidationError::new("message", error.to_string());
        Ok(Some(In::decode(bytes).map_err(|error| ApiError::from(create_error(error)))?))
    }
}

/// Checks that `body` is exactly one uncompressed gRPC frame: a compression flag of 0, a
/// big-endian 32-bit length, and that many bytes.
pub(super) fn check_frame(body: &[u8]) -> Result<(), ValidationError> {
    match body.split_first_chunk() {
        Some((&[0, a, b, c, d], rest))
            if u32::from_be_bytes([a, b, c, d]) as usize == rest.len() =>
        {
            Ok(())
        }
        _ => {
            Err(ValidationError::new("message", "send one whole gRPC message, without compression"))
        }
    }
}
