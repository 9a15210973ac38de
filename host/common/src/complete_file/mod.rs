//! Reads a file only if no process is still writing it.
//!
//! A prefix of a config, a secret or a certificate bundle is often valid, so parsing cannot
//! detect a partial write. On Linux a read lease gives an exact answer. Where none can be taken,
//! inotify reports writers that opened the file after this process first read it, and
//! [`QUIET_PERIOD`] covers the rest.

#[cfg(target_os = "linux")]
mod linux;

use std::{
    fs::{File, Metadata},
    io::{Error, ErrorKind, Read, Result},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

/// Minimum time since the last write, for a file on which no lease can be taken.
const QUIET_PERIOD: Duration = Duration::from_secs(2);
const WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

const OPEN_FOR_WRITING: ErrorKind = ErrorKind::ResourceBusy;
const RECENTLY_MODIFIED: ErrorKind = ErrorKind::WouldBlock;

/// Enough of `stat` to detect a write, a rename or a swapped symlink, also on network mounts.
#[derive(Clone, Copy, PartialEq)]
pub struct FileFingerprint {
    /// The device and inode numbers, which an in-place write leaves unchanged.
    pub inode: (u64, u64),
    length: u64,
    change_time: (i64, i64),
}

impl From<Metadata> for FileFingerprint {
    fn from(metadata: Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            length: metadata.len(),
            change_time: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Reads the whole file at `path`. See [`read_at_most`] for the errors.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, u64::MAX)
}

/// Like [`read`], and also fails if the file at `path` is not UTF-8.
pub fn read_to_string(path: &Path) -> Result<String> {
    String::from_utf8(read(path)?).map_err(|_| {
        Error::new(ErrorKind::InvalidData, "the file is not UTF-8; save it in that encoding")
    })
}

/// Returns the first `byte_limit` bytes of the file at `path`. If the file may still be being
/// written, fails without waiting: see [`is_incomplete`].
pub fn read_at_most(path: &Path, byte_limit: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let read_bytes = || {
        let mut bytes = Vec::new();
        (&file).take(byte_limit).read_to_end(&mut bytes).map(|_| bytes)
    };
    let metadata = file.metadata()?;
    // A pipe reaches its end only once its writer has closed it.
    if !metadata.is_file() {
        return read_bytes();
    }
    #[cfg(target_os = "linux")]
    match linux::ReadLease::acquire(&file) {
        Ok(_lease) => return read_bytes(),
        Err(linux::LeaseError::Unavailable) if !linux::has_observed_writer(path) => {}
        Err(_) => {
            let message = "the file is open for writing and may be incomplete; \
                           let the writer close it, or replace it by a rename";
            return Err(Error::new(OPEN_FOR_WRITING, message));
        }
    }
    // A network mount's clock can be ahead of this machine's.
    let age = metadata.modified()?.elapsed().unwrap_or_else(|ahead| ahead.duration());
    let bytes = read_bytes()?;
    if age < QUIET_PERIOD || FileFingerprint::from(file.metadata()?) != metadata.into() {
        let message = format!(
            "the file was modified within {QUIET_PERIOD:?} and may be incomplete; try again"
        );
        return Err(Error::new(RECENTLY_MODIFIED, message));
    }
    Ok(bytes)
}

/// Whether `error` means only that the file may still be being written.
pub fn is_incomplete(error: &Error) -> bool {
    [OPEN_FOR_WRITING, RECENTLY_MODIFIED].contains(&error.kind())
}

/// Whether `error` is due only to [`QUIET_PERIOD`], which follows every update and is no fault.
pub fn is_in_quiet_period(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.kind() == RECENTLY_MODIFIED)
}

/// Blocks while any of `paths` is being written. After [`WAIT_TIMEOUT`], returns that path with
/// its error. Other errors, such as a missing file, are left to the read that follows.
pub fn wait_until_complete<P: AsRef<Path>>(paths: &[P]) -> Option<(&P, Error)> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        // Opening and closing a named pipe would disconnect its writer.
        let incomplete = paths.iter().filter(|path| path.as_ref().is_file()).find_map(|path| {
            read_at_most(path.as_ref(), 0).err().filter(is_incomplete).map(|error| (path, error))
        });
        if incomplete.is_none() || Instant::now() >= deadline {
            return incomplete;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
