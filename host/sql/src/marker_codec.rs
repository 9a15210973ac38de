//! The format of a marker's `output` column, which identifies the request and encrypts the output.
//!
//! An encrypted value is `assent1:BRANCH:FINGERPRINT:BASE64`. `BRANCH` is empty outside a prepared
//! branch, and `BASE64` is a nonce followed by the AES-256-GCM-SIV ciphertext. Release 0.1.0 reads
//! and writes only plain JSON, which has no fingerprint and so matches every request.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use assent_protocol::{Plan, Timestamp, Transaction, TransactionId};
use aws_lc_rs::{aead, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};
use quick_cache::sync::Cache;

use crate::{Branch, Error, Fault};

/// The newest format that this release reads. Plain JSON is format 0.
pub const MARKER_FORMAT: u8 = 1;
const PREFIX: &str = "assent1:";
/// The installation id of calls made without a store. No node recovers their branches.
const STANDALONE_INSTALLATION: &str = "trial";
const MAX_CACHED_FINGERPRINTS: usize = 1024;

/// A keyed hash of a transaction's id, caller and request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 16]);

/// What a step's row says about its phase.
pub(crate) enum MarkerState {
    Absent,
    /// The row has no output: a compensation inserted it to block the action.
    Blocked,
    /// The phase took effect, with this output.
    Applied(String),
    /// Written for another request with the same transaction id.
    Foreign,
}

/// Encrypts and decrypts marker outputs, and fingerprints requests, for one installation.
pub struct MarkerCodec {
    pub installation: String,
    cipher: aead::LessSafeKey,
    fingerprint_key: hmac::Key,
    /// False while some node of the cluster reads only plain JSON.
    is_encrypting: AtomicBool,
    /// By id, creation time and root span. Hashing a wide request for each step would be quadratic.
    fingerprints: Cache<(TransactionId, Timestamp, u64), Fingerprint>,
}

impl MarkerCodec {
    /// Derives the keys from `secret`, which must not change for the life of `installation`.
    pub fn new(installation: &str, secret: &[u8]) -> Arc<Self> {
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let cipher_key = hmac::sign(&root, b"output");
        let cipher = aead::UnboundKey::new(&aead::AES_256_GCM_SIV, cipher_key.as_ref());
        Arc::new(Self {
            installation: installation.into(),
            cipher: aead::LessSafeKey::new(cipher.expect("SHA-256 yields 32 bytes")),
            fingerprint_key: hmac::Key::new(
                hmac::HMAC_SHA256,
                hmac::sign(&root, b"fingerprint").as_ref(),
            ),
            is_encrypting: true.into(),
            fingerprints: Cache::new(MAX_CACHED_FINGERPRINTS),
        })
    }

    /// Returns the codec for `assent adapter` and `assent check`, which have no store or secret.
    pub fn for_standalone() -> Arc<Self> {
        static CODEC: LazyLock<Arc<MarkerCodec>> =
            LazyLock::new(|| MarkerCodec::new(STANDALONE_INSTALLATION, &[]));
        CODEC.clone()
    }

    /// Enables encryption if `format`, the newest that every node of the cluster reads, has it.
    pub fn set_cluster_format(&self, format: u8) {
        self.is_encrypting.store(format >= MARKER_FORMAT, Relaxed);
    }

    /// Returns the fingerprint of a transaction, from the cache if possible.
    pub fn get_fingerprint(&self, Transaction { id, plan, .. }: &Transaction) -> Fingerprint {
        let key = (id.clone(), plan.created_at, plan.trace.span_id);
        self.fingerprints.get(&key).unwrap_or_else(|| {
            let mut hash = hmac::Context::with_key(&self.fingerprint_key);
            hash.update(id.as_str().as_bytes());
            // Each `assent adapter call` builds its own request, so only the id relates them.
            if self.installation != STANDALONE_INSTALLATION {
                hash.update(serialize_request(plan).as_bytes());
            }
            let fingerprint = Fingerprint(*hash.sign().as_ref().first_chunk().expect("32 bytes"));
            self.fingerprints.insert(key, fingerprint);
            fingerprint
        })
    }

    /// Returns the stored form of `output`: encrypted if every node can read that, or else plain.
    pub(crate) fn encode(
        &self,
        fingerprint: Fingerprint,
        branch: Option<&Branch>,
        output: &str,
    ) -> String {
        if self.is_encrypting.load(Relaxed) {
            self.encrypt(fingerprint, branch, output)
        } else {
            output.into()
        }
    }

    /// Encrypts `output` under an authenticated header that holds `branch` and `fingerprint`.
    /// Returns `HEADER:BODY`, where the body is the nonce and ciphertext in base64.
    pub(crate) fn encrypt(
        &self,
        fingerprint: Fingerprint,
        branch: Option<&Branch>,
        output: &str,
    ) -> String {
        let header = format_prefix(branch) + &hex::encode(fingerprint.0);
        let nonce = rand::random::<[u8; aead::NONCE_LEN]>();
        let mut body = Vec::from(output);
        self.cipher
            .seal_in_place_append_tag(
                aead::Nonce::assume_unique_for_key(nonce),
                aead::Aad::from(&header),
                &mut body,
            )
            .expect("an output is far below the cipher's size limit");
        format!("{header}:{}", BASE64_STANDARD.encode([&nonce[..], &body].concat()))
    }

