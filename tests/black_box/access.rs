//! Authentication, roles and rate limits, for every API method.

use futures_util::future::join_all;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use prost::Message;
use reqwest::Method;

use crate::harness::{
    issuer::{JWT_CONFIG, TokenIssuer},
    services::ExternalService,
    *,
};

const ROLES: [&str; 5] = ["service", "monitor", "viewer", "operator", "admin"];
const SHOP_CALLER_CONFIG: &str =
    "[callers.shop]\nsubject = 'shop-service'\nparticipants = ['bank']\n";

/// One JSON route or gRPC method of the API.
struct Route {
    name: String,
    method: Method,
    path: String,
    is_grpc: bool,
}

/// Lists every route, from the OpenAPI document and the gRPC descriptors.
async fn list_routes(api: &ApiClient) -> Vec<Route> {
    let mut routes = Vec::new();
    for (path, methods) in api.get("/openapi.json").await.expect_ok()["paths"].as_object().unwrap()
    {
        for (method, operation) in methods.as_object().unwrap() {
            let name = operation["operationId"].as_str().unwrap().into();
            let method = method.to_uppercase().parse().unwrap();
            routes.push(Route { name, method, path: path.clone(), is_grpc: false });
        }
    }
    let sets = [
        assent_api::proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ];
    for file in
        sets.iter().flat_map(|set| prost_types::FileDescriptorSet::decode(*set).unwrap().file)
    {
        for (service, method) in file
            .service
            .iter()
            .flat_map(|service| service.method.iter().map(move |method| (service, method)))
        {
            let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
            routes.push(Route {
                name: method.name().into(),
                method: Method::POST,
                path,
                is_grpc: true,
            });
        }
    }
    assert!(routes.len() > 45);
    routes
}

impl Route {
    /// Calls the route with `victim` wherever it takes a transaction id, which in a gRPC request
    /// is the first field.
    async fn send_request(&self, api: &ApiClient) -> reqwest::Response {
        let path = self.path.replace("{id}", "victim").replace("{source}", "victim");
        let request = match (self.is_grpc, &*self.name) {
            (true, "Check" | "Watch" | "ListTransactions") => {
                api.build_request(Method::POST, &path).body(vec![0; 5])
            }
            (true, _) => {
                api.build_request(Method::POST, &path).body(&b"\0\0\0\0\x08\x0a\x06victim"[..])
            }
            (_, "WatchTransactions") => {
                api.build_request(Method::GET, &format!("{path}?transaction_id=victim"))
            }
            _ => api.build_request(self.method.clone(), &path),
        };
        let content_type = if self.is_grpc { "application/grpc" } else { "application/json" };
        request.header("content-type", content_type).send().await.unwrap()
    }

    /// Returns the index in `ROLES` that `docs/security.md` requires, or `None` if public.
    fn find_minimum_role(&self) -> Option<usize> {
        let docs = read_project_file("docs/security.md");
        let name = format!("`{}`", self.name);
        let row = docs.lines().find(|line| line.starts_with("| ") && line.contains(&name));
        let row = row.unwrap_or_else(|| panic!("docs/security.md gives {name} no role"));
        ROLES.iter().position(|role| row.starts_with(&format!("| `{role}`")))
    }
}

/// Returns the `assent-error` header of `response`, or an empty string.
fn get_error_code(response: &reqwest::Response) -> &str {
    response.headers().get("assent-error").map_or("", |code| code.to_str().unwrap())
}

