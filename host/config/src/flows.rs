//! The `[flows.NAME]` tables. A step has the keys that it has in a request.

use std::collections::BTreeMap;

use assent_protocol::{
    Flow, PinnedParticipant, Plan, Request, Step, Timestamp, Trace, ValidationError, check_name,
};

use crate::{ConfigError, Document, reader::ValueReader};

/// Deserializes each flow in `reader`, by name.
pub(crate) fn read_flows(reader: &ValueReader) -> Result<BTreeMap<String, Flow>, ConfigError> {
    let document = reader.document;
    let mut flows = BTreeMap::new();
    for name in reader.list_keys(&["flows"]) {
        check_name(&name).map_err(|problem| document.create_error(&["flows", &name], problem))?;
        let mut flow: Flow = reader.deserialize_without(&["flows", &name], "steps")?;
        // A table here would give its steps no order.
        reader.deserialize::<Vec<serde::de::IgnoredAny>>(&["flows", &name, "steps"])?;
        for index in reader.list_keys(&["flows", &name, "steps"]) {
            let step: Step =
                reader.deserialize_without(&["flows", &name, "steps", &index], "input")?;
            let input =
                reader.read_json(&["flows", &name, "steps", &index, "input"])?.unwrap_or_default();
            flow.steps.push(Step { input, ..step });
        }
        flows.insert(name, flow);
    }
    Ok(flows)
}

/// Builds the plan of `flow`, called `name`, as for a request without input. `pin_step` resolves
/// each step's participant. An error is located in `document`.
pub(crate) fn build_flow_plan(
    document: &Document,
    name: &str,
    flow: &Flow,
    pin_step: impl FnMut(&Step) -> Result<PinnedParticipant, ValidationError>,
) -> Result<Plan, ConfigError> {
    let Flow { steps, commit, timeout_seconds, locks, .. } = flow.clone();
    let locks = locks.into_iter().map(|key| key.text).collect();
    let mut request = Request {
        flow: Some(name.into()),
        steps,
        commit,
        timeout_seconds,
        locks,
        ..Request::default()
    };
    Plan::new(&mut request, "", Timestamp(0), Trace::default(), pin_step).map_err(|error| {
        let field = error.field.split(['[', ']', '.']).filter(|key| !key.is_empty());
        document.create_error(
            &["flows", name].into_iter().chain(field).collect::<Vec<_>>(),
            error.problem,
        )
    })
}
