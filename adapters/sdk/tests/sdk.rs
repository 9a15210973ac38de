//! Tests of the SDK through its public API.

use std::time::Duration;

use assent_adapter::auth::Auth;
use assent_adapter::http::Request;
use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Adapter, Call, Description, Json, Later, Mode, Number, Outcome, Phase};
use assent_adapter::{Resolution, Result, Value, cache, json};
use serde::{Deserialize, Serialize};

/// An adapter that posts an `Order`. Two operation names make it send another request first.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shop {
    #[serde(default)]
    auth: Auth,
}

#[derive(Deserialize, Serialize)]
struct Order {
    amount: Number,
    extra: Option<Json>,
}

const URL: &str = "http://shop.test";

impl Adapter for Shop {
    /// Requests only what `auth` needs.
    fn describe(&self) -> Description {
        self.auth.describe(Description::new())
    }

    /// Posts the order in the input of `call`, and requests a retry unless the status is 200 or
    /// 201. `look-then-order` and `order-twice` send another request first.
    fn perform(&self, call: &Call) -> Result<Outcome> {
        if call.operation == "look-then-order" {
            Request::get(URL).send()?;
        } else if call.operation == "order-twice" {
            let mut first = Request::post(URL).send()?;
            if first.status == 401 {
                first.had_no_effect();
            }
        }
        let order = Json::of(&call.input::<Order>()?)?;
        let response = self.auth.send(Request::post(URL).json(order))?;
        Ok(match response.status {
            200 => Outcome::applied(response.output()),
            201 => Outcome::applied(Json::of(&response.json::<Order>()?)?),
            _ => Outcome::retry_after("busy", response.retry_after()),
        })
    }
}

assent_adapter::export!(Shop);

/// Creates a harness with the `auth` setting, and grants the secret `key`.
fn create_harness(auth: Value) -> Harness<Shop> {
    let shop = Harness::new(json!({"auth": auth}));
    shop.secret("key", "s3 cret\n");
    shop
}

fn create_unauthenticated_harness() -> Harness<Shop> {
    create_harness(json!("none"))
}

fn create_oauth2_harness() -> Harness<Shop> {
    create_harness(json!({"oauth2": {
        "token_url": "http://id.test", "client_id": "me", "secret": "key", "params": {"scope": "a b"},
    }}))
}

