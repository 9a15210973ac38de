//! `assent adapter test`: checks an adapter's declarations against its behaviour.
//!
//! Each scenario runs one transaction through the real engine, with one fault injected into one
//! request. An observer reads numbers from the test system before and after, and they must change
//! exactly as they do without the fault.

mod effect;
mod fault_injector;
mod lookup;
mod recording;
mod reuse;
mod scenario;
mod verdict;

use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use assent_common::secret::SecretSource;
use assent_protocol::{Phase, Policy};

use self::{
    effect::Observer,
    fault_injector::{Fault, FaultKind},
    recording::HttpBackend,
    scenario::{Scenario, ScenarioResult, TestRunner},
    verdict::Verdict,
};
use super::{redact::MASK, step_under_test::StepUnderTest};
use crate::{cli::timeline, paths};

/// The options of `assent adapter test`.
#[derive(clap::Args)]
#[command(after_help = "This makes real changes, so point the participant at a test system that \
    nothing else is using. Exits with 0 if all checks pass, 3 if one fails and 1 on an error.")]
pub struct Options {
    #[command(flatten)]
    step: StepUnderTest,
    /// A URL to GET, or a shell command, whose JSON has a number or list that each effect changes
    #[arg(long, required_unless_present = "replay")]
    observe: Option<String>,
    /// A JSON Pointer to the part of the observed JSON to compare
    #[arg(long, default_value = "", hide_default_value = true)]
    pointer: String,
    /// Allow a rollback to change the observed values, as when a reversal adds a document
    #[arg(long = "undo-leaves-a-trace", id = "undo_leaves_a_trace")]
    rollback_has_effect: bool,
    /// The test system's call timeout
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    call_timeout: Duration,
    /// The time within which a request takes effect on the test system
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    settle: Duration,
    /// Save the traffic to this file, without its secrets
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Run offline against a recording, and fail if the adapter now sends anything else
    #[arg(long, value_name = "FILE", conflicts_with_all = ["record", "observe"])]
    replay: Option<PathBuf>,
}

/// Runs and prints every check. Returns exit code 0 if none failed, and 3 otherwise.
pub async fn run(options: &Options) -> Result<ExitCode> {
    let Options { step, call_timeout, settle, .. } = options;
    let temp_directory = tempfile::tempdir()?;
    let mut config = step.load_config()?;
    let participant =
        config.participants.get_mut(&step.participant).expect("the config holds this participant");
    let uses_sql = !participant.databases.is_empty();
    ensure!(
        !uses_sql || (options.record.is_none() && options.replay.is_none()),
        "a recording holds only HTTP, and this participant uses a database; run without --record and --replay"
    );
    let backoff = Duration::from_millis(50);
    participant.set_policy(Policy {
        call_timeout: *call_timeout,
        reply_timeout: None,
        settle: *settle,
        backoff,
        park_after: 6,
    });
    let backend = match (&options.replay, &options.observe) {
        (Some(path), _) => {
            let placeholder_file = temp_directory.path().join("secret");
            std::fs::write(&placeholder_file, MASK)?;
            participant
                .secrets
                .values_mut()
                .for_each(|source| *source = SecretSource::File(placeholder_file.clone()));
            participant.tls = Default::default();
            HttpBackend::from_recording(path)?
        }
        (None, source) => HttpBackend::from_observer(Observer {
            source: source.clone().unwrap_or_default(),
            pointer: options.pointer.clone(),
        }),
    };
    let runner = TestRunner {
        step,
        config,
        sandbox: paths::create_user_sandbox()?,
        backend: Arc::new(backend),
        temp_directory,
    };

    let mut failure_count = run_scenarios(&runner, options).await?;
    failure_count += report_verdict(
        "a reused instance acts as a fresh one",
        reuse::check_reuse(&runner).await?,
        None,
    );
    if uses_sql {
        print_line!(
            "\nFaults are injected only into HTTP requests, so none was injected into SQL."
        );
    }
    if let Some(path) = &options.record {
        runner.backend.save_recording(path)?;
        print_line!("\nRecorded to {}. Review it before you share it.", path.display());
    }
    match failure_count {
        0 => print_line!("\nNothing that it declares was found false."),
        _ => print_line!("\n{failure_count} of the checks failed."),
    }
    Ok(ExitCode::from(if failure_count == 0 { 0 } else { 3 }))
}

