//! A mock identity provider that signs JWTs with one key.

use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use rcgen::KeyPair;

use super::{Value, json, merge_json};

/// The `[jwt]` section that matches the default claims. The key source must be appended.
pub const JWT_CONFIG: &str = "[jwt]\nissuer = 'https://id.example'\naudience = 'assent'\n";

/// A generated signing key and its JWT header.
pub struct TokenIssuer {
    /// The public key.
    pub pem: String,
    header: Header,
    key: EncodingKey,
}

impl TokenIssuer {
    /// Generates a key with key id `id`. `algorithm` is RS256 or ES256.
    pub fn new(algorithm: Algorithm, id: &str) -> Self {
        let is_rsa = algorithm == Algorithm::RS256;
        let kind = if is_rsa { &rcgen::PKCS_RSA_SHA256 } else { &rcgen::PKCS_ECDSA_P256_SHA256 };
        let pair = KeyPair::generate_for(kind).unwrap();
        let parse_key = if is_rsa { EncodingKey::from_rsa_pem } else { EncodingKey::from_ec_pem };
        let header = Header { kid: Some(id.into()), ..Header::new(algorithm) };
        Self {
            pem: pair.public_key_pem(),
            header,
            key: parse_key(pair.serialize_pem().as_bytes()).unwrap(),
        }
    }

    /// Returns the public key as a JWK.
    pub fn to_jwk(&self) -> Value {
        merge_json(
            json!(Jwk::from_encoding_key(&self.key, self.header.alg).unwrap()),
            json!({ "kid": self.header.kid }),
        )
    }

    /// Returns a signed JWT with valid default claims, which `claims` extends or overrides.
    pub fn sign_token(&self, claims: Value) -> String {
        let exp = jsonwebtoken::get_current_timestamp() + 3600;
        let valid_claims = json!({ "iss": "https://id.example", "aud": "assent", "exp": exp, "sub": "shop-service" });
        jsonwebtoken::encode(&self.header, &merge_json(valid_claims, claims), &self.key).unwrap()
    }
}
