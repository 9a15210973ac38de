//! `assent adapter inspect`. It grants no capability, so it is safe on an untrusted component.

use anyhow::{Context, Result, anyhow};
use assent_capabilities::{Loader, SqlGrant};
use assent_common::tls::TlsMaterial;
use assent_config::Participant;
use assent_engine::Deployer;
use assent_protocol::Json;
use assent_sandbox::Adapter;
use bytesize::ByteSize;

use crate::{
    cli::{
        arguments,
        terminal::{self, format_list},
    },
    paths::{self, ConfigFile},
};

/// The options of `assent adapter inspect`.
#[derive(clap::Args)]
pub struct Options {
    /// A participant of the config, a .wasm file, builtin:NAME or oci://…
    adapter: String,
    /// The settings to describe the adapter with, as JSON or a JSON file
    #[arg(long)]
    settings: Option<String>,
    #[command(flatten)]
    file: ConfigFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Loads the adapter, and prints its digest, operations, required grants and imports.
pub async fn run(options: &Options) -> Result<()> {
    let mut participant =
        match options.file.load_or_default()?.participants.remove(&options.adapter) {
            Some(participant) => participant,
            None => Participant::from_adapter(
                options.adapter.parse().map_err(|error| anyhow!("{error}"))?,
            ),
        };
    if let Some(settings) = &options.settings {
        participant.settings =
            Json::parse(arguments::read_json(settings)?).context("--settings is not JSON")?;
    }
    let sandbox = paths::create_user_sandbox()?;
    let deployer = Deployer { sandbox: sandbox.clone(), http_interceptor: None };
    let load = async {
        let wasm = sandbox.fetch(&participant.adapter, participant.registry_login.as_ref()).await?;
        let component = sandbox.compile(&wasm).await?;
        let grants = deployer.build_grants(
            "NAME",
            &participant,
            &TlsMaterial::default(),
            SqlGrant::default(),
        )?;
        anyhow::Ok((wasm, Adapter::new(component, participant.settings.clone(), &grants).await?))
    };
    let (wasm, adapter) = load.await.with_context(|| participant.adapter.to_string())?;
    let description = &adapter.description;
    let digest = &wasm.digest;
    let bytes = wasm.bytes.len();
    let imports = adapter.component.list_imports();
    if options.json {
        let summary = serde_json::json!({ "digest": digest, "bytes": bytes, "imports": imports, "description": description });
        print_line!("{summary}");
        return Ok(());
    }

    let create_row = |label: &str, text: String| [label.to_owned(), text];
    let mut rows = vec![
        create_row("adapter", format!("{}, {}", participant.adapter, ByteSize(bytes as u64))),
        create_row("digest", digest.clone()),
        create_row(
            "instances",
            if description.reusable { "reused" } else { "fresh for each call" }.into(),
        ),
    ];
    rows.extend(description.operations.iter().map(|operation| {
        let name = operation.name.as_ref().map_or("any name".into(), |name| format!("{name:?}"));
        create_row(
            "operation",
            format!(
                "{name}: {}; idempotent in {}",
                format_list(&operation.modes),
                format_list(&operation.idempotent)
            ),
        )
    }));
    rows.extend(description.minimum_settle_ms.map(|milliseconds| {
        let settle = std::time::Duration::from_millis(milliseconds);
        create_row("minimum settle", humantime::format_duration(settle).to_string())
    }));
    rows.extend(
        description.uses_locks.then(|| create_row("locks", "computed for each step".into())),
    );
    rows.push(create_row("needs allow", format_list(&description.urls)));
    rows.push(create_row("needs secrets", format_list(&description.secrets)));
    rows.push(create_row("needs cache", description.cache.to_string()));
    rows.extend(imports.into_iter().map(|name| create_row("imports", name)));
    terminal::print_table(rows);
    if !description.problems.is_empty() {
        print_line!(
            "\nIt refuses these settings; give others with --settings:\n  {}",
            description.problems.join("\n  ")
        );
    }
    Ok(())
}
