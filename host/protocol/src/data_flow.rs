//! Parses and validates `bind`, `when` and `unless`: a step's pointers into the flow's input or
//! the outputs of other steps.

use std::collections::BTreeMap;

use crate::{Json, Request, Step, ValidationError, check_name, json, limits, validation};

/// A parsed `/steps/{step}/output{path}` or `/input{path}`.
pub(crate) struct SourcePointer {
    /// The step whose output is read, or `None` for the flow's input.
    pub step: Option<String>,
    pub path: Vec<String>,
}

impl SourcePointer {
    /// Parses the pointer `text`. An error names `field`.
    pub fn parse(field: &str, text: &str) -> Result<Self, ValidationError> {
        match parse_pointer(field, text)?.as_slice() {
            [steps, step, output, path @ ..]
                if steps == "steps" && output == "output" && check_name(step).is_ok() =>
            {
                Ok(Self { step: Some(step.clone()), path: path.to_vec() })
            }
            [input, path @ ..] if input == "input" => Ok(Self { step: None, path: path.to_vec() }),
            _ => Err(ValidationError::new(
                field,
                "write `/steps/NAME/output/…`, or in a flow `/input/…`",
            )),
        }
    }
}

/// Splits the JSON Pointer `text` into tokens, and checks its limits. An error names `field`.
fn parse_pointer(field: &str, text: &str) -> Result<Vec<String>, ValidationError> {
    validation::check_size(field, Some(text), limits::MAX_TEXT_BYTES)?;
    let tokens =
        json::parse_pointer(text).map_err(|problem| ValidationError::new(field, problem))?;
    if tokens.len() > limits::MAX_POINTER_DEPTH {
        let problem = format!("a pointer has at most {} parts", limits::MAX_POINTER_DEPTH);
        return Err(ValidationError::new(field, problem));
    }
    Ok(tokens)
}

/// Lists the source pointers of `step`, each after the name of the field that holds it.
pub(crate) fn list_source_pointers(step: &Step) -> impl Iterator<Item = (&'static str, &String)> {
    (step.bind.values().map(|source| ("bind", source)))
        .chain(step.when.iter().map(|source| ("when", source)))
        .chain(step.unless.iter().map(|source| ("unless", source)))
}

/// Checks that each key of the `bind` of `step` is a valid JSON Pointer.
pub(crate) fn check_targets(step: &Step) -> Result<(), ValidationError> {
    step.bind.keys().try_for_each(|target| parse_pointer("bind", target).map(drop))
}

/// Checks that the input of `request` has every value that a step is certain to need. Otherwise
/// the step would fail later, when earlier steps may be impossible to compensate.
pub(crate) fn check_input(request: &Request) -> Result<(), ValidationError> {
    let mut input = request.input.as_ref().map(Json::to_tree);
    for (index, step) in request.steps.iter().enumerate() {
        let may_be_skipped = step.when.is_some() || step.unless.is_some();
        for (field, text) in list_source_pointers(step) {
            let SourcePointer { step: None, path } = SourcePointer::parse(field, text)? else {
                continue;
            };
            if request.flow.is_none() {
                return Err(
                    ValidationError::new(field, "only a flow has an `/input`").in_step(index)
                );
            }
            let Some(input) = &mut input else { continue };
            let expected = match (field, input.get(&path)) {
                ("bind", None) if !may_be_skipped => "a value",
                ("bind", _) | (_, Some("true" | "false")) => continue,
                ("unless", _) if step.when.is_some() => continue,
                _ => "true or false",
            };
            return Err(ValidationError::new(
                "input",
                format!("the step {} needs {expected} at {text}", step.name),
            ));
        }
    }
    Ok(())
}

impl Json {
    /// Returns a copy with each JSON text of `values` set at its key, a JSON Pointer. Fails if a
    /// size limit is exceeded or, naming `field`, if a pointer is invalid or cannot be set.
    pub fn with_values(
        &self,
        field: &str,
        values: &BTreeMap<&str, &str>,
    ) -> Result<Self, ValidationError> {
        // This exceeds the limit for one input, since one value may replace most of another.
        let total_size = values.values().map(|value| value.len()).sum();
        validation::check_length("the values to insert", total_size, limits::MAX_REQUEST_BYTES)?;
        let mut tree = self.to_tree();
        for (target, value) in values {
            tree.set(&parse_pointer(field, target)?, value).ok_or_else(|| {
                ValidationError::new(
                    field,
                    format!("the input has no object or array to hold {target}"),
                )
            })?;
        }
        Self::from_tree(&tree, limits::MAX_PAYLOAD_BYTES).map_err(|size| {
            ValidationError::too_long("the new input", size, limits::MAX_PAYLOAD_BYTES)
        })
    }
}
