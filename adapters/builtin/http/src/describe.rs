//! Derives operations and required grants from the settings, and validates what serde cannot.

use assent_adapter::{Description, Mode, Operation, Phase, http};

use crate::request::CALL_HEADERS;
use crate::settings::{Dialect, OperationSettings, PhaseSettings, Settings, Verdict};

/// Builds the result of `describe` for `settings`.
pub fn describe(settings: &Settings) -> Description {
    let mut description = settings.auth.describe(Description::new().reusable());
    description = match http::url_problem(&settings.url) {
        Some(problem) => description.problem(format!("url: {problem}")),
        None => description.needs_url(&settings.url),
    };
    description.problems.extend(list_problems(settings));
    for (name, overrides) in &settings.operations {
        description = description.operation(configure_operation(
            Operation::named(name),
            settings,
            Some(overrides),
        ));
    }
    description.operation(configure_operation(Operation::any(), settings, None))
}

/// Sets the modes and idempotent phases of `operation`. `overrides` is its own table, if any.
fn configure_operation(
    operation: Operation,
    settings: &Settings,
    overrides: Option<&OperationSettings>,
) -> Operation {
    operation.modes(settings.list_modes(overrides).iter().copied()).idempotent(
        Phase::ALL.into_iter().filter(|phase| settings.is_idempotent(overrides, *phase)),
    )
}

/// Returns one message for each invalid setting, prefixed with its key.
fn list_problems(settings: &Settings) -> Vec<String> {
    let mut problems = Vec::new();
    if settings.idempotent.is_none() {
        problems.push(
            "idempotent: has no default; set it to true only if the service absorbs a repeated \
             request and a compensation blocks a late action, and otherwise to false"
                .to_owned(),
        );
    }
    for (name, value) in &settings.headers {
        let reserved = CALL_HEADERS.iter().any(|header| name.eq_ignore_ascii_case(header));
        let reserved = reserved.then_some("is set for each call; remove it");
        let problem = reserved.or_else(|| http::header_problem(name, value));
        problems.extend(problem.map(|problem| format!("headers.{name}: {problem}")));
    }
    for name in settings.operations.keys().filter(|name| !is_operation_name(name)) {
        problems.push(format!("operations.{name}: use up to 64 characters of A-Z a-z 0-9 . _ -"));
    }
    for phase in Phase::ALL {
        check_phase(&mut problems, "", phase, settings.get_phase_settings(phase));
        for (name, overrides) in &settings.operations {
            check_phase(
                &mut problems,
                &format!("operations.{name}."),
                phase,
                overrides.get_phase_settings(phase),
            );
        }
    }
    // In the `dtm` dialect, the `op` parameter distinguishes the phases.
    if settings.dialect == Dialect::Assent {
        let named =
            settings.operations.iter().map(|(name, overrides)| Some((name.as_str(), overrides)));
        for operation in named.chain([None]) {
            problems.extend(find_identical_phases(settings, operation));
        }
    }
    problems
}

/// Describes two phases of one step that send the same method, path and body, so that
/// the later one would repeat the earlier. `operation` is `None` for every other name.
fn find_identical_phases(
    settings: &Settings,
    operation: Option<(&str, &OperationSettings)>,
) -> Option<String> {
    let (name, overrides) = operation.unzip();
    let describe_request = |phase| {
        let route = settings.build_route(overrides, phase);
        let name = name.unwrap_or("{operation}");
        let path = match route.path() {
            Some(template) => template.expand_constants(name, phase),
            None if name.is_empty() => format!("/{phase}"),
            None => format!("/{name}/{phase}"),
        };
        (route.method(), path.trim_end_matches('/').to_owned(), route.body())
    };
    let pairs = [
        (Mode::Saga, Phase::Commit, Phase::Compensate),
        (Mode::TwoPhase, Phase::Prepare, Phase::Compensate),
        (Mode::TwoPhase, Phase::Prepare, Phase::Commit),
        (Mode::TwoPhase, Phase::Commit, Phase::Compensate),
    ];
    let (_, earlier, later) = pairs.into_iter().find(|(mode, earlier, later)| {
        settings.list_modes(overrides).contains(mode)
            && describe_request(*earlier) == describe_request(*later)
    })?;
    let prefix = name.map(|name| format!("operations.{name}.")).unwrap_or_default();
    Some(format!(
        "{prefix}{later}: has the same method, path and body as {earlier}, so it would repeat \
         {earlier}; give it its own `method` or `path`, put {{phase}} in the path, or limit \
         `modes` to those without {later}"
    ))
}

/// Appends the errors in the `table` of `phase` to `problems`. `key_prefix` precedes each key.
fn check_phase(
    problems: &mut Vec<String>,
    key_prefix: &str,
    phase: Phase,
    table: Option<&PhaseSettings>,
) {
    let Some(table) = table else { return };
    for status in table.statuses.keys().filter(|status| !(200..600).contains(*status)) {
        problems
            .push(format!("{key_prefix}{phase}.statuses.{status}: use a status from 200 to 599"));
    }
    for status in [502, 504] {
        if table.statuses.get(&status).is_some_and(|verdict| *verdict != Verdict::Unknown) {
            problems.push(format!(
                "{key_prefix}{phase}.statuses.{status}: a gateway sends this status whether or not the \
                 request took effect; remove the entry"
            ));
        }
    }
    if phase == Phase::Prepare && table.uses_output() {
        problems.push(format!(
            "{key_prefix}{phase}: there is no output yet in this phase; use the input"
        ));
    }
}

fn is_operation_name(name: &str) -> bool {
    name.len() <= 64
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
