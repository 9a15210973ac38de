//! Builds the OpenAPI 3.1 document from the routes that `routes` adds.

use std::collections::BTreeMap;

use assent_access::Operation;
use http::Method;
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::reply::{DocumentedResponse, describe_response};
use crate::error::{Code, ErrorBody};

/// The paths and schemas collected so far.
pub(super) struct OpenApiDocument {
    paths: Value,
    request_schemas: SchemaGenerator,
    response_schemas: SchemaGenerator,
}

impl Default for OpenApiDocument {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        let request_schemas = settings.clone().for_deserialize().into();
        let response_schemas = settings.for_serialize().into();
        Self { paths: json!({}), request_schemas, response_schemas }
    }
}

impl OpenApiDocument {
    /// Documents `operation` at `method` and `path`, with query `Q`, body `B` and response `R`.
    pub fn add_operation<Q: JsonSchema, B: JsonSchema, R: DocumentedResponse>(
        &mut self,
        operation: Operation,
        method: &Method,
        path: &str,
    ) {
        let mut parameters = Vec::new();
        if let Some(name) = path.split(['{', '}']).nth(1) {
            parameters.push(json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        }
        let query = Q::json_schema(&mut self.request_schemas).to_value();
        for (name, schema) in query["properties"].as_object().into_iter().flatten() {
            // An optional query parameter is omitted, never null, so drop `null` from its type.
            let json_type = schema["type"].get(0).unwrap_or(&schema["type"]);
            let mut parameter = json!({ "name": name, "in": "query", "schema": schema });
            parameter["schema"]["type"] = json_type.clone();
            parameter["schema"].as_object_mut().and_then(|schema| schema.remove("default"));
            parameters.push(parameter);
        }

        let mut codes = BTreeMap::<u16, Vec<_>>::new();
        Code::ALL.iter().for_each(|code| codes.entry(code.status()).or_default().push(code.name()));
        let mut responses = R::describe_responses(&mut self.response_schemas);
        let error = self.response_schemas.subschema_for::<ErrorBody>();
        for (status, codes) in codes {
            if responses[status.to_string()].is_null() {
                responses[status.to_string()] =
                    describe_response(&codes.join(", "), "application/json", &error);
            }
        }

        let entry = &mut self.paths[path][method.as_str().to_lowercase()];
        *entry = json!({ "operationId": operation.name(), "parameters": parameters, "responses": responses });
        match operation.role() {
            None => entry["security"] = json!([]),
            Some(role) => {
                entry["description"] = format!("Takes the role `{role}` or a higher one.").into()
            }
        }
        if method == Method::POST {
            entry["requestBody"]["content"]["application/json"]["schema"] =
                self.request_schemas.subschema_for::<B>().into();
        }
    }

    /// Returns the complete document.
    pub fn into_json(mut self) -> Value {
        let mut schemas = self.request_schemas.take_definitions(true);
        schemas.extend(self.response_schemas.take_definitions(true));
        json!({
            "openapi": "3.1.0",
            "info": { "title": "Assent", "version": env!("CARGO_PKG_VERSION") },
            "security": [{ "token": [] }],
            "paths": self.paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            },
        })
    }
}