/// Runs the fault-free baselines and then every fault scenario. Returns the number of failed
/// checks, or an error if the baselines are unusable.
async fn run_scenarios(runner: &TestRunner<'_>, options: &Options) -> Result<usize> {
    let mode = runner.step.mode;
    let run_baseline = async |commit| {
        let scenario = Scenario { commit, fault: None };
        let result = runner.run_scenario(scenario).await?;
        if let Some(reason) =
            result.mismatch.clone().or_else(|| verdict::describe_wrong_outcome(scenario, &result))
        {
            report_verdict(&scenario.to_string(), Verdict::Failed(reason), Some(&result));
            bail!(
                "the step must succeed with no fault first; check --operation, --mode and --input"
            );
        }
        Ok(result)
    };
    let committed = run_baseline(true).await?;
    ensure!(
        !committed.effect.is_empty(),
        "a commit changed nothing that --observe shows, so no check could fail"
    );
    let second_effect = run_baseline(true).await?.effect;
    ensure!(
        second_effect == committed.effect,
        "two commits had different effects ({} and {second_effect}); use --pointer to select values that every commit changes equally",
        committed.effect
    );
    report_verdict("commit", Verdict::Passed(committed.effect.to_string()), None);

    let mut failure_count = 0;
    if options.replay.is_none()
        && let Some(verdict) = lookup::check_resolve(runner, &committed, options.settle).await?
    {
        failure_count += report_verdict("resolve of an idempotent phase", verdict, None);
    }
    let mut scenarios = Vec::new();
    let mut add_scenarios =
        |commit, phase, baseline: &ScenarioResult, fault_kinds: &[FaultKind]| {
            for request_index in 0..baseline.request_count(phase) {
                scenarios.extend(fault_kinds.iter().map(|&kind| Scenario {
                    commit,
                    fault: Some(Fault { phase, request_index, kind }),
                }));
            }
        };
    let fault_kinds = [FaultKind::ReplyDropped, FaultKind::CallTimedOut, FaultKind::RequestLost];
    add_scenarios(true, Phase::Prepare, &committed, &fault_kinds);
    add_scenarios(true, Phase::Commit, &committed, &fault_kinds);
    let mut rolled_back = None;
    if mode.is_voting() {
        let result = run_baseline(false).await?;
        let verdict = match result.effect == committed.effect {
            true => Verdict::Failed(format!(
                "compensate answered applied, but the effect stayed: {}",
                result.effect
            )),
            false if !result.effect.is_empty() && !options.rollback_has_effect => {
                Verdict::Failed(format!(
                    "compensate answered applied, but left {}; if it should, pass --undo-leaves-a-trace",
                    result.effect
                ))
            }
            false => Verdict::Passed(result.effect.to_string()),
        };
        failure_count += report_verdict("rollback", verdict, Some(&result));
        add_scenarios(false, Phase::Compensate, &result, &fault_kinds);
        add_scenarios(false, mode.action_phase(), &result, &[FaultKind::RequestDelayed]);
        rolled_back = Some(result);
    }
    for scenario in scenarios {
        let result = runner.run_scenario(scenario).await?;
        let baseline = rolled_back.as_ref().filter(|_| !scenario.commit).unwrap_or(&committed);
        failure_count += report_verdict(
            &scenario.to_string(),
            verdict::evaluate_scenario(scenario, &result, &baseline.effect),
            Some(&result),
        );
    }
    Ok(failure_count)
}

/// Prints the `verdict` of `check`, and for a failure the history of `result`. Returns 1 for a
/// failure and 0 otherwise.
fn report_verdict(check: &str, verdict: Verdict, result: Option<&ScenarioResult>) -> usize {
    match &verdict {
        Verdict::Passed(detail) => print_line!("ok    {check}: {detail}"),
        Verdict::Parked(reason) => print_line!("parks {check}: {reason}"),
        Verdict::Failed(reason) => {
            print_line!("FALSE {check}: {reason}");
            if let Some(view) = result.map(|result| &result.view) {
                timeline::print_history(
                    view.created_at,
                    view.history.as_deref().unwrap_or_default(),
                );
            }
        }
    }
    matches!(verdict, Verdict::Failed(_)).into()
}
