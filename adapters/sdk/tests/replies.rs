//! How a reply's body is decoded, and which bodies contradict a 2xx status.

use assent_adapter::http::{Request, Response};
use assent_adapter::testing::{Harness, Reply};
use assent_adapter::{Adapter, Call, Description, Outcome, Result, Value, json};

const JSON: &str = "application/json";
const XML: &str = "text/xml";
const HTML: &str = "text/html; charset=utf-8";

/// An adapter that exists only to create a `Harness`.
#[derive(serde::Deserialize)]
struct StubAdapter {}

impl Adapter for StubAdapter {
    /// Returns an empty description.
    fn describe(&self) -> Description {
        Description::new()
    }

    /// Panics, since no test calls the adapter.
    fn perform(&self, _: &Call) -> Result<Outcome> {
        unreachable!("the tests send their requests directly")
    }
}

/// Returns the response to a request that gets a 200 with `content_type` and `body`.
fn receive_response(content_type: &str, body: impl Into<Vec<u8>>) -> Response {
    let reply = Reply::new(200, body).header("content-type", content_type);
    Harness::<StubAdapter>::new(json!({})).reply_with(reply);
    Request::post("http://shop.test").send().unwrap()
}

/// Returns the XML of a SOAP envelope whose body is `payload`.
fn build_soap_envelope(payload: &str) -> String {
    format!(
        r#"<?xml version="1.0"?><s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/">
        <s:Header/><s:Body> {payload} </s:Body></s:Envelope>"#
    )
}

