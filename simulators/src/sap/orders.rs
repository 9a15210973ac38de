//! `API_SALES_ORDER_SRV`, reduced to what every OData 2 write has: CSRF sessions and ETags.

use std::collections::{BTreeMap, HashMap};

use http::Method;
use serde_json::{Map, Value, json};

use super::odata::build_odata_error;
use crate::server::{Reply, Request};

/// The path of the service's root.
pub const SERVICE: &str = "/sap/opu/odata/sap/API_SALES_ORDER_SRV";
const SESSION_COOKIE: &str = "SAP_SESSIONID_SIM_100";

/// The sales orders by key, and the CSRF sessions.
#[derive(Default)]
pub struct Orders {
    orders: BTreeMap<String, Map<String, Value>>,
    /// Each session's token.
    sessions: HashMap<String, String>,
    /// The counter from which session ids, order keys and ETags are taken.
    serial: u64,
}

impl Orders {
    /// Returns every order, sorted by key.
    pub fn list_all(&self) -> Vec<Value> {
        self.orders.values().cloned().map(Value::Object).collect()
    }

    /// Invalidates every CSRF token.
    pub fn expire_sessions(&mut self) {
        self.sessions.clear();
    }

    /// Returns the service document, with a new session if `request` asks for a CSRF token.
    pub fn fetch_token(&mut self, request: &Request) -> Reply {
        let reply = Reply::json(200, json!({"d": {"EntitySets": ["A_SalesOrder"]}}));
        if !request.header("x-csrf-token").eq_ignore_ascii_case("fetch") {
            return reply;
        }
        self.serial += 1;
        let session = format!("s{}%3d", self.serial);
        let token = format!("t{}==", self.serial);
        self.sessions.insert(session.clone(), token.clone());
        reply
            .header("x-csrf-token", token)
            .header("set-cookie", "sap-usercontext=sap-client=100; path=/")
            .header("set-cookie", format!("{SESSION_COOKIE}={session}; path=/; HttpOnly"))
    }

    /// Creates, updates or deletes an order, after checking the CSRF token and the ETag of
    /// `request`. With `must_refuse`, it returns a business error instead.
    pub fn handle_write(&mut self, request: &Request, must_refuse: bool) -> Reply {
        let token = request.cookie(SESSION_COOKIE).and_then(|session| self.sessions.get(session));
        if token.is_none_or(|token| token != request.header("x-csrf-token"))
            || request.cookie("sap-usercontext").is_none()
        {
            let reply = Reply::text(403, "CSRF token validation failed");
            return reply.header("x-csrf-token", "Required");
        }
        if must_refuse {
            return build_odata_error(
                400,
                "V1/022",
                "Sold-to party has been assigned an order block",
            );
        }
        let resource = &request.path[SERVICE.len()..];
        let key = resource.strip_prefix("/A_SalesOrder('").and_then(|rest| rest.strip_suffix("')"));
        let fields = serde_json::from_str::<Map<String, Value>>(&request.body);
        self.serial += 1;
        let metadata = json!({"etag": format!("W/\"{}\"", self.serial)});
        let malformed =
            || build_odata_error(400, "CX_SXML_PARSE_ERROR", "Error while parsing the body");

        if (&request.method, resource) == (&Method::POST, "/A_SalesOrder") {
            let Ok(mut order) = fields else { return malformed() };
            order.insert("SalesOrder".to_owned(), json!(self.serial.to_string()));
            order.insert("__metadata".to_owned(), metadata);
            self.orders.insert(self.serial.to_string(), order.clone());
            return Reply::json(201, json!({"d": order}));
        }
        let Some((key, order)) = key.and_then(|key| Some((key, self.orders.get_mut(key)?))) else {
            return build_odata_error(
                404,
                "/IWBEP/CM_MGW_RT/020",
                "Resource not found for the segment",
            );
        };
        match request.header("if-match") {
            "" => {
                return build_odata_error(
                    428,
                    "/IWBEP/CM_MGW_RT/190",
                    "The request is not conditional",
                );
            }
            etag if etag != "*" && order["__metadata"]["etag"] != etag => {
                return build_odata_error(412, "/IWBEP/CM_MGW_RT/020", "Precondition failed");
            }
            _ => {}
        }
        match (&request.method, fields) {
            (&Method::DELETE, _) => drop(self.orders.remove(key)),
            (&Method::PATCH, Ok(fields)) => {
                order.extend(fields);
                order.insert("__metadata".to_owned(), metadata);
            }
            (&Method::PATCH, Err(_)) => return malformed(),
            _ => {
                return build_odata_error(
                    405,
                    "/IWCOR/CX_OD_METHD_NOT_ALLOWED",
                    "Method not allowed",
                );
            }
        }
        Reply::text(204, "")
    }
}
