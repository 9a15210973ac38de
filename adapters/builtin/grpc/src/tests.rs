use std::io::Read;
use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Call, Later, Mode, Outcome, Phase, Resolution, json};
use flate2::Compression;
use flate2::bufread::{GzEncoder, ZlibEncoder};

use crate::Settings;

fn create_harness() -> Harness<Settings> {
    Harness::new(json!({"url": "http://bank.test/", "idempotent": true, "headers": {"x-a": "b"}}))
}

fn build_debit_call() -> Call {
    testing::call(Mode::Saga, Phase::Commit, "debit", "10.50")
}

/// Builds a reply with status `OK` and the encoded `message`.
fn build_ok_reply(message: &[u8]) -> Reply {
    let length = u8::try_from(message.len()).unwrap();
    Reply::new(200, [&[0, 0, 0, 0, length], message].concat()).trailer("grpc-status", "0")
}

/// Builds a trailers-only reply with the gRPC status `code`.
fn build_status_reply(code: u8) -> Reply {
    Reply::new(200, "").header("grpc-status", &code.to_string())
}

fn perform_with_reply(reply: Reply) -> Outcome {
    create_harness().reply_with(reply).perform(&build_debit_call())
}

fn resolve_with_reply(reply: Reply) -> Resolution {
    create_harness().reply_with(reply).resolve(&build_debit_call())
}

#[test]
fn call_is_sent_as_one_frame_over_http2() {
    let bank = create_harness();
    bank.reply_with(build_status_reply(0)).perform(&Call {
        context: Some("é".into()),
        attempt: 300,
        ..build_debit_call()
    });
    let sent = &bank.requests()[0];
    assert_eq!(sent.url, "http://bank.test/assent.participant.v1.Participant/Commit");
    assert!(sent.http2);
    assert_eq!(sent.header("content-type"), Some("application/grpc"));
    assert_eq!((sent.header("te"), sent.header("x-a")), (Some("trailers"), Some("b")));
    let expected =
        b"\0\0\0\0\x3d\x0a\x07order-1\x12\x04step\x18\x02\x20\x02\x2a\x05debit\x30\xac\x02\
        \x3a\x13order-1/step/commit\x42\x0510.50\x52\x02\xc3\xa9";
    assert_eq!(sent.body, expected);
}

#[test]
fn reply_case_determines_outcome() {
    assert_eq!(
        perform_with_reply(build_ok_reply(b"\x0a\x06\x0a\x041.10")),
        Outcome::Applied("1.10".into())
    );
    assert_eq!(perform_with_reply(build_ok_reply(b"\x0a\x00")), Outcome::applied(()));
    assert_eq!(
        perform_with_reply(build_ok_reply(b"\x0a\x04\x0a\x02ok")),
        Outcome::applied(json!("ok"))
    );
    assert_eq!(perform_with_reply(build_ok_reply(b"\x12\x04\x0a\x02no")), Outcome::refused("no"));
    let later = Later { reason: "zz".into(), delay_ms: Some(1000) };
    assert_eq!(
        perform_with_reply(build_ok_reply(b"\x1a\x07\x0a\x02zz\x10\xe8\x07")),
        Outcome::Retry(later)
    );
    assert_eq!(perform_with_reply(build_ok_reply(b"\x22\x04\x0a\x02hm")), Outcome::unknown("hm"));
}

#[test]
fn unknown_fields_are_skipped() {
    let message = b"\x28\x01\x0a\x00\x31abcdefgh\x3dabcd\x42\x01x";
    assert_eq!(perform_with_reply(build_ok_reply(message)), Outcome::applied(()));
}