#[test]
fn find_failure_detects_failure_bodies() {
    let fault = build_soap_envelope("<s:Fault><faultcode>s:Server</faultcode></s:Fault>");
    let soap_flag = build_soap_envelope("<PayResponse><Success>false</Success></PayResponse>");
    let cases = [
        (JSON, r#"{"error": ["UserError"]}"#, "`error`"),
        (JSON, r#"{"error": "no stock"}"#, "`error`"),
        (JSON, r#"{"error": true}"#, "`error`"),
        (JSON, r#"{"\u0065rror": 7}"#, "`error`"),
        (JSON, r#"{"jsonrpc": "2.0", "id": 1, "error": {"code": -32000}}"#, "`error`"),
        (JSON, r#"{"error": {"code": 0, "message": "no stock"}}"#, "`error`"),
        (JSON, r#"{"error": {"code": "SY/530", "message": {"value": "x"}}}"#, "`error`"),
        (JSON, r#"{"data": null, "errors": [{"message": "denied"}]}"#, "`errors`"),
        (JSON, r#"{"errorType": "KeyError", "errorMessage": "'id'"}"#, "`errorType`"),
        (JSON, r#"{"success": false}"#, "`success`"),
        (HTML, "\u{feff} {\"Success\": \"False\"}", "`Success`"),
        (JSON, r#"{"ok": false, "id": 3}"#, "`ok`"),
        (JSON, r#"[{"success": true}, 1, {"success": false}]"#, "`success`"),
        (JSON, r#"{"code": 50001, "msg": "out of stock"}"#, "`code`"),
        (JSON, r#"{"code": 50001, "msg": "操作不成功", "sku": 1}"#, "`code`"),
        (JSON, r#"{"code": "NO_STOCK", "message": "none left", "data": null}"#, "`code`"),
        (JSON, r#"{"code": 500, "data": null}"#, "`code`"),
        (JSON, r#"{"return_code": "SUCCESS", "result_code": "FAIL", "id": 1}"#, "`result_code`"),
        (JSON, r#"{"errcode": 40001, "errmsg": "invalid credential"}"#, "`errcode`"),
        (JSON, r#"{"id": "ch_1", "status": "failed"}"#, "`status`"),
        (JSON, r#"{"status": false, "msg": "token expired"}"#, "`status`"),
        (JSON, r#"{"statusCode": 500, "message": "oops"}"#, "`statusCode`"),
        (JSON, r#"{"result": "FAILURE"}"#, "`result`"),
        (JSON, r#"{"id": 73"#, "invalid JSON"),
        (JSON, "false", "whole body"),
        ("text/plain", "FAIL\n", "whole body"),
        ("application/problem+json", r#"{"title": "No stock"}"#, "problem report"),
        (XML, &fault, "SOAP fault"),
        (XML, &fault[..fault.len() - 9], "invalid XML"),
        (XML, &soap_flag, "`Success`"),
        (XML, r#"<error xmlns="urn:odata"><code>005</code></error>"#, "`error`"),
        (XML, "<xml><return_code><![CDATA[FAIL]]></return_code></xml>", "`return_code`"),
        (HTML, "<!DOCTYPE html>\n<title>Sign in</title><input type=password>", "HTML page"),
        (HTML, "<script>location = '/login'</script>", "HTML page"),
        ("", "<!-- SSO --><HTML><body>Logon</body></HTML>", "HTML page"),
    ];
    for (content_type, body, expected) in cases {
        let failure = receive_response(content_type, body).find_failure();
        assert!(
            failure.as_ref().is_some_and(|reason| reason.contains(expected)),
            "{body}: {failure:?}"
        );
    }
}

#[test]
fn find_failure_ignores_success_bodies() {
    let soap = build_soap_envelope("<PayResponse><Id>7</Id><Error/></PayResponse>");
    let cases = [
        (JSON, ""),
        (JSON, "OK"),
        (JSON, "731"),
        (JSON, "{}"),
        (JSON, "[1, [], {}]"),
        (JSON, r#"{"id": 731, "error": null}"#),
        (JSON, r#"{"errors": [ ], "error": "", "err": false, "fault": {}}"#),
        (JSON, r#"{"error": 0}"#),
        (JSON, r#"{"error": {"code": 0, "message": ""}}"#),
        (JSON, r#"{"errcode": 0, "errmsg": "ok"}"#),
        (JSON, r#"{"code": 0, "msg": ""}"#),
        (JSON, r#"{"code": 200, "msg": "saved", "data": {"error": "nested"}}"#),
        (JSON, r#"{"code": "00000", "message": "all good"}"#),
        (JSON, r#"{"code": 1, "msg": "\u6210\u529f"}"#),
        (JSON, r#"{"code": "10000", "msg": "Success"}"#),
        (JSON, r#"{"code": 20000, "success": true, "message": "order 7 stored"}"#),
        (JSON, r#"{"code": 50001}"#),
        (JSON, r#"{"code": 404, "name": "Atlanta"}"#),
        (JSON, r#"{"id": 7, "code": "GIFT-10", "message": "Happy birthday"}"#),
        (JSON, r#"{"id": 7, "status": false}"#),
        (JSON, r#"{"id": 7, "status": "rejected", "note": "error"}"#),
        (JSON, r#"{"status": 1, "msg": "saved"}"#),
        (JSON, r#"{"d": {"Code": "X1", "Error": "text"}}"#),
        ("application/x-ndjson", "{\"id\": 1}\n{\"id\": 2}"),
        (HTML, "Created"),
        (HTML, "<p>Created</p>"),
        (XML, &soap),
        (XML, "<mail><id>7</id><text><![CDATA[<html></html>]]></text></mail>"),
    ];
    for (content_type, body) in cases {
        assert_eq!(receive_response(content_type, body).find_failure(), None, "{body}");
    }
}

#[test]
fn body_is_decoded_in_declared_encoding() {
    let text = r#"{"id": "é"}"#;
    let encode_utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    };
    let with_bom = format!("\u{feff}{text}");
    let cases = [
        (JSON, with_bom.clone().into_bytes(), "é"),
        (JSON, encode_utf16(&with_bom, u16::to_be_bytes), "é"),
        ("application/json; charset=utf-16", encode_utf16(text, u16::to_le_bytes), "é"),
        ("application/json; Charset=\"ISO-8859-1\"", b"{\"id\": \"\xe9\"}".to_vec(), "é"),
        ("text/plain;charset=ISO-8859-1", text.into(), "é"),
        ("application/json; charset=unheard-of", text.into(), "é"),
        ("application/json; charset=GBK", b"{\"id\": \"\xb5\xa5\"}".to_vec(), "单"),
        // The second byte of this character is a backslash in ASCII.
        ("application/json; charset=Shift_JIS", b"{\"id\": \"\x95\x5c\"}".to_vec(), "表"),
    ];
    for (content_type, body, expected) in cases {
        let response = receive_response(content_type, body);
        let id = response.output().pointer("/id").and_then(|id| id.scalar_text());
        assert_eq!(id.as_deref(), Some(expected), "{content_type}");
        assert_eq!(response.json::<Value>().unwrap(), json!({"id": expected}));
        assert!(response.summary().contains(expected), "{content_type}");
    }
    let xml = receive_response(XML, *b"<?xml version='1.0' encoding='GBK'?><id>\xb5\xa5</id>");
    assert!(xml.text().ends_with("<id>单</id>"));
}