#[tokio::test]
async fn every_route_requires_its_role_and_hides_other_callers_transactions() {
    let bank = MockBank::start(true).await;
    let issuer = TokenIssuer::new(Algorithm::ES256, "a");
    let roles = ROLES.map(|role| format!("{role}s = '{role}'")).join(", ");
    let jwt = format!(
        "{JWT_CONFIG}keys = 'keys.pem'\nrole_claim = '/realm/groups'\nroles = {{ {roles} }}\n"
    );
    let directory =
        TestDirectory::new(&(bank.format_participant("bank", "") + &jwt + SHOP_CALLER_CONFIG));
    directory.write_file("keys.pem", format!("\u{feff}{}", issuer.pem.replace('\n', "\r\n")));
    let server = directory.start_server().await;
    let shop = server.with_token(&issuer.sign_token(json!({})));
    shop.run_transaction(
        json!({ "id": "victim", "steps": [build_step("a", "bank", "two-phase")] }),
    )
    .await;

    let claims_for_role =
        |role| json!({ "sub": "ann", "realm": { "groups": ["staff", format!("{role}s")] } });
    let admin = |overrides| issuer.sign_token(merge_json(claims_for_role("admin"), overrides));
    let now = get_current_timestamp();
    let valid_token = admin(json!({}));
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(&valid_token).unwrap();
    let public_as_secret = EncodingKey::from_secret(issuer.pem.as_bytes()).unwrap();
    let bad_tokens = [
        String::new(),
        ADMIN_TOKEN[1..].into(),
        admin(json!({ "exp": now - 10 })),
        admin(json!({ "exp": null })),
        admin(json!({ "nbf": now + 600 })),
        admin(json!({ "aud": "another" })),
        admin(json!({ "iss": "https://other.example" })),
        TokenIssuer::new(Algorithm::ES256, "a").sign_token(claims_for_role("admin")),
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &public_as_secret).unwrap(),
        // {"alg":"none"}
        format!("eyJhbGciOiJub25lIn0.{}.", valid_token.split('.').nth(1).unwrap()),
        issuer.sign_token(json!({ "sub": "unknown-subject" })),
        admin(json!({ "realm": { "groups": "former admins" } })),
    ];
    let routes = list_routes(&server).await;
    for route in &routes {
        for (index, token) in bad_tokens.iter().enumerate() {
            let response = route.send_request(&server.with_token(token)).await;
            let expected = route.find_minimum_role().map_or("", |_| "UNAUTHENTICATED");
            assert_eq!(
                get_error_code(&response),
                expected,
                "{} with bad token {index}",
                route.path
            );
            assert_eq!(response.headers()["x-content-type-options"], "nosniff");
        }
    }
    for (rank, role) in ROLES.into_iter().enumerate() {
        let api = server.with_token(&issuer.sign_token(claims_for_role(role)));
        for route in &routes {
            let response = route.send_request(&api).await;
            let name = &*route.name;
            let reads_one_transaction =
                ["Status", "Participants"].iter().any(|suffix| name.ends_with(suffix))
                    || name == "WatchTransactions";
            let is_decision = ["CommitTransaction", "RollbackTransaction"].contains(&name);
            let expected = match role {
                _ if route.find_minimum_role().is_some_and(|minimum_rank| rank < minimum_rank) => {
                    Some("FORBIDDEN")
                }
                "service" | "monitor" if reads_one_transaction || is_decision => {
                    Some("TRANSACTION_NOT_FOUND")
                }
                "viewer" if is_decision => Some("FORBIDDEN"),
                _ if name == "KickJobs" && role != "admin" => Some("FORBIDDEN"),
                _ => None,
            };
            let code = get_error_code(&response);
            let is_refusal =
                ["UNAUTHENTICATED", "FORBIDDEN", "TRANSACTION_NOT_FOUND", "ROUTE_NOT_FOUND"]
                    .contains(&code);
            assert_eq!(is_refusal.then_some(code), expected, "{} as {role}", route.path);
            if name == "ListTransactions" {
                assert_eq!(response.text().await.unwrap().contains("victim"), rank >= 2, "{role}");
            }
        }
        let state = if rank >= 3 { "committed" } else { "prepared" };
        assert_eq!(shop.get_transaction("victim").await["state"], state, "after {role}");
    }
    server.with_token("").get("/live/../nothing").await.assert_error(401, "UNAUTHENTICATED");
    server.post("/health", "").await.assert_error(405, "METHOD_NOT_ALLOWED");
}