#[test]
fn malformed_reply_is_unknown() {
    let framed = |body: &[u8]| Reply::new(200, body).trailer("grpc-status", "0");
    for reply in [
        build_ok_reply(b""),
        build_ok_reply(b"\x12\x09short"),
        build_ok_reply(b"\x10\x01"),
        build_ok_reply(&[0xff; 11]),
        framed(b""),
        framed(b"\x01\0\0\0\x02\x12\x00"),
        framed(b"\0\0\0\0\x02\x12\x00\0\0\0\0\x02\x12\x00"),
        Reply::new(200, *b"\0\0\0\0\x02\x12\x00"),
        Reply::new(503, "upstream reset"),
    ] {
        assert!(matches!(perform_with_reply(reply.clone()), Outcome::Unknown(_)), "{reply:?}");
    }
}

/// Builds an `OK` reply whose message is read from `encoder` and declared as `encoding`.
fn build_compressed_reply(encoding: &str, mut encoder: impl Read) -> Reply {
    let mut message = Vec::new();
    let length = u32::try_from(encoder.read_to_end(&mut message).unwrap()).unwrap();
    let frame = [&[1], &length.to_be_bytes()[..], &message].concat();
    Reply::new(200, frame).header("grpc-encoding", encoding).trailer("grpc-status", "0")
}

#[test]
fn compressed_reply_is_decoded_within_size_limit() {
    let message = &b"\x0a\x06\x0a\x041.10"[..];
    let level = Compression::fast();
    for reply in [
        build_compressed_reply("gzip", GzEncoder::new(message, level)),
        build_compressed_reply("deflate", ZlibEncoder::new(message, level)),
        build_ok_reply(message).header("grpc-encoding", "gzip"),
    ] {
        assert_eq!(perform_with_reply(reply), Outcome::Applied("1.10".into()));
    }
    for (reply, expected) in [
        (build_compressed_reply("gzip", GzEncoder::new(&vec![0; 3 << 20][..], level)), "exceeds"),
        (build_compressed_reply("gzip", message), "not valid gzip"),
        (build_compressed_reply("snappy", message), "snappy"),
    ] {
        let outcome = perform_with_reply(reply);
        assert!(
            matches!(&outcome, Outcome::Unknown(reason) if reason.contains(expected)),
            "{outcome:?}"
        );
    }
}

#[test]
fn output_with_invalid_utf8_is_not_parsed() {
    assert_eq!(
        perform_with_reply(build_ok_reply(b"\x0a\x05\x0a\x03\"\xff\"")),
        Outcome::applied(json!("\"\u{fffd}\""))
    );
}

#[test]
fn error_status_after_message_is_unknown() {
    let reply = Reply::new(200, *b"\0\0\0\0\x02\x0a\x00").trailer("grpc-status", "7");
    assert!(matches!(perform_with_reply(reply), Outcome::Unknown(_)));
}

#[test]
fn only_status_preceding_handler_is_retry() {
    for code in 1..=17 {
        match perform_with_reply(build_status_reply(code)) {
            Outcome::Retry(_) => assert!([7, 12, 16].contains(&code), "{code}"),
            Outcome::Unknown(_) => assert!(![7, 12, 16].contains(&code), "{code}"),
            other => panic!("{code} gave {other:?}"),
        }
    }
    let reply = build_status_reply(14).header("grpc-message", "caf%C3%A9 100%");
    assert_eq!(perform_with_reply(reply), Outcome::unknown("gRPC UNAVAILABLE: café 100%"));
}

#[test]
fn only_invalid_request_status_is_rejected() {
    for code in 1..=17 {
        assert_eq!(
            perform_with_reply(build_status_reply(code)).is_rejected(),
            [3, 9, 11].contains(&code),
            "{code}"
        );
    }
    let after_message = Reply::new(200, *b"\0\0\0\0\x02\x0a\x00").trailer("grpc-status", "3");
    for reply in [after_message, Reply::new(400, "")] {
        let outcome = perform_with_reply(reply);
        assert!(matches!(outcome, Outcome::Unknown(_)) && !outcome.is_rejected(), "{outcome:?}");
    }
}

