//! One node's record of its latest acknowledged writes, by which it detects that they were lost.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{Write, server_identity::identify_file};

/// Commits are durable in order, so the last one proves all earlier ones. Concurrent commits can
/// be acknowledged out of order, so a few are remembered.
const MAX_RETAINED_WRITES: usize = 4;

/// The store that a node last used, and the latest writes that the store acknowledged to it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HighWaterMark {
    /// Names one unbroken record of acknowledged writes, across restarts of the node.
    pub(crate) witness_id: String,
    pub(crate) address: String,
    pub(crate) installation: String,
    /// The server on which the store was last known to be complete.
    pub(crate) server: String,
    pub(crate) epoch: i64,
    /// One write of each of the latest commits in `epoch`.
    pub(crate) writes: VecDeque<AcknowledgedWrite>,
}

/// Identifies one write that the store reported as durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AcknowledgedWrite {
    pub transaction_id: String,
    pub created_at: i64,
    pub version: i64,
    pub write_id: i64,
}

/// Keeps a [`HighWaterMark`] across restarts of a node.
pub trait MarkStorage: Send + Sync {
    /// What was saved last, or the default if nothing was.
    fn load(&self) -> HighWaterMark;

    /// Survives the end of the process, but not a power cut.
    fn save(&self, mark: &HighWaterMark);

    /// Saves the node's last mark so that it survives a power cut too.
    fn save_final(&self, mark: &HighWaterMark) {
        self.save(mark);
    }
}

/// A file in the data directory. It is overwritten after each commit, and not flushed then.
///
/// Its name ends in a generation, which each start and stop advances. So copying an older data
/// directory over this one does not overwrite it.
pub struct MarkFile {
    file: File,
    /// Without the generation.
    base_path: PathBuf,
    generation: u64,
    identity: String,
    boot_id: String,
    loaded: HighWaterMark,
}

/// The first line of a [`MarkFile`].
#[derive(Serialize, Deserialize)]
struct MarkRecord<S, M> {
    file_identity: S,
    /// `None` once the node has stopped and flushed the file.
    boot_id: Option<S>,
    mark: M,
}

impl HighWaterMark {
    /// Records `write` as acknowledged, dropping the oldest beyond `MAX_RETAINED_WRITES`.
    pub(crate) fn add_write(&mut self, write: &Write) {
        if self.writes.len() == MAX_RETAINED_WRITES {
            self.writes.pop_front();
        }
        self.writes.push_back(AcknowledgedWrite {
            transaction_id: write.summary.id.as_str().into(),
            created_at: write.summary.created_at.0,
            version: write.version,
            write_id: write.write_id,
        });
    }
}

impl MarkFile {
    /// Opens the latest generation of `base_path`, or creates the first.
    pub fn open(base_path: &Path) -> Result<Self> {
        let open = || {
            let generations = list_generations(base_path)?;
            let generation = generations.last().map_or(1, |latest| latest + 1);
            let path = &format_path(base_path, generation);
            // The latest is renamed last, and so replaces the others.
            for earlier in generations {
                std::fs::rename(format_path(base_path, earlier), path)?;
            }
            let mut options = File::options();
            let file = options.create(true).read(true).write(true).mode(0o600).open(path)?;
            let identity = identify_file(path)?;
            let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
            let boot_id = boot_id.unwrap_or_default().trim().to_owned();
            let mut line = Vec::new();
            BufReader::new(&file).read_until(b'\n', &mut line)?;
            let record = serde_json::from_slice::<MarkRecord<String, HighWaterMark>>(&line).ok();
            let loaded = record.map(|record| {
                let is_current = record.file_identity == identity
                    && record.boot_id.is_none_or(|id| id == boot_id && !id.is_empty());
                // A copy, or a file from before a power cut, may lack the node's last writes. It
                // can show that the store has lost writes, but not that it has lost none.
                match is_current {
                    true => record.mark,
                    false => HighWaterMark {
                        witness_id: String::new(),
                        server: String::new(),
                        ..record.mark
                    },
                }
            });
            let mark_file = Self {
                file,
                base_path: base_path.into(),
                generation,
                identity,
                boot_id,
                loaded: loaded.unwrap_or_default(),
            };
            // After a power cut, the file must not still say that the node had stopped.
            mark_file.write_record(&mark_file.loaded, Some(&mark_file.boot_id))?;
            mark_file.file.sync_data()?;
            io::Result::Ok(mark_file)
        };
        open().with_context(|| format!("cannot write {}", base_path.display()))
    }

    /// Overwrites the file's first line with `mark`. A `boot_id` of `None` records a clean stop.
    fn write_record(&self, mark: &HighWaterMark, boot_id: Option<&str>) -> io::Result<()> {
        let mut line = Vec::with_capacity(1024);
        let record = MarkRecord { file_identity: self.identity.as_str(), boot_id, mark };
        serde_json::to_writer(&mut line, &record)?;
        line.push(b'\n');
        // An outdated record would be mistaken for a current one, so truncate on failure.
        self.file.write_all_at(&line, 0).inspect_err(|_| _ = self.file.set_len(0))
    }
}

impl MarkStorage for MarkFile {
    /// Returns the mark that was loaded when the file was opened.
    fn load(&self) -> HighWaterMark {
        self.loaded.clone()
    }

    /// Overwrites the file with `mark` and the boot id, without syncing. Ignores I/O errors.
    fn save(&self, mark: &HighWaterMark) {
        let _ = self.write_record(mark, Some(&self.boot_id));
    }

    /// Writes and syncs `mark` as a clean stop, and renames the file to the next generation.
    /// Ignores I/O errors.
    fn save_final(&self, mark: &HighWaterMark) {
        let _ = self.write_record(mark, None).and_then(|()| self.file.sync_data());
        let [path, next_path] = [self.generation, self.generation + 1]
            .map(|generation| format_path(&self.base_path, generation));
        let _ = std::fs::rename(path, next_path);
    }
}

/// The path `{base_path}.{generation}`.
fn format_path(base_path: &Path, generation: u64) -> PathBuf {
    base_path.with_added_extension(generation.to_string())
}

/// The generations of `base_path` that exist, in ascending order.
fn list_generations(base_path: &Path) -> io::Result<Vec<u64>> {
    let mut generations = Vec::new();
    for entry in base_path.parent().unwrap_or(base_path).read_dir()? {
        let path = entry?.path();
        if path.file_stem() == base_path.file_name() {
            generations
                .extend(path.extension().and_then(|suffix| suffix.to_str()?.parse::<u64>().ok()));
        }
    }
    generations.sort_unstable();
    Ok(generations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mark_file_loses_witness_id_when_copied_or_unflushed_at_reboot() {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy_path) = (directory.path().join("mark"), directory.path().join("copy"));
        let mark = HighWaterMark { witness_id: "w".into(), epoch: 7, ..HighWaterMark::default() };
        let load = |path: &Path| {
            let loaded = MarkFile::open(path).unwrap().load();
            (loaded.witness_id, loaded.epoch)
        };
        MarkFile::open(&path).unwrap().save(&mark);
        assert_eq!(load(&path), ("w".into(), 7));

        // File systems keep creation times to a few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(20));
        std::fs::copy(format_path(&path, 2), format_path(&copy_path, 2)).unwrap();
        assert_eq!(load(&copy_path), (String::new(), 7));

        let before_reboot =
            MarkFile { boot_id: "earlier".into(), ..MarkFile::open(&path).unwrap() };
        before_reboot.save(&mark);
        assert_eq!(load(&path), (String::new(), 7));
        before_reboot.save_final(&mark);
        assert_eq!(load(&path), ("w".into(), 7));
    }
}
