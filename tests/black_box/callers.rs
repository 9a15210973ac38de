//! What each caller may use and see.

use crate::harness::*;

const SHOP_TOKEN: &str = "the-token-of-the-shop";
const DESK_TOKEN: &str = "the-token-of-the-desk";

/// Starts a server with the callers `shop` and `desk`, which may use `bank` but not `vault`.
async fn start_with_two_callers() -> (MockBank, Server) {
    let bank = MockBank::start(true).await;
    let callers = "[callers.shop]\ntoken = { file = 'shop.token' }\nparticipants = ['bank']\n\
        [callers.desk]\ntoken = { env = 'DESK' }\nparticipants = ['bank']\nacts_for_users = true\n";
    let mut directory = TestDirectory::new(
        &(bank.format_participant("bank", "") + &bank.format_participant("vault", "") + callers),
    );
    directory.write_file("shop.token", format!("\u{feff}{SHOP_TOKEN}\r\n"));
    directory.env.insert("DESK", DESK_TOKEN.into());
    (bank, directory.start_server().await)
}

#[tokio::test]
async fn caller_is_limited_to_its_grants_and_its_transactions() {
    let (bank, server) = start_with_two_callers().await;
    let shop = server.with_token(SHOP_TOKEN);
    let desk = server.with_token(DESK_TOKEN);
    let request =
        |participant| json!({ "id": "t", "steps": [build_step("a", participant, "two-phase")] });
    let for_user = merge_json(request("bank"), json!({ "id": "u", "context": "ann" }));
    for forbidden_request in [request("vault"), request("nobody"), for_user.clone()] {
        shop.post("/v1/transactions", forbidden_request).await.assert_error(403, "FORBIDDEN");
    }
    desk.run_transaction(for_user).await;
    assert_eq!(bank.list_requests()[0].headers["assent-context"], "ann");

    shop.run_transaction(request("bank")).await;
    for query in ["", "?history=true"] {
        desk.get(&format!("/v1/transactions/t{query}"))
            .await
            .assert_error(404, "TRANSACTION_NOT_FOUND");
    }
    for decision in ["commit", "rollback"] {
        desk.send_decision("t", decision).await.assert_error(404, "TRANSACTION_NOT_FOUND");
    }
    desk.post("/v1/transactions", request("bank")).await.assert_error(409, "ID_CONFLICT");
    for (caller, count) in [(&shop, 1), (&desk, 1), (&server.api, 2)] {
        for query in ["", "?state=prepared"] {
            let page = caller.get(&format!("/v1/transactions{query}")).await.expect_ok();
            assert_eq!(page["transactions"].as_array().unwrap().len(), count);
        }
    }
    assert_eq!(shop.send_decision("t", "commit").await.expect_ok()["state"], "committed");

    server.directory.write_file("shop.token", "a-new-token-for-the-shop");
    wait_until("the old token is refused", async || {
        shop.get("/v1/transactions").await.status == 401
    })
    .await;
    server.with_token("a-new-token-for-the-shop").get("/v1/transactions/t").await.expect_ok();
}
