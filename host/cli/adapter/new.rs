//! `assent adapter new`: copies a project template, substituting the adapter's name.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use include_dir::{Dir, DirEntry, include_dir};

static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/adapters/templates");

/// The options of `assent adapter new`.
#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_parser = ["rust", "python", "js"])]
    lang: String,
    /// The adapter's name, and that of the directory to create
    #[arg(value_parser = parse_name)]
    name: String,
}

/// Accepts `text` if it is a valid name for cargo, npm, Python and the config.
fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() <= 64
        && text.starts_with(|character: char| character.is_ascii_lowercase())
        && text.chars().all(|character| matches!(character, 'a'..='z' | '0'..='9' | '-' | '_'));
    is_valid
        .then(|| text.into())
        .ok_or("use lower-case letters, digits, `-` and `_`, starting with a letter")
}

/// Creates the directory `name` from the template for `lang`. Fails if it already exists.
pub fn run(Options { lang, name }: &Options) -> Result<()> {
    let template = TEMPLATES
        .get_dir(lang)
        .with_context(|| format!("this build has no template for {lang}"))?;
    copy_template(template, Path::new(name), name)
        .with_context(|| format!("cannot create {name}; choose a name that is not in use here"))?;
    print_line!("Wrote {name}/. Its README.md says how to build, try and test it.");
    Ok(())
}

/// Copies `template` to `destination`, replacing `my-adapter` with `name` in paths and contents.
fn copy_template(template: &Dir, destination: &Path, name: &str) -> std::io::Result<()> {
    let rename = |text: &str| {
        text.replace("my-adapter", name).replace("my_adapter", &name.replace('-', "_"))
    };
    fs::create_dir(destination)?;
    for entry in template.entries() {
        let file_name = entry.path().file_name().unwrap_or_default().to_string_lossy();
        // `cargo package` omits a directory that has a Cargo.toml, so templates add `.in` to it.
        let target = destination.join(rename(file_name.trim_end_matches(".in")));
        match entry {
            DirEntry::Dir(directory) => copy_template(directory, &target, name)?,
            DirEntry::File(file) => {
                fs::write(target, rename(&String::from_utf8_lossy(file.contents())))?
            }
        }
    }
    Ok(())
}
