//! Builds a [`Config`] from a file or a document: deserializes it, resolves its relative paths,
//! and validates it.

use std::path::Path;

use assent_common::{complete_file, tls::TlsFiles};
use assent_protocol::check_name;
use assent_store::ArchiveLocation;

use crate::{
    Config, ConfigError, Document, callers::read_callers, flows::read_flows, reader::ValueReader,
    references::check_references,
};

impl Config {
    /// Reads and validates the config at `path`. Blocks for a few seconds while it, or a file that
    /// it names, is being written.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        complete_file::wait_until_complete(&[path]);
        let config = Self::parse(Document::read(path)?)?;
        let server_files = config.server.tls.iter().flat_map(TlsFiles::list_paths);
        complete_file::wait_until_complete(&Vec::from_iter(
            server_files.chain(config.list_files()),
        ));
        Ok(config)
    }

    /// Parses and validates `document`. Relative paths are resolved against its directory.
    pub fn parse(document: Document) -> Result<Self, ConfigError> {
        let mut config: Self = document.deserialize()?;
        let reader = ValueReader::new(&document);
        let directory = document.directory();
        config.server.data = config.server.data.map(|data| directory.join(data));
        if let Some(ArchiveLocation::Directory(path)) = &mut config.retention.archive {
            *path = directory.join(&*path);
        }
        config.server.tls.iter_mut().for_each(|tls| tls.resolve_paths(directory));
        config.jwt.iter_mut().for_each(|jwt| jwt.resolve_paths(directory));
        config.rate_limits.redis.iter_mut().for_each(|url| url.resolve_path(directory));
        for (name, sink) in &mut config.sinks {
            check_name(name).map_err(|problem| document.create_error(&["sinks", name], problem))?;
            sink.resolve_paths(directory);
        }
        for (name, database) in &mut config.databases {
            check_name(name)
                .map_err(|problem| document.create_error(&["databases", name], problem))?;
            if database.url.has_inline_password() {
                let problem = "the url holds a password; give it as `{ env = \"NAME\" }` or `{ file = \"PATH\" }`";
                return Err(document.create_error(&["databases", name, "url"], problem));
            }
            database.resolve_relative_paths(directory);
        }
        for (name, participant) in &mut config.participants {
            let keys = ["participants", name];
            check_name(name).map_err(|problem| document.create_error(&keys, problem))?;
            if let Some(settings) = reader.read_json(&["participants", name, "settings"])? {
                participant.settings = settings;
            }
            participant.resolve_paths(directory);
        }
        config.flows = read_flows(&reader)?;
        config.callers = read_callers(&reader, config.jwt.is_some())?;
        drop(reader);
        let config = Self { document, ..config };
        check_references(&config)?;
        Ok(config)
    }
}