#[tokio::test]
async fn jwks_key_rotation_adds_and_removes_keys() {
    let bank = MockBank::start(true).await;
    let provider = MockBank::start(true).await;
    let old = TokenIssuer::new(Algorithm::RS256, "old");
    let new = TokenIssuer::new(Algorithm::ES256, "new");
    let publish = |keys: Value| {
        provider.set_action("/jwks", MockAction::Respond(200, json!({ "keys": keys }).to_string()))
    };
    provider.set_action("/jwks", MockAction::from_status(500));
    let jwt = format!("{JWT_CONFIG}jwks = '{}/jwks'\nrefresh = '1s'\n", provider.url);
    let server =
        Server::start(&(bank.format_participant("bank", "") + &jwt + SHOP_CALLER_CONFIG)).await;
    let [with_old, with_new] =
        [&old, &new].map(|key| server.with_token(&key.sign_token(json!({}))));
    with_old.get("/v1/transactions").await.assert_error(503, "JWT_KEYS_FAILED");

    publish(json!([{ "kty": "future" }, old.to_jwk()]));
    assert_eq!(
        with_old.run_transaction(json!({ "steps": [build_step("a", "bank", "saga")] })).await["caller"],
        "shop"
    );
    let request_count_before = provider.request_count();
    for reply in join_all((0..50).map(|_| with_new.get("/v1/transactions"))).await {
        reply.assert_error(401, "UNAUTHENTICATED");
    }
    assert!(
        provider.request_count() < request_count_before + 25,
        "each unknown key caused a JWKS fetch"
    );

    publish(json!([old.to_jwk(), new.to_jwk()]));
    with_new.get("/v1/transactions").await.expect_ok();
    publish(json!([new.to_jwk()]));
    wait_until("the old key is dropped", async || {
        with_old.get("/v1/transactions").await.status == 401
    })
    .await;
    provider.set_action("/jwks", MockAction::Disconnect);
    server.wait_until_health_contains("JWT_KEYS_FAILED").await;
    with_new.get("/v1/transactions").await.expect_ok();

    let expiring_client =
        server.with_token(&new.sign_token(json!({ "exp": get_current_timestamp() })));
    let watch = expiring_client.build_request(Method::GET, "/v1/events").send().await.unwrap();
    assert_contains(watch.text().await.unwrap(), "the JWT has expired");
}

/// Sends `request_count` concurrent requests across `apis`. Returns how many were not limited.
async fn count_admitted(apis: &[&ApiClient], request_count: usize) -> usize {
    let replies =
        join_all(apis.iter().cycle().take(request_count).map(|api| api.get("/v1/transactions")))
            .await;
    for reply in replies.iter().filter(|reply| reply.status != 200) {
        reply.assert_error(429, "RATE_LIMITED");
        assert!(reply.headers.contains_key("retry-after"));
    }
    replies.iter().filter(|reply| reply.status == 200).count()
}

