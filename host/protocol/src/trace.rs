//! The W3C trace context of a transaction.

use minicbor::{Decode, Encode};

/// The trace id, span ids and sampling flag of one transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Trace {
    #[cbor(n(0), with = "minicbor::bytes")]
    pub id: [u8; 16],
    #[n(1)]
    pub sampled: bool,
    /// The caller's span id, or 0 if it sent none.
    #[n(2)]
    pub parent_span_id: u64,
    /// The id of the span that covers the whole transaction.
    #[n(3)]
    pub span_id: u64,
}

impl Trace {
    /// Parses a `traceparent` `header`. `None` if it is malformed: the standard ignores those.
    pub fn from_traceparent(header: &str) -> Option<Self> {
        let mut fields = header.split('-').skip(1);
        let id: [u8; 16] = hex::FromHex::from_hex(fields.next()?).ok()?;
        let parent_span_id = u64::from_be_bytes(hex::FromHex::from_hex(fields.next()?).ok()?);
        let [flags]: [u8; 1] = hex::FromHex::from_hex(fields.next()?).ok()?;
        let trace = Self { id, sampled: flags & 1 == 1, parent_span_id, span_id: 0 };
        (id != [0; 16] && parent_span_id != 0).then_some(trace)
    }

    /// Formats the `traceparent` header for the span `span_id` of this trace.
    pub fn format_traceparent(self, span_id: u64) -> String {
        let mut text = *b"00-00000000000000000000000000000000-0000000000000000-00";
        (hex::encode_to_slice(self.id, &mut text[3..35]))
            .and_then(|()| hex::encode_to_slice(span_id.to_be_bytes(), &mut text[36..52]))
            .expect("each field has room for its digits");
        text[54] += u8::from(self.sampled);
        String::from_utf8_lossy(&text).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traceparent_round_trip_changes_only_span_id() {
        for flags in ["00", "01"] {
            let header = |span_id| format!("00-0af7651916cd43dd8448eb211c80319c-{span_id}-{flags}");
            let trace = Trace::from_traceparent(&header("b7ad6b7169203331")).unwrap();
            assert_eq!(trace.format_traceparent(0xa1), header("00000000000000a1"));
        }
    }
}
