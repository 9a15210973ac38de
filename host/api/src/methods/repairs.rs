//! Validates repair requests and passes them to the engine.

use std::sync::Arc;

use assent_engine::{Caller, RepairCommand, RepairKind, Repairs, check_reason};
use assent_protocol::{TransactionId, TruncatedMap, ValidationError, check_size, limits};

use crate::{
    error::{ApiError, Code, Result},
    fields::{filter_non_empty, parse_cursor, parse_enum_field, parse_json_field},
    operator::{RepairRequest, RepairResponse, Repaired},
};

/// The methods that repair transactions.
pub(crate) struct RepairMethods {
    pub repairs: Arc<Repairs>,
}

impl RepairMethods {
    /// Repairs the transaction that `request` names, or one page of those that match its filters.
    /// A refusal is an error for a single transaction, and part of the response for a page.
    pub async fn repair(&self, caller: &Caller, request: RepairRequest) -> Result<RepairResponse> {
        let command = parse_repair_command(&request)?;
        let state = parse_enum_field("state", &request.state)?;
        let (repaired, next) = match (request.transaction_id.as_str(), request.parked, state) {
            ("", false, Some(_)) if matches!(command.action, RepairKind::Move) => {
                self.repairs
                    .repair_page(caller, state, false, parse_cursor(&request.cursor)?, &command)
                    .await?
            }
            ("", true, _) => {
                self.repairs
                    .repair_page(caller, state, true, parse_cursor(&request.cursor)?, &command)
                    .await?
            }
            (id, false, None) if !id.is_empty() => {
                let id = TransactionId::parse(id, "transaction_id")?;
                let repaired = self.repairs.repair_transaction(caller, &id, &command).await?;
                if let Some(message) = repaired.error {
                    return Err(ApiError::with_detail(Code::RepairRefused, message, "id", id));
                }
                (vec![repaired], None)
            }
            _ => {
                let message = "give a transaction id, or set `parked`, or for `move` set `state`";
                return Err(ValidationError::new("transaction_id", message).into());
            }
        };
        let transactions = repaired.into_iter().map(|result| Repaired {
            id: result.id.to_string(),
            steps: result.steps,
            refusal: result.error.unwrap_or_default(),
        });
        let next_cursor = next.map(|cursor| cursor.to_string()).unwrap_or_default();
        Ok(RepairResponse { transactions: transactions.collect(), next_cursor })
    }
}

/// Converts `request` to a repair command. Fails if its fields do not suit its `action`.
fn parse_repair_command(request: &RepairRequest) -> Result<RepairCommand, ValidationError> {
    check_reason(&request.reason)?;
    let parse_payload = |field, text: &String, is_allowed: bool| {
        check_size(field, Some(text), limits::MAX_PAYLOAD_BYTES)?;
        match parse_json_field(field, text.clone())? {
            Some(_) if !is_allowed => Err(ValidationError::new(
                field,
                "this action does not take the field; leave it out",
            )),
            value => Ok(value),
        }
    };
    let output = parse_payload("output", &request.output_json, request.action == "mark_applied")?;
    let input = parse_payload("input", &request.input_json, request.action == "amend")?;
    let set = parse_payload("set", &request.set_json, request.action == "amend")?;
    let action = match request.action.as_str() {
        "retry" => RepairKind::Retry,
        "move" => RepairKind::Move,
        // Require `step`, or a repeated request would apply to the next step that parks.
        "mark_applied" | "mark_not_applied" | "amend" if request.step.is_empty() => {
            return Err(ValidationError::new("step", "name the step"));
        }
        "mark_applied" => RepairKind::MarkApplied(output.unwrap_or_default()),
        "mark_not_applied" => RepairKind::MarkNotApplied,
        "amend" if input.is_some() && request.transaction_id.is_empty() => {
            return Err(ValidationError::new(
                "input",
                "a whole input applies to one transaction; for many, use `set`",
            ));
        }
        "amend" if input.is_none() && set.is_none() => {
            return Err(ValidationError::new(
                "input",
                "give the new one, or `set` values in the old",
            ));
        }
        "amend" => {
            let values: Option<TruncatedMap<_, { limits::MAX_BINDINGS }>> =
                serde_json::from_str(set.unwrap_or_default().as_str()).ok();
            let values = values.map(|map| map.0).filter(|map| map.len() <= limits::MAX_BINDINGS);
            let format_hint = || {
                format!(
                    "give an object of at most {} values, by JSON Pointer",
                    limits::MAX_BINDINGS
                )
            };
            RepairKind::Amend(
                input,
                values.ok_or_else(|| ValidationError::new("set", format_hint()))?,
            )
        }
        _ => {
            return Err(ValidationError::new(
                "action",
                "use retry, mark_applied, mark_not_applied, amend or move",
            ));
        }
    };
    Ok(RepairCommand {
        action,
        step: filter_non_empty(request.step.clone()),
        participant: filter_non_empty(request.participant.clone()),
        parked_reason: parse_enum_field("parked_reason", &request.parked_reason)?,
        flow: filter_non_empty(request.flow.clone()),
        reason: request.reason.clone(),
        dry_run: request.dry_run,
    })
}
