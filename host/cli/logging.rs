//! The server's log on standard error: JSON lines, or plain text on a terminal.

use std::io::IsTerminal;

use tracing::{Event, Subscriber};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

/// Wraps a JSON `format`, and inserts `members` at the start of each line's object.
struct PrefixedFormat<F> {
    format: F,
    members: String,
}

/// Installs the global subscriber, which logs Assent's own events at `level` and above.
pub fn init_logging(level: tracing::Level) {
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let host = serde_json::Value::from(crate::server::get_host_name());
    let add_prefix = |format| PrefixedFormat {
        format,
        members: format!(r#""service":"assent","host":{host},"#),
    };
    let layer = match std::io::stderr().is_terminal() {
        true => layer.boxed(),
        false => layer.json().flatten_event(true).map_event_format(add_prefix).boxed(),
    };
    // Libraries' log lines can quote requests, so they are disabled at every level.
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_target("assent", level))
        .init();
}

impl<S, N, F> FormatEvent<S, N> for PrefixedFormat<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    /// Formats `event` as a JSON object, with `members` inserted before its own.
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut writer: Writer,
        event: &Event,
    ) -> std::fmt::Result {
        let mut line = String::new();
        self.format.format_event(context, Writer::new(&mut line), event)?;
        write!(writer, "{{{}{}", self.members, line.trim_start_matches('{'))
    }
}
