//! `assent flow`: the config's flows, as text or as a Mermaid chart.

use anyhow::{Result, bail};
use assent_protocol::{
    CommitBy, Flow, Mode, PinnedParticipant, Plan, Step, StepIndex, format_unknown_name,
};

use super::terminal::{format_list, print_table};
use crate::paths::ConfigFile;

/// The subcommands of `assent flow`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the config's flows
    List(ConfigFile),
    /// Show a flow's steps in the order that they run
    Show {
        name: String,
        /// Print a Mermaid flowchart
        #[arg(long)]
        mermaid: bool,
        #[command(flatten)]
        file: ConfigFile,
    },
}

/// The title and step modes of each stage of a transaction, in execution order.
const STAGES: [(&str, &[Mode]); 3] = [
    ("Before the decision, and undone on abort", &[Mode::TwoPhase, Mode::Saga]),
    ("The decision", &[Mode::Pivot]),
    ("After a commit, retried until applied", &[Mode::Deferred]),
];

/// Runs `command` on the local config file.
pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List(file) => print_table(file.load()?.flows.into_iter().map(|(name, flow)| {
            [
                name,
                format_list(flow.steps.iter().map(|step| &step.name)),
                flow.description.unwrap_or_default(),
            ]
        })),
        Command::Show { name, mermaid, file } => {
            let config = file.load()?;
            let Some(flow) = config.flows.get(&name) else {
                bail!("among the flows, {}", format_unknown_name(&name, &config.flows));
            };
            let plan = config.validate_flow(&name, |_| Ok(PinnedParticipant::default()))?;
            if mermaid { print_mermaid_chart(&plan) } else { print_flow(&name, flow, &plan) }
        }
    }
    Ok(())
}

/// Returns the steps of `plan` that have one of `modes`, with their indexes, in dependency order.
fn list_stage_steps<'a>(plan: &'a Plan, modes: &[Mode]) -> Vec<(StepIndex, &'a Step)> {
    let steps = plan.topological_order.iter().map(|&index| (index, &plan.steps()[index]));
    steps.filter(|(_, step)| modes.contains(&step.mode)).collect()
}

/// Formats the `when` and `unless` conditions of `step`, one per item.
fn format_conditions(step: &Step) -> impl Iterator<Item = String> {
    let when = step.when.iter().map(|pointer| format!("when {pointer}"));
    when.chain(step.unless.iter().map(|pointer| format!("unless {pointer}")))
}

/// Prints the settings of `flow`, and the steps of its `plan` by stage.
fn print_flow(name: &str, flow: &Flow, plan: &Plan) {
    print_line!(
        "{name}{}",
        flow.description.as_ref().map(|text| format!(": {text}")).unwrap_or_default()
    );
    let commit = if plan.request.commit_by() == CommitBy::Auto { "auto" } else { "manual" };
    let job_note = if flow.timeout_seconds.is_none() { ", or none for a job" } else { "" };
    let timeout = format!("{} s{job_note}", plan.request.timeout_seconds());
    print_line!(
        "commit: {commit}; timeout: {timeout}; locks: {}",
        format_list(flow.locks.iter().map(|key| &key.text))
    );
    for (title, modes) in STAGES {
        let steps = list_stage_steps(plan, modes);
        if !steps.is_empty() {
            print_line!("\n{title}:");
        }
        for (index, step) in steps {
            print_line!("  {} ({}): {} {}", step.name, step.mode, step.participant, step.operation);
            let dependencies = plan.dependencies[index]
                .iter()
                .map(|&other| format!("after {}", plan.steps()[other].name));
            let binds =
                step.bind.iter().map(|(target, source)| format!("input{target} ← {source}"));
            dependencies
                .chain(format_conditions(step))
                .chain(binds)
                .for_each(|line| print_line!("      {line}"));
        }
    }
}

/// Prints `plan` as a Mermaid flowchart, with one subgraph for each stage.
fn print_mermaid_chart(plan: &Plan) {
    // Mermaid treats most punctuation as syntax, and reads `#NN;` as a character code.
    let escape = |text: String| -> String {
        let is_plain =
            |character: char| character.is_alphanumeric() || " /-_.,:".contains(character);
        text.chars()
            .map(|character| {
                if is_plain(character) {
                    character.into()
                } else {
                    format!("#{};", character as u32)
                }
            })
            .collect()
    };
    print_line!("flowchart TD");
    let mut previous = None;
    for (stage, (title, modes)) in STAGES.into_iter().enumerate() {
        let steps = list_stage_steps(plan, modes);
        if steps.is_empty() {
            continue;
        }
        print_line!("  subgraph stage{stage}[\"{title}\"]");
        for (index, step) in &steps {
            let lines = [
                step.name.clone(),
                format!("{}: {} {}", step.mode, step.participant, step.operation),
            ];
            let label: Vec<_> =
                lines.into_iter().chain(format_conditions(step)).map(escape).collect();
            print_line!("    step{index}[\"{}\"]", label.join("<br>"));
        }
        print_line!("  end");
        if let Some(previous) = previous.replace(stage) {
            print_line!("  stage{previous} ==> stage{stage}");
        }
        for (index, _) in steps {
            plan.dependencies[index]
                .iter()
                .for_each(|other| print_line!("  step{other} --> step{index}"));
        }
    }
}
