//! The conventions by which an API reports a failure in the top-level fields of a reply.

use std::borrow::Cow;

/// One top-level member of a JSON object, or one child of an XML root element.
pub(super) struct Field<'a> {
    pub name: &'a str,
    pub role: Role,
    pub content: Content<'a>,
}

/// The value of a field.
pub(super) enum Content<'a> {
    /// `null`, or a string, array, object or element with nothing in it.
    Empty,
    /// A string's content, or a number or boolean as it was written.
    Scalar(Cow<'a, str>),
    /// An array, object or element that is not empty.
    Nested,
}

/// What a field's name conventionally means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Set only on failure.
    Error,
    /// Like `Error`, but some APIs put their success code in it.
    ErrorCode,
    SuccessFlag,
    Status,
    /// A result code in an envelope, but business data in a record.
    Code,
    /// A message under a name that only envelopes use.
    EnvelopeMessage,
    Message,
    /// Any other field that envelopes have.
    Envelope,
    Other,
}

impl Role {
    /// Classifies the field `name`, ignoring case and punctuation: `error_code` is `ErrorCode`.
    pub fn from_name(name: &str) -> Self {
        let mut buffer = [0; 16];
        let mut length = 0;
        for byte in name.bytes().filter(|byte| !b"_-.@".contains(byte)) {
            let Some(slot) = buffer.get_mut(length) else { return Self::Other };
            *slot = byte.to_ascii_lowercase();
            length += 1;
        }
        match &buffer[..length] {
            b"error" | b"errors" | b"err" | b"odataerror" | b"errorresponse" | b"errortype"
            | b"iserror" | b"haserror" | b"haserrors" | b"exception" | b"fault" => Self::Error,
            b"errcode" | b"errorcode" | b"errno" => Self::ErrorCode,
            b"success" | b"issuccess" | b"successful" | b"succeeded" | b"ok" => Self::SuccessFlag,
            b"status" | b"statuscode" | b"result" | b"outcome" => Self::Status,
            b"code" | b"ret" | b"retcode" | b"returncode" | b"resultcode" | b"respcode"
            | b"responsecode" => Self::Code,
            b"msg" | b"errmsg" | b"errormsg" | b"errormessage" | b"retmsg" | b"returnmsg"
            | b"resultmsg" | b"respmsg" => Self::EnvelopeMessage,
            b"message" | b"resultmessage" | b"responsemessage" => Self::Message,
            b"data" | b"detail" | b"details" | b"reason" | b"path" | b"time" | b"timestamp"
            | b"requestid" | b"traceid" => Self::Envelope,
            _ => Self::Other,
        }
    }
}

impl Field<'_> {
    /// The field's text, or `None` if it is empty or nested.
    pub fn as_scalar(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar(text) => Some(text),
            Content::Empty | Content::Nested => None,
        }
    }

    fn is_message(&self) -> bool {
        matches!(self.role, Role::Message | Role::EnvelopeMessage)
    }
}

/// Describes the first field that reports a failure.
pub(super) fn find_failure(fields: &[Field]) -> Option<String> {
    let failed = fields.iter().find(|field| reports_failure(field, fields))?;
    Some(format!("the reply reports a failure in its `{}` field", failed.name))
}

/// Whether `field` reports a failure, given all `fields` of the same object.
fn reports_failure(field: &Field, fields: &[Field]) -> bool {
    let Some(value) = field.as_scalar() else {
        return field.role == Role::Error && matches!(field.content, Content::Nested);
    };
    match field.role {
        Role::Error => !is_success_code(value) && !is_any_of(value, &["false", "no", "none"]),
        Role::ErrorCode => !is_success_code(value) && !claims_success(fields),
        Role::SuccessFlag => is_any_of(value, &["false", "0", "no", "n"]),
        // In a record, `"status": false` is business data, not a failure.
        Role::Status if value.eq_ignore_ascii_case("false") || is_error_number(value) => {
            (has_only_envelope_fields(fields) || is_envelope(fields)) && !claims_success(fields)
        }
        Role::Status => is_failure_word(value),
        Role::Code if is_failure_word(value) => value != "false",
        Role::Code if is_success_code(value) || claims_success(fields) => false,
        Role::Code => {
            is_envelope(fields)
                || (is_error_number(value) && fields.len() > 1 && has_only_envelope_fields(fields))
        }
        Role::EnvelopeMessage | Role::Message | Role::Envelope | Role::Other => false,
    }
}

/// Whether the fields are a result code's wrapper with a message, as opposed to a record.
fn is_envelope(fields: &[Field]) -> bool {
    fields.iter().any(|field| field.role == Role::EnvelopeMessage)
        || (fields.iter().any(Field::is_message) && has_only_envelope_fields(fields))
}

fn has_only_envelope_fields(fields: &[Field]) -> bool {
    fields.iter().all(|field| field.role != Role::Other)
}

/// Whether a flag, a status or a message states success. APIs disagree on which
/// code means success (1, 10000 and 20000 are all in use), so this outranks a code.
fn claims_success(fields: &[Field]) -> bool {
    fields.iter().any(|field| match (field.role, field.as_scalar()) {
        (Role::SuccessFlag, Some(value)) => is_any_of(value, &["true", "1", "yes", "y"]),
        (Role::Status, Some(value)) => is_success_word(value),
        (_, Some(message)) => field.is_message() && is_success_message(message),
        (_, None) => false,
    })
}

/// Matches only whole conventional messages, since "created, but not paid" is no success.
fn is_success_message(message: &str) -> bool {
    let message = message.trim_end_matches(['.', '!', '。', '！']);
    is_success_word(message)
        || is_any_of(message, &["operation successful", "request successful"])
        || ["成功", "操作成功", "请求成功", "处理成功", "提交成功", "保存成功"].contains(&message)
}

fn is_success_word(text: &str) -> bool {
    is_any_of(text, &["ok", "success", "successful", "succeeded", "created", "done"])
}

/// Whether `code` is 0, a number from 200 to 299, or a word such as `ok`.
pub(super) fn is_success_code(code: &str) -> bool {
    matches!(code.parse(), Ok(0 | 200..=299_i64)) || is_success_word(code)
}

/// Whether `code` is negative or an HTTP error status.
fn is_error_number(code: &str) -> bool {
    matches!(code.parse(), Ok(..0 | 400..=599_i64))
}

/// Whether `text` is a word such as `error` or `failed`, ignoring case.
pub(super) fn is_failure_word(text: &str) -> bool {
    is_any_of(text, &["error", "fail", "failed", "failure", "false", "失败"])
}

/// Whether `text` equals one of `words`, ignoring ASCII case.
fn is_any_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}