#[tokio::test]
async fn rate_limit_applies_per_caller_and_method() {
    let mut directory = TestDirectory::new(
        "rate_limits.each_caller.ListTransactions = { per_second = 1, burst = 5 }
         [callers.shop]
         token.env = 'SHOP'
         rate_limits.ListTransactions = { per_second = 1, burst = 60 }",
    );
    directory.env.insert("SHOP", "the-token-of-the-shop".into());
    let server = directory.start_server().await;
    assert!((5..20).contains(&count_admitted(&[&server], 40).await));
    assert_eq!(count_admitted(&[&server.with_token("the-token-of-the-shop")], 40).await, 40);
    server.get("/v1/nodes").await.expect_ok();
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: .ci/run sets ASSENT_TEST_SERVICES and ASSENT_TEST_POSTGRES_URL"]
async fn rate_limit_is_shared_through_redis_and_local_while_redis_is_down() {
    let db = databases::TestDatabase::create(databases::DatabaseKind::Postgres).await;
    let mut redis = ExternalService::start_redis().await;
    let nodes = start_nodes_for_store(&db, || {
        let limit = "each_caller.ListTransactions = { per_second = 1, burst = 60 }";
        let mut directory =
            TestDirectory::new(&format!("[rate_limits]\nredis.env = 'REDIS'\n{limit}"))
                .with_store(&db.url);
        directory.env.insert("REDIS", format!("redis://{}", redis.address));
        directory
    });
    let nodes = nodes.await;
    let send_round_robin = async || {
        let mut count = 0;
        for node in nodes.iter().cycle().take(160) {
            count += count_admitted(&[node], 1).await;
        }
        count
    };
    assert_eq!(send_round_robin().await, 60);
    redis.kill();
    assert!((120..160).contains(&send_round_robin().await));
    nodes[0].wait_until_health_contains("REDIS_DOWN").await;
    redis.restart().await;
    wait_until("both use Redis again", async || {
        count_admitted(&[&nodes[0], &nodes[1]], 2).await;
        nodes[0].get("/health").await.json["redis"] == "ok"
    })
    .await;

    // The node retries a login that Redis has rejected.
    let client = redis::Client::open(format!("redis://{}", redis.address)).unwrap();
    let mut admin = client.get_multiplexed_async_connection().await.unwrap();
    for (commands, is_up) in [
        (["ACL SETUSER default >secret", "CLIENT KILL TYPE normal"], false),
        (["ACL SETUSER default nopass", "PING"], true),
    ] {
        for (name, rest) in commands.map(|line| line.split_once(' ').unwrap_or((line, ""))) {
            let words: Vec<_> = rest.split_whitespace().collect();
            redis::cmd(name).arg(words).exec_async(&mut admin).await.unwrap();
        }
        wait_until("/health shows the state of Redis", async || {
            count_admitted(&[&nodes[0]], 1).await;
            (nodes[0].get("/health").await.json["redis"] == "ok") == is_up
        })
        .await;
    }
    drop(nodes);
    db.remove().await;
}

#[tokio::test]
async fn caller_token_is_trimmed_and_must_differ_from_admin_token() {
    let directory = TestDirectory::new("callers.shop.token.file = 'shop'");
    directory.write_file("shop", ADMIN_TOKEN);
    directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["callers.shop.token", "ASSENT_TOKEN"]);

    directory.write_file("shop", "the-token-of-the-shop \r\n");
    let server = directory.start_server().await;
    server.with_token("the-token-of-the-shop").get("/v1/keys").await.assert_error(403, "FORBIDDEN");
    server.reload_config("").await;
    server.directory.write_file("assent.toml", "callers.shop.token.env = 'ASSENT_TOKEN'");
    assert_contains(server.post("/v1/reload", "").await.text, "give the caller another");
}

#[tokio::test]
async fn short_admin_token_is_rejected() {
    let mut directory = TestDirectory::new("");
    directory.env.insert("ASSENT_TOKEN", "a".repeat(15));
    directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["ASSENT_TOKEN must have 16 or more"]);

    directory.env.remove("ASSENT_TOKEN");
    std::fs::create_dir_all(directory.path("assent-data")).unwrap();
    directory.write_file("assent-data/token", "a");
    directory
        .run_command(&SERVE_ARGUMENTS)
        .await
        .assert_exit(1, &["assent-data/token must have 16 or more"]);
}

#[tokio::test]
async fn failed_logins_are_throttled_without_blocking_valid_tokens() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let send_guess = async |index| {
        let reply = server.with_token(&format!("guess-{index}")).get("/v1/nodes").await;
        reply.assert_error(401, "UNAUTHENTICATED");
    };
    join_all((0..60).map(send_guess)).await;
    let start = std::time::Instant::now();
    let sequential_guesses = async {
        for index in 0..8 {
            send_guess(index).await;
        }
        start.elapsed()
    };
    let (elapsed, status, _) = tokio::join!(
        sequential_guesses,
        server.directory.run_command_line("status"),
        server.run_transaction(json!({ "id": "t", "steps": [build_step("a", "bank", "saga")] })),
    );
    assert!(elapsed.as_secs() >= 2, "8 guesses took {elapsed:?}");
    status.assert_exit(0, &["Assent is ok"]);
    assert_eq!(bank.list_effects("t", "a"), ["commit"]);
    assert_contains(server.directory.read_log(), "LOGINS_THROTTLED");
}
