//! Builds the dependency graph of a request's steps, and sorts it topologically.

use std::collections::HashMap;

use crate::{Mode, Step, StepIndex, ValidationError, data_flow, suggest_name};

/// For each of `steps`, the indexes of its direct dependencies. See [`list_step_dependencies`].
pub(crate) fn list_dependencies(steps: &[Step]) -> Result<Vec<Vec<StepIndex>>, ValidationError> {
    let indexes_by_name: HashMap<&str, StepIndex> =
        steps.iter().map(|step| step.name.as_str()).zip(StepIndex::range(steps.len())).collect();
    StepIndex::range(steps.len())
        .map(|index| {
            list_step_dependencies(steps, index, &indexes_by_name)
                .map_err(|error| error.in_step(index.get()))
        })
        .collect()
}

/// The sorted indexes of the steps that step `index` depends on through `after`, its mode's default
/// order or its pointers. Fails if a dependency is unknown or runs in a later stage.
fn list_step_dependencies(
    steps: &[Step],
    index: StepIndex,
    indexes_by_name: &HashMap<&str, StepIndex>,
) -> Result<Vec<StepIndex>, ValidationError> {
    let step = &steps[index];
    let find_dependency = |field: &str, name: &str| {
        let &dependency = indexes_by_name.get(name).ok_or_else(|| {
            let hint = suggest_name(name, indexes_by_name.keys().copied());
            ValidationError::new(field, format!("no step is named {name:?}; {hint}"))
        })?;
        let own_mode = step.mode;
        let other = steps[dependency].mode;
        if get_stage(other) > get_stage(own_mode) {
            let problem = format!(
                "a {own_mode} step runs before the {other} step {name:?}, so it cannot wait for \
                 it; change a mode or drop the wait"
            );
            return Err(ValidationError::new(field, problem));
        }
        Ok(dependency)
    };

    let mut dependencies = Vec::new();
    match (&step.after, step.mode) {
        (Some(names), _) => {
            dependencies = names
                .iter()
                .map(|name| find_dependency("after", name))
                .collect::<Result<_, _>>()?;
        }
        (None, Mode::Saga | Mode::Deferred) => {
            let previous = steps[..index.get()].iter().rposition(|other| other.mode == step.mode);
            dependencies.extend(previous.map(StepIndex::new));
        }
        (None, Mode::TwoPhase | Mode::Pivot) => {}
    }
    for (field, text) in data_flow::list_source_pointers(step) {
        if let Some(name) = data_flow::SourcePointer::parse(field, text)?.step {
            dependencies.push(find_dependency(field, &name)?);
        }
    }
    dependencies.sort_unstable();
    dependencies.dedup();
    Ok(dependencies)
}

/// The rank of `mode` in execution order: voting steps, then the pivot, then deferred steps.
fn get_stage(mode: Mode) -> u8 {
    match mode {
        Mode::TwoPhase | Mode::Saga => 0,
        Mode::Pivot => 1,
        Mode::Deferred => 2,
    }
}

/// Every step index, each after those of its `dependencies`. The error names a dependency cycle.
pub(crate) fn sort_topologically(
    steps: &[Step],
    dependencies: &[Vec<StepIndex>],
) -> Result<Vec<StepIndex>, ValidationError> {
    let mut search = DepthFirstSearch {
        dependencies,
        path: Vec::new(),
        is_visited: vec![false; steps.len()],
        order: vec![],
    };
    match StepIndex::range(steps.len()).try_for_each(|index| search.visit(index)) {
        Ok(()) => Ok(search.order),
        Err(cycle) => {
            let names: Vec<_> = cycle.iter().map(|&index| steps[index].name.as_str()).collect();
            let problem = format!(
                "these steps wait for each other in a cycle: {}; drop one of the waits",
                names.join(" -> ")
            );
            Err(ValidationError::new("after", problem).in_step(cycle[0].get()))
        }
    }
}

struct DepthFirstSearch<'a> {
    dependencies: &'a [Vec<StepIndex>],
    /// The steps that are being visited, outermost first.
    path: Vec<StepIndex>,
    is_visited: Vec<bool>,
    order: Vec<StepIndex>,
}

impl DepthFirstSearch<'_> {
    /// Appends `index` to `order` after its dependencies. The error lists the steps of a cycle.
    fn visit(&mut self, index: StepIndex) -> Result<(), Vec<StepIndex>> {
        if self.is_visited[index] {
            return Ok(());
        }
        if let Some(start) = self.path.iter().position(|&ancestor| ancestor == index) {
            return Err([&self.path[start..], &[index]].concat());
        }
        self.path.push(index);
        self.dependencies[index].iter().try_for_each(|&dependency| self.visit(dependency))?;
        self.path.pop();
        self.is_visited[index] = true;
        self.order.push(index);
        Ok(())
    }
}