fn build_call(operation: &str) -> Call {
    testing::call(Mode::Saga, Phase::Commit, operation, r#"{"amount": 1}"#)
}

#[test]
fn error_is_retry_before_effect_and_unknown_after() {
    let shop = create_unauthenticated_harness();
    let retry = Outcome::retry;
    let unknown = Outcome::unknown;
    assert_eq!(shop.refuse_connection().perform(&build_call("order")), retry("connection refused"));
    assert_eq!(shop.lose_reply().perform(&build_call("order")), unknown("connection reset"));
    // The instance is reused, and the previous call's possible effect must not carry over.
    assert_eq!(
        shop.lose_reply().perform(&build_call("look-then-order")),
        retry("connection reset")
    );

    shop.reply(200, "").refuse_connection();
    assert_eq!(shop.perform(&build_call("order-twice")), unknown("connection refused"));
    shop.reply(401, "").refuse_connection();
    assert_eq!(shop.perform(&build_call("order-twice")), retry("connection refused"));
    assert!(matches!(shop.reply(201, "<p>").perform(&build_call("order")), Outcome::Unknown(_)));
}

#[test]
fn invalid_input_is_refused_before_effect_and_unknown_after() {
    let shop = create_unauthenticated_harness();
    let build_invalid_call = |operation| Call { input: json!({}).into(), ..build_call(operation) };
    let reason = "bad input: missing field `amount`";
    assert_eq!(shop.perform(&build_invalid_call("order")), Outcome::refused(reason));
    assert_eq!(
        shop.reply(200, "").perform(&build_invalid_call("order-twice")),
        Outcome::unknown(reason)
    );
}

#[test]
fn settings_parse_error_names_key() {
    let problems =
        create_harness(json!({"basic": {"user": true, "secret": "key"}})).describe().problems;
    assert_eq!(problems, ["auth.basic.user: invalid type: boolean `true`, expected a string"]);
    assert_eq!(create_unauthenticated_harness().describe().problems, [""; 0]);
}

#[test]
fn default_resolve_returns_cannot_tell() {
    assert!(matches!(
        create_unauthenticated_harness().resolve(&build_call("order")),
        Resolution::CannotTell(_)
    ));
}

#[test]
fn numbers_keep_their_digits_through_typed_values() {
    let text = r#"{"amount":123456789012345678901234567890.10,"extra":[1E2, -0.0]}"#;
    let shop = create_unauthenticated_harness();
    shop.reply(200, "").perform(&Call { input: Json::new(text).unwrap(), ..build_call("order") });
    assert_eq!(shop.requests()[0].text(), text);
}

#[test]
fn pointer_returns_value_verbatim() {
    let json = Json::new(r#" {"a/b": [0, {"~": 1.50, "": "\u00e9"}], "n": null}"#).unwrap();
    let text = |pointer| json.pointer(pointer)?.scalar_text();
    assert_eq!(text("/a~1b/1/~0").as_deref(), Some("1.50"));
    assert_eq!(text("/a~1b/1/").as_deref(), Some("é"));
    assert_eq!((json.pointer("/n"), text("/n")), (Some(().into()), None));
    for missing in ["n", "/x", "/n/x", "/a~1b/2", "/a~1b/01", "/a~1b/+1"] {
        assert_eq!(json.pointer(missing), None, "{missing}");
    }
}

#[test]
fn any_body_converts_to_json_output() {
    let shop = create_unauthenticated_harness();
    for (body, output) in [
        (&b""[..], "null"),
        (b"{\"n\": 1.10}\n", r#"{"n": 1.10}"#),
        (b"\xef\xbb\xbf[]", "[]"),
        (b"OK \"then\"", r#""OK \"then\"""#),
        (b"1 2", r#""1 2""#),
        (b"\"\xff\"", "\"\\\"\u{fffd}\\\"\""),
    ] {
        assert_eq!(
            shop.reply(200, body).perform(&build_call("order")),
            Outcome::Applied(output.into())
        );
    }
}

#[test]
fn retry_after_parses_seconds_and_dates() {
    let shop = create_unauthenticated_harness();
    for (header, delay_ms) in [
        ("120", Some(120_000)),
        ("Fri, 01 Mar 2024 01:02:03 GMT", Some(3_723_000)),
        ("Wed, 01 Jan 2025 00:00:00 GMT", Some(306 * 86_400_000)),
        ("Thu, 29 Feb 2024 23:59:59 GMT", Some(0)),
        ("18446744073709551615", Some(u64::MAX)),
        ("Sat, 00 Jan 0000 00:00:00 GMT", None),
        ("-1", None),
    ] {
        shop.reply_with(Reply::new(429, "").header("Retry-After", header));
        let expected = Outcome::Retry(Later { reason: "busy".into(), delay_ms });
        assert_eq!(shop.perform(&build_call("order")), expected, "{header}");
    }
}

#[test]
fn each_auth_scheme_sets_its_header() {
    for (auth, name, value) in [
        (json!({"bearer": {"secret": "key"}}), "authorization", "Bearer s3 cret"),
        (
            json!({"basic": {"user": "me", "secret": "key"}}),
            "authorization",
            "Basic bWU6czMgY3JldA==",
        ),
        (json!({"header": {"name": "X-Key", "secret": "key"}}), "x-key", "s3 cret"),
    ] {
        let shop = create_harness(auth);
        assert_eq!(shop.describe().needs.secrets, ["key"]);
        shop.reply(200, "").perform(&build_call("order"));
        assert_eq!(shop.requests()[0].header(name), Some(value));
    }
    let ungranted = create_harness(json!({"bearer": {"secret": "other"}}));
    assert!(matches!(ungranted.perform(&build_call("order")), Outcome::Retry(_)));
}

#[test]
fn token_is_cached_until_expired_or_rejected() {
    let shop = create_oauth2_harness();
    let issue =
        |token| shop.reply(200, json!({"access_token": token, "expires_in": 100}).to_string());
    let order = |status| {
        shop.reply(status, "").perform(&build_call("order"));
        shop.requests().pop().unwrap().header("authorization").unwrap().to_owned()
    };
    issue("one");
    assert_eq!(order(200), "Bearer one");
    shop.advance(Duration::from_secs(89));
    assert_eq!(order(200), "Bearer one");
    shop.advance(Duration::from_secs(2));
    issue("two");
    assert_eq!(order(401), "Bearer two");
    issue("three");
    assert_eq!(order(200), "Bearer three");
}

#[test]
fn token_fetch_failure_is_retry_without_secret_in_reason() {
    let shop = create_oauth2_harness();
    assert!(matches!(shop.lose_reply().perform(&build_call("order")), Outcome::Retry(_)));
    shop.reply(400, r#"{"error": "invalid_client", "error_description": "s3 cret is wrong"}"#);
    let expected = Outcome::retry("OAuth 2 token: HTTP 400: invalid_client");
    assert_eq!(shop.perform(&build_call("order")), expected);

    let request = &shop.requests()[0];
    assert_eq!(request.text(), "grant_type=client_credentials&scope=a%20b");
    assert_eq!(request.header("authorization"), Some("Basic bWU6czMlMjBjcmV0"));
}

#[test]
fn credentials_in_body_are_sent_as_form_fields() {
    let shop = create_harness(json!({"oauth2": {
        "token_url": "http://id.test", "client_id": "me", "secret": "key", "credentials_in_body": true,
    }}));
    shop.refuse_connection().perform(&build_call("order"));
    let request = &shop.requests()[0];
    assert_eq!(
        request.text(),
        "grant_type=client_credentials&client_id=me&client_secret=s3%20cret"
    );
    assert_eq!(request.header("authorization"), None);
}

#[test]
fn oversized_cache_entry_deletes_previous_value() {
    cache::set("key", "small", Duration::from_secs(1));
    cache::set("key", &"x".repeat(16 * 1024), Duration::from_secs(1));
    assert_eq!(cache::get("key"), None);
}
