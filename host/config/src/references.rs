//! Checks the names by which one table of the config refers to another.

use std::collections::BTreeMap;

use assent_protocol::{PinnedParticipant, ValidationError, check_name, format_unknown_name};

use crate::{Caller, Config, ConfigError, Jobs};

/// Checks that the flows, participants, jobs and callers of `config` refer only to defined names.
pub(crate) fn check_references(config: &Config) -> Result<(), ConfigError> {
    for name in config.flows.keys() {
        config.validate_flow(name, |step| {
            match describe_unknown_name([&step.participant], &config.participants) {
                Some(problem) => Err(ValidationError::new("participant", problem)),
                None => Ok(PinnedParticipant::default()),
            }
        })?;
    }
    let reject_if_some = |keys: &[&str], problem: Option<String>| match problem {
        Some(problem) => Err(config.document.create_error(keys, problem)),
        None => Ok(()),
    };
    for (name, participant) in &config.participants {
        reject_if_some(
            &["participants", name, "databases"],
            describe_unknown_name(&participant.databases, &config.databases),
        )?;
    }
    for (name, Jobs { database, table, flows, .. }) in &config.jobs {
        reject_if_some(&["jobs", name], check_name(name).err())?;
        reject_if_some(
            &["jobs", name, "database"],
            describe_unknown_name([database], &config.databases),
        )?;
        reject_if_some(&["jobs", name, "flows"], describe_unknown_name(flows, &config.flows))?;
        let duplicate = config.jobs.iter().find(|(other, jobs)| {
            *other < name && (&jobs.database, &jobs.table) == (database, table)
        });
        reject_if_some(
            &["jobs", name],
            duplicate.map(|(other, _)| format!("jobs.{other} reads this table; merge the two")),
        )?;
    }
    for (name, Caller { grants, .. }) in &config.callers {
        reject_if_some(&["callers", name], check_name(name).err())?;
        reject_if_some(
            &["callers", name, "participants"],
            describe_unknown_name(&grants.participants, &config.participants),
        )?;
        reject_if_some(
            &["callers", name, "flows"],
            describe_unknown_name(&grants.flows, &config.flows),
        )?;
        reject_if_some(
            &["callers", name, "jobs"],
            describe_unknown_name(&grants.jobs, &config.jobs),
        )?;
    }
    Ok(())
}

/// Describes the first of `names` that is not in `known`. Returns `None` if all are.
fn describe_unknown_name<'a, T>(
    names: impl IntoIterator<Item = &'a String>,
    known: &BTreeMap<String, T>,
) -> Option<String> {
    let name = names.into_iter().find(|name| !known.contains_key(*name))?;
    Some(format_unknown_name(name, known))
}
