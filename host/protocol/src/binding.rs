//! Evaluates a step's pointers, which determine whether it runs and what its input is.
//!
//! Pointers read only immutable values, so a step gets the same input in every phase and attempt.

use crate::{
    ErrorCode, Json, Plan, Reason, StepIndex, StepProgress, data_flow::SourcePointer, json,
};

/// Whether a step's `when` and `unless` let it run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Met,
    NotMet,
}

/// The values that pointers can read: the flow's input in `plan`, and the outputs in `steps`.
#[derive(Clone, Copy)]
pub(crate) struct PointerScope<'a> {
    pub plan: &'a Plan,
    pub steps: &'a [StepProgress],
}

impl<'a> PointerScope<'a> {
    /// Evaluates `when` and `unless` of step `index`. An amended step always runs. Fails if a
    /// pointer does not refer to a boolean.
    pub fn evaluate_condition(self, index: StepIndex) -> Result<Condition, Reason> {
        if self.steps[index].amended_input.is_some() {
            return Ok(Condition::Met);
        }
        let step = &self.plan.steps()[index];
        for (field, source, expected) in
            [("when", &step.when, true), ("unless", &step.unless, false)]
        {
            let Some(source) = source else { continue };
            let value: bool = (self.resolve_pointer(index, field, source, &mut None)?.parse())
                .map_err(|_| {
                    build_binding_error(format!("{field}: {source} is not true or false"))
                })?;
            if value != expected {
                return Ok(Condition::NotMet);
            }
        }
        Ok(Condition::Met)
    }

    /// The input for step `index`: its amended input, or its own with the `bind` values inserted.
    /// Fails if a source is missing, a target cannot be set or the result is too large.
    pub fn bind_input(self, index: StepIndex) -> Result<Json, Reason> {
        if let Some(amended_input) = &self.steps[index].amended_input {
            return Ok(amended_input.clone());
        }
        let step = &self.plan.steps()[index];
        if step.bind.is_empty() {
            return Ok(step.input.clone());
        }
        // Sort by source, so that each source document is parsed once.
        let mut bindings = Vec::from_iter(&step.bind);
        let mut cached_source = None;
        bindings.sort_by_key(|(_, source)| *source);
        let values = bindings.into_iter().map(|(target, source)| {
            Ok((target.as_str(), self.resolve_pointer(index, "bind", source, &mut cached_source)?))
        });
        let bound = step.input.with_values("bind", &values.collect::<Result<_, _>>()?);
        bound.map_err(|error| build_binding_error(error.to_string()))
    }

    /// Returns the JSON text at the pointer `text`, which is in `field` of step `index`.
    /// `cached_source` keeps the last document read, with its step name (`None` for flow input).
    fn resolve_pointer(
        self,
        index: StepIndex,
        field: &str,
        text: &str,
        cached_source: &mut Option<(Option<String>, json::Tree<'a>)>,
    ) -> Result<&'a str, Reason> {
        let SourcePointer { step, path } = SourcePointer::parse(field, text)
            .map_err(|error| build_binding_error(error.to_string()))?;
        if cached_source.as_ref().is_none_or(|(cached_step, _)| *cached_step != step) {
            let document = match &step {
                Some(name) => {
                    // Every step that a pointer refers to is a dependency.
                    let mut dependencies = self.plan.dependencies[index].iter();
                    let source = dependencies
                        .find(|dependency| self.plan.steps()[**dependency].name == *name);
                    source.and_then(|dependency| self.steps[*dependency].output.as_ref())
                }
                None => self.plan.request.input.as_ref(),
            };
            *cached_source = document.map(|document| (step, document.to_tree()));
        }
        (cached_source.as_mut().and_then(|(_, tree)| tree.get(&path)))
            .ok_or_else(|| build_binding_error(format!("{field}: there is nothing at {text}")))
    }
}

fn build_binding_error(text: String) -> Reason {
    Reason::new(ErrorCode::BindingFailed, text)
}