#[test]
fn status_determines_availability_in_perform_and_resolve() {
    let bank = create_harness();
    for code in 1..=17 {
        let expected = match code {
            4 | 8 | 14 => Some(false),
            3 | 5 | 6 | 9 | 10 | 11 => Some(true),
            _ => None,
        };
        bank.reply_with(build_status_reply(code)).perform(&build_debit_call());
        assert_eq!(bank.get_refinements().is_participant_available, expected, "{code}");
        bank.reply_with(build_status_reply(code)).resolve(&build_debit_call());
        assert_eq!(bank.get_refinements().is_participant_available, expected, "resolve: {code}");
    }
}

#[test]
fn retry_after_is_propagated() {
    let bank = create_harness();
    let delay = Some(Duration::from_secs(20));
    for reply in [
        build_status_reply(14),
        build_status_reply(3),
        Reply::new(503, ""),
        build_ok_reply(b"\x22\x00"),
        build_ok_reply(b""),
    ] {
        let outcome =
            bank.reply_with(reply.header("retry-after", "20")).perform(&build_debit_call());
        assert!(matches!(outcome, Outcome::Unknown(_)), "{outcome:?}");
        assert_eq!(bank.get_refinements().retry_delay, delay, "{outcome:?}");
    }
    let build_reply = |message| build_ok_reply(message).header("retry-after", "20");
    assert_eq!(perform_with_reply(build_reply(b"\x1a\x00")), Outcome::retry_after("", delay));
    assert_eq!(resolve_with_reply(build_reply(b"\x1a\x00")), Resolution::retry_after("", delay));
    let expected = Outcome::retry_after("", Some(Duration::from_millis(5)));
    assert_eq!(perform_with_reply(build_reply(b"\x1a\x02\x10\x05")), expected);
}

#[test]
fn resolve_maps_reply_to_resolution() {
    assert_eq!(
        resolve_with_reply(build_ok_reply(b"\x0a\x03\x0a\x017")),
        Resolution::Applied("7".into())
    );
    assert_eq!(resolve_with_reply(build_ok_reply(b"\x12\x00")), Resolution::NotApplied);
    assert!(matches!(resolve_with_reply(build_ok_reply(b"")), Resolution::CannotTell(_)));
    assert!(matches!(resolve_with_reply(build_status_reply(12)), Resolution::CannotTell(_)));
    assert!(matches!(resolve_with_reply(build_status_reply(14)), Resolution::Retry(_)));
    assert!(matches!(
        create_harness().lose_reply().resolve(&build_debit_call()),
        Resolution::Retry(_)
    ));
}

#[test]
fn unauthenticated_status_invalidates_token() {
    let oauth2 = json!({"token_url": "http://id.test", "client_id": "me", "secret": "key"});
    let settings =
        json!({"url": "http://bank.test", "idempotent": true, "auth": {"oauth2": oauth2}});
    let bank = Harness::<Settings>::new(settings);
    bank.secret("key", "s");
    bank.reply(200, r#"{"access_token":"old"}"#)
        .reply_with(build_status_reply(16))
        .perform(&build_debit_call());
    bank.reply(200, r#"{"access_token":"new"}"#)
        .reply_with(build_status_reply(0))
        .perform(&build_debit_call());
    assert_eq!(bank.requests()[3].header("authorization"), Some("Bearer new"));
}

#[test]
fn describe_validates_settings() {
    let good = create_harness().describe();
    assert_eq!((good.problems.len(), good.needs.urls.len(), good.reusable), (0, 1, true));
    assert_eq!(good.operations[0].idempotent, Phase::ALL);

    let settings = json!({"url": "http://bank.test?a", "headers": {"grpc-encoding": "gzip"}});
    let problems = Harness::<Settings>::new(settings).describe().problems;
    let subjects: Vec<_> =
        problems.iter().filter_map(|problem| problem.split(':').next()).collect();
    assert_eq!(subjects, ["url", "idempotent", "headers.grpc-encoding"]);
}
