//! The error body and date format that every OData 2 service shares.

use jiff::civil::Date;
use jiff::tz::Offset;
use serde_json::json;

use crate::server::Reply;

/// Builds a reply with `status` and an OData 2 error body that has `code` and `message`.
pub fn build_odata_error(status: u16, code: &str, message: &str) -> Reply {
    let message = json!({"lang": "en", "value": message});
    let inner = json!({"errordetails": []});
    Reply::json(status, json!({"error": {"code": code, "message": message, "innererror": inner}}))
}

/// Formats `date` as an `Edm.DateTime` in OData 2's JSON form.
pub fn format_date(date: Date) -> String {
    let midnight = Offset::UTC.to_timestamp(date.at(0, 0, 0, 0));
    format!("/Date({})/", midnight.map_or(0, |timestamp| timestamp.as_millisecond()))
}
