//! Checks that the simulators expose a naive client's bugs, so that adapter tests are meaningful.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use assent_simulators::{Ecology, EcologyOptions, Fault, RandomFaults, Sap, SapCall, Secret};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rsa::pkcs8::DecodePublicKey;

/// Sends a POST, and leaves the reply unread.
fn send_post(url: &str, path: &str, headers: &str, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let head = format!("host: test\r\nconnection: close\r\ncontent-length: {}", body.len());
    write!(stream, "POST {path} HTTP/1.1\r\n{head}\r\n{headers}\r\n\r\n{body}").unwrap();
    stream
}

/// Reads `stream` until it closes, and returns the raw response.
fn read_reply(mut stream: TcpStream) -> String {
    let mut reply = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

/// Sends a post of 10.50 CNY with the reference `exp-1` to `sap`, and leaves the reply unread.
fn post_voucher(sap: &Sap) -> TcpStream {
    let namespace = "http://sap.com/xi/SAPSCORE/SFIN";
    let service = "JournalEntryCreateRequestConfirmation_In";
    let headers = format!(
        "content-type: text/xml\r\nsoapaction: {namespace}/{service}/{service}Request\r\n\
         authorization: Basic {}",
        BASE64.encode(format!("ASSENT:{}", Sap::PASSWORD))
    );
    let header = "<MessageHeader><ID>1</ID><CreationDateTime/></MessageHeader>";
    let item = |amount| {
        format!(
            "<Item><GLAccount>1</GLAccount><AmountInTransactionCurrency currencyCode='CNY'>\
             {amount}</AmountInTransactionCurrency></Item>"
        )
    };
    let body = format!(
        "<s:JournalEntryBulkCreateRequest xmlns:s='{namespace}'>{header}\
         <JournalEntryCreateRequest>{header}<JournalEntry><OriginalReferenceDocumentType/>\
         <BusinessTransactionType/><AccountingDocumentType/><CreatedByUser/>\
         <CompanyCode>1010</CompanyCode><DocumentDate>2024-03-01</DocumentDate>\
         <PostingDate>2024-03-01</PostingDate>\
         <Reference1InDocumentHeader>exp-1</Reference1InDocumentHeader>{}{}\
         </JournalEntry></JournalEntryCreateRequest></s:JournalEntryBulkCreateRequest>",
        item("10.5"),
        item("-10.50")
    );
    send_post(sap.url(), "/sap/bc/srt/scs_ext/sap/journalentrycreaterequestconfi", &headers, &body)
}

#[tokio::test(flavor = "multi_thread")]
async fn sap_posts_duplicate_after_lost_reply() {
    let sap = Sap::start(Default::default()).await;
    sap.faults().enqueue(1, SapCall::Post, Fault::LoseReply);
    assert_eq!(read_reply(post_voucher(&sap)), "");
    assert!(read_reply(post_voucher(&sap)).contains("0100000002"));
    let amounts: Vec<_> =
        sap.find_active_documents("EXP-1").into_iter().map(|document| document.amount).collect();
    assert_eq!(amounts, ["10.50", "10.50"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sap_refusal_is_200_with_zero_or_blank_document_number() {
    let sap = Sap::start(Default::default()).await;
    sap.faults().enqueue(2, SapCall::Post, Fault::Refuse);
    for number in ["Document>0000000000<", "Document> <"] {
        let reply = read_reply(post_voucher(&sap));
        assert!(reply.starts_with("HTTP/1.1 200") && reply.contains(number), "{reply}");
    }
    assert!(sap.documents().is_empty());
    assert!(read_reply(post_voucher(&sap)).contains("<SeverityCode>2<"));
    assert_eq!(sap.documents().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_call_takes_effect_after_client_disconnects() {
    let sap = Sap::start(Default::default()).await;
    sap.faults().enqueue(1, SapCall::Post, Fault::Stall(Duration::from_millis(200)));
    let wait_until = async |is_done: &dyn Fn() -> bool| {
        let poll = async {
            while !is_done() {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), poll).await.unwrap();
    };
    let connection = post_voucher(&sap);
    wait_until(&|| sap.faults().call_count(SapCall::Post) == 1).await;
    drop(connection);
    wait_until(&|| sap.documents().len() == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn same_seed_injects_same_faults() {
    let sap = Sap::start(Default::default()).await;
    let failures = || {
        sap.faults().set_random(RandomFaults { seed: 7, fail: 0.5, ..RandomFaults::default() });
        [(); 30].map(|()| read_reply(post_voucher(&sap)).starts_with("HTTP/1.1 503"))
    };
    let first = failures();
    assert!(first.contains(&true) && first.contains(&false));
    assert_eq!(failures(), first);
    assert_eq!(sap.documents().len() + sap.faults().injected_count(), 60);
}

#[tokio::test(flavor = "multi_thread")]
async fn ecology_approves_twice_trusts_cookies_and_fails_inside_a_200() {
    let ecology = Ecology::start(EcologyOptions::default()).await;
    let config = ecology.participant_toml("bpm", Secret::Env("UNUSED"));
    let extract_after =
        |text: &str, start| text.split(start).nth(1)?.split('"').next().map(str::to_owned);
    let key = BASE64.decode(extract_after(&config, "public_key = \"").unwrap()).unwrap();
    let key = rsa::PublicKey::from_public_key_der(&key).unwrap();
    let encrypt = |text: &str| {
        BASE64.encode(key.pkcs1v15_encrypt_with_rng(&mut rand::rng(), text.as_bytes()).unwrap())
    };
    let app = format!("appid: {}", extract_after(&config, "app_id = \"").unwrap());
    let headers = format!("{app}\r\nsecret: {}", encrypt(Ecology::SECRET));
    let granted = read_reply(send_post(ecology.url(), "/api/ec/dev/auth/applytoken", &headers, ""));
    let token = extract_after(&granted, "\"token\":\"").unwrap();

    let id = ecology.create_request(&[11, 11, 12]);
    let submit = |user, cookie| {
        let headers = format!(
            "{app}\r\ntoken: {token}\r\nuserid: {}\r\ncookie: {cookie}\r\n\
             content-type: application/x-www-form-urlencoded",
            encrypt(user)
        );
        let path = "/api/workflow/paService/submitRequest";
        read_reply(send_post(ecology.url(), path, &headers, &format!("requestId={id}")))
    };
    let first = submit("11", "");
    submit("11", "");
    assert_eq!(ecology.get_request_state(id).approvals(), [11, 11]);

    let cookie = first.split("set-cookie: ").nth(1).unwrap().split(';').next().unwrap();
    assert!(submit("12", cookie).contains("NO_PERMISSION"));
    assert!(submit("12", "").contains("SUCCESS") && ecology.get_request_state(id).archived);

    ecology.expire_tokens();
    let expired = submit("12", "");
    assert!(expired.starts_with("HTTP/1.1 200") && expired.contains(r#""status":false"#));
}
