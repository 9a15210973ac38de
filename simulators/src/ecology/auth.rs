//! Token authentication, and the RSA decryption of the secret and the user id.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rsa::pkcs8::EncodePublicKey;
use rsa::{BoxedUint, PrivateKey};
use serde_json::{Value, json};

use crate::server::Request;

/// The id of the one registered application.
pub const APP_ID: &str = "assent-simulated-app";
/// The secret of that application.
pub const SECRET: &str = "5e1f0c1a-0000-4000-8000-51b01a7ed000";
const SESSION_COOKIE: &str = "ecology_JSessionid";

/// A small, fixed test key. It protects nothing, and RSA is slow in an unoptimized build.
static KEY: LazyLock<PrivateKey> = LazyLock::new(|| {
    let prime = |hex| BoxedUint::from_str_radix_vartime(hex, 16).expect("the digits are hex");
    let p = prime(
        "F531D25D8607515266194DFCF0C8B2D2503A6D511F8242B26C288E8BB98BECB9\
         649B4DD3F8A519758A670C58B88B735A2C3401F980451D8855DE42A69A86681D",
    );
    let q = prime(
        "D4EEF655CE20C739B25BD7B1F5F6F969D928262A5ED90B5E1DD6D725A755229D\
         C47FB8C836A7904D00B6EA65660FD59917216BD0311A1BB36EBC04812A005C63",
    );
    PrivateKey::from_p_q(p, q, BoxedUint::from(65_537_u64)).expect("both are prime")
});

/// Returns the public key in base64, as registration would return it in `spk`.
pub fn encode_public_key() -> String {
    BASE64.encode(KEY.to_public_key().to_public_key_der().expect("the key encodes").as_bytes())
}

/// Builds the `Set-Cookie` value of a session for `user`.
pub fn build_session_cookie(user: u64) -> String {
    format!("{SESSION_COOKIE}=aaa{user}; path=/")
}

/// Issues and verifies tokens.
pub struct Auth {
    max_lifetime: Duration,
    /// The expiry time of each token.
    tokens: HashMap<String, Instant>,
    issued_count: u64,
    /// Caches `decrypt` by ciphertext.
    decrypted: HashMap<String, Option<String>>,
}

impl Auth {
    /// Starts with no tokens. `token_lifetime` caps the lifetime that a client requests.
    pub fn new(token_lifetime: Option<Duration>) -> Self {
        Self {
            max_lifetime: token_lifetime.unwrap_or(Duration::MAX),
            tokens: HashMap::new(),
            issued_count: 0,
            decrypted: HashMap::new(),
        }
    }

    /// Invalidates every issued token.
    pub fn expire_tokens(&mut self) {
        self.tokens.clear();
    }

    /// Handles `applytoken`: returns a body with a new token, or a failure for bad credentials.
    pub fn issue_token(&mut self, request: &Request) -> Value {
        if request.header("appid") != APP_ID
            || self.decrypt(request.header("secret")) != Some(SECRET)
        {
            return build_failure("认证信息错误！");
        }
        let seconds = request.header("time").parse::<u32>().unwrap_or(1800);
        let lifetime = Duration::from_secs(seconds.into()).min(self.max_lifetime);
        self.issued_count += 1;
        let token = format!("00000000-0000-4000-8000-{:012}", self.issued_count);
        self.tokens.insert(token.clone(), Instant::now() + lifetime);
        let code = if self.issued_count % 2 == 1 { json!(0) } else { json!("0") };
        json!({"msg": "获取成功!", "code": code, "msgShowType": "none", "status": true, "token": token})
    }

    /// Returns the acting user of `request`, or the failure body if authentication fails.
    pub fn authenticate(&mut self, request: &Request) -> Result<u64, Value> {
        let token = request.header("token");
        match self.tokens.get(token) {
            _ if request.header("appid") != APP_ID => return Err(build_failure("认证信息错误！")),
            None => return Err(build_failure(&format!("token不存在或者超时：{token}"))),
            Some(expiry) if *expiry <= Instant::now() => {
                return Err(json!({"msg": "登录信息超时", "errorCode": "002", "status": false}));
            }
            Some(_) => {}
        }
        let session = request.cookie(SESSION_COOKIE).and_then(|cookie| cookie.strip_prefix("aaa"));
        let user = session.or_else(|| self.decrypt(request.header("userid")));
        user.and_then(|user| user.parse().ok()).ok_or_else(|| build_failure("userid解密失败"))
    }

    /// Decrypts the base64 text `encrypted`. Returns `None` if it is invalid.
    fn decrypt(&mut self, encrypted: &str) -> Option<&str> {
        let decrypt = || {
            let bytes = KEY.pkcs1v15_decrypt(&BASE64.decode(encrypted).ok()?).ok()?;
            String::from_utf8(bytes.to_vec()).ok()
        };
        self.decrypted.entry(encrypted.to_owned()).or_insert_with(decrypt).as_deref()
    }
}

/// Builds the body of an authentication failure with `message`.
fn build_failure(message: &str) -> Value {
    json!({"msg": message, "code": -1, "msgShowType": "none", "status": false})
}