    /// Decodes `stored`, or returns `Foreign` if it was written under another `fingerprint`. An
    /// error means that it fails authentication.
    pub(crate) fn decode(
        &self,
        fingerprint: Fingerprint,
        stored: &str,
    ) -> Result<MarkerState, Error> {
        let Some((header, body)) = stored.rsplit_once(':').filter(|_| stored.starts_with(PREFIX))
        else {
            return Ok(MarkerState::Applied(stored.into()));
        };
        if !header.ends_with(&hex::encode(fingerprint.0)) {
            return Ok(MarkerState::Foreign);
        }
        self.decrypt(header, body).map(MarkerState::Applied).ok_or_else(|| {
            let detail = "the step's row in assent_markers is damaged; restore it from a backup";
            Error::new(Fault::Unavailable, "MARKER_DAMAGED", detail)
        })
    }

    /// Decrypts the base64 `body`. `None` if it is malformed, or it or `header` was altered.
    fn decrypt(&self, header: &str, body: &str) -> Option<String> {
        let mut bytes = BASE64_STANDARD.decode(body).ok()?;
        let (nonce, ciphertext) = bytes.split_first_chunk_mut()?;
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        let plaintext = self.cipher.open_in_place(nonce, aead::Aad::from(header), ciphertext);
        str::from_utf8(plaintext.ok()?).ok().map(Into::into)
    }
}

/// Returns the prefix of every value that is encrypted for `branch`.
pub(crate) fn format_prefix(branch: Option<&Branch>) -> String {
    format!("{PREFIX}{}:", branch.map(Branch::format_attempt).unwrap_or_default())
}

/// Serializes the caller and request of `plan` for hashing. Fingerprints are stored, so the fields
/// are listed here: adding a field to `Request` must not change an open transaction's fingerprint.
fn serialize_request(plan: &Plan) -> String {
    let request = plan.request.canonicalize();
    let steps = request.steps.iter().map(|step| {
        let action = (&step.name, &step.participant, step.mode, &step.operation);
        let conditions = (&step.after, &step.bind, &step.when, &step.unless);
        (action, step.input.as_str(), conditions, &step.resource_id, &step.endpoint_url)
    });
    let content = (
        (&plan.caller, &request.context, &request.description),
        (&request.flow, request.input.as_ref().map(|input| input.as_str())),
        (request.commit, request.timeout_seconds, &request.locks),
        steps.collect::<Vec<_>>(),
    );
    serde_json::to_string(&content).expect("every map key is a string")
}

#[cfg(test)]
mod tests {
    use super::*;
    use assent_protocol::{Json, PinnedParticipant, Request, Step, Trace};

    /// Builds the one-step transaction `order-1` for `caller`, with the JSON `input`.
    fn build_transaction(caller: &str, input: &str) -> Transaction {
        let input = Json::parse(input.into()).unwrap();
        let steps = vec![Step { participant: "bank".into(), input, ..Step::default() }];
        let trace = Trace { span_id: rand::random(), ..Trace::default() };
        let mut request = Request { steps, ..Request::default() };
        let plan = Plan::new(&mut request, caller, Timestamp(0), trace, |_| {
            Ok(PinnedParticipant::default())
        });
        Transaction::new(TransactionId::from_stored("order-1".into()), plan.unwrap().into())
    }

    #[test]
    fn fingerprint_input_is_stable() {
        assert_eq!(
            serialize_request(&build_transaction("shop", r#"{"b": 1.50, "a": 2}"#).plan),
            r#"[["shop",null,null],[null,null],["manual",60,[]],[[["step-1","bank","two-phase",""],"{\"a\":2,\"b\":1.50}",[null,{},null,null],null,null]]]"#
        );
    }

    #[test]
    fn output_decodes_only_for_the_same_request() {
        let codec = MarkerCodec::new("0123456789abcdef", b"secret");
        let fingerprint = |caller, input| codec.get_fingerprint(&build_transaction(caller, input));
        let original = fingerprint("shop", r#"{"a":1,"b":2}"#);
        let stored = codec.encode(original, None, r#"{"iban":"DE89"}"#);
        assert!(!stored.contains("iban"));

        let repeated = codec.decode(fingerprint("shop", r#"{"b": 2, "a": 1}"#), &stored);
        assert!(
            matches!(repeated, Ok(MarkerState::Applied(output)) if output == r#"{"iban":"DE89"}"#)
        );
        for other in [fingerprint("shop", r#"{"a":1}"#), fingerprint("crm", r#"{"a":1,"b":2}"#)] {
            assert!(matches!(codec.decode(other, &stored), Ok(MarkerState::Foreign)));
        }
        assert!(codec.decode(original, &stored[..stored.len() - 4]).is_err());
    }
}
