//! The wall time of each command, against a running server on SQLite.
//!
//! `serve`, `store copy` and `key rotate` are timed by other benchmarks.

use std::fs;

use anyhow::Result;

use crate::harness::{
    assent_target::AssentTarget, server::Server, statistics::median, store::SQLITE, table::Table,
};

const RUN_COUNT: usize = 5;

/// Command lines and their exit codes. `#` is the run number. Each may depend on earlier ones.
const COMMANDS: &[(&str, i32)] = &[
    ("--version", 0),
    ("completions bash", 0),
    ("demo", 0),
    ("init --config new-#.toml", 0),
    ("check", 0),
    ("reload", 0),
    ("status", 0),
    ("nodes", 0),
    ("flow list", 0),
    ("flow show pay", 0),
    ("jobs schema", 0),
    ("tx run saga.json --id paid-#", 0),
    ("tx show paid-#", 0),
    ("tx watch paid-#", 0),
    ("tx list", 0),
    ("tx run two-phase.json --id yes-#", 0),
    ("tx run two-phase.json --id no-#", 0),
    ("tx commit yes-#", 0),
    ("tx rollback no-#", 0),
    ("tx run deferred.json --id parked-#", 4),
    ("tx list --parked", 0),
    ("tx retry parked-# --reason test", 0),
    ("tx amend parked-# --step step-1 --set /a=1 --reason test", 0),
    // These two inspect each parked step and change none: none is in doubt or on an old version.
    ("tx mark-not-applied --parked --step step-1 --reason test", 3),
    ("tx move --parked --reason test", 0),
    ("tx mark-applied parked-# --step step-1 --reason test", 0),
    ("participant pause bank --reason test", 0),
    ("participant resume bank --reason test", 0),
    ("events schema", 0),
    ("events dead hook", 0),
    ("events replay hook --reason test", 0),
    ("events discard hook --reason test", 0),
    ("adapter new --lang rust adapter-#", 0),
    ("adapter list", 0),
    ("adapter inspect bank", 0),
    ("adapter call bank", 0),
    ("key status", 0),
    ("audit list", 0),
    ("audit verify", 0),
    ("store backup #.db", 0),
    ("store restore #.db --data restored-#", 0),
];

/// Prints the wall time of each of `COMMANDS`, and of `adapter test`.
pub async fn run(table: &mut Table) -> Result<()> {
    println!("\nThe wall time of each command, over {RUN_COUNT} runs");
    let flow = "[flows.pay]\nsteps = [{ participant = 'bank', mode = 'saga' }]\n[sinks.hook]\n";
    let target = AssentTarget::start_with_config(SQLITE, |participant| {
        participant.format_parking_config("bank") + flow + &participant.format_webhook_config()
    })
    .await?;
    for (mode, operation) in [("saga", "pay"), ("two-phase", "hold"), ("deferred", "refuse")] {
        let step = format!(r#"{{"participant":"bank","mode":"{mode}","operation":"{operation}"}}"#);
        fs::write(target.server.path(&format!("{mode}.json")), format!(r#"{{"steps":[{step}]}}"#))?;
    }
    for (line, code) in COMMANDS {
        let title = line.split(" --step").next().unwrap_or(line).trim_end_matches(" --reason test");
        table.print_row(title, time_command(&target.server, line, *code)).await;
    }
    // Once only, since it waits out timeouts on purpose.
    let calls_url = format!("http://{}/calls", target.participant.address);
    let test = format!("adapter test bank --mode saga --observe {calls_url} --undo-leaves-a-trace");
    table
        .print_row("adapter test", async {
            Ok(format!("{:.1?}", target.server.time_command(&test, 0).await?))
        })
        .await;
    Ok(())
}

/// Runs `line` `RUN_COUNT` times, expecting exit `code`. Formats the median and the first time.
async fn time_command(server: &Server, line: &str, code: i32) -> Result<String> {
    let mut times = Vec::new();
    for run in 0..RUN_COUNT {
        times.push(server.time_command(&line.replace('#', &run.to_string()), code).await?);
    }
    let first = times[0];
    Ok(format!("median {:>8.1?}  first {first:>8.1?}", median(times)))
}
