//! The two ways in which Linux reports that a file is open for writing: leases and inotify.

use std::{
    collections::BTreeSet,
    ffi::c_int,
    fs::File,
    io::{self, Error, ErrorKind},
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    sync::LazyLock,
};

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// From `<asm-generic/fcntl.h>`. The `libc` crate does not define it for glibc.
const F_SETSIG: c_int = 10;
/// NFS, CIFS and SMB2, from `<linux/magic.h>`. They also refuse a lease with `EAGAIN` when the
/// server has granted no delegation, so there it does not imply a writer.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];

/// A kernel read lease. While it is held, another process's `open` for writing blocks.
pub(super) struct ReadLease<'a>(&'a File);

/// Why a read lease could not be acquired.
pub(super) enum LeaseError {
    OpenForWriting,
    /// Another user owns the file and this process lacks `CAP_LEASE`, or the file system has none.
    Unavailable,
}

impl<'a> ReadLease<'a> {
    /// Acquires a lease on `file`, which must be a regular file that was opened read-only.
    pub fn acquire(file: &'a File) -> Result<Self, LeaseError> {
        // The kernel signals the holder when a writer arrives. The default, SIGIO, would end the
        // process, whereas SIGURG is ignored.
        let acquired = call_fcntl(file, F_SETSIG, libc::SIGURG)
            .and_then(|()| call_fcntl(file, libc::F_SETLEASE, libc::F_RDLCK));
        let is_local = || {
            rustix::fs::fstatfs(file)
                .is_ok_and(|status| !NETWORK_FILE_SYSTEMS.contains(&(status.f_type as u32)))
        };
        match acquired {
            Ok(()) => Ok(Self(file)),
            Err(error) if error.kind() == ErrorKind::WouldBlock && is_local() => {
                Err(LeaseError::OpenForWriting)
            }
            Err(_) => Err(LeaseError::Unavailable),
        }
    }
}

impl Drop for ReadLease<'_> {
    /// Closing the file is not enough if a child process has inherited the descriptor.
    fn drop(&mut self) {
        let _ = call_fcntl(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

/// Calls `fcntl` on `file` with a `command` that takes an integer `argument`.
fn call_fcntl(file: &File, command: c_int, argument: c_int) -> io::Result<()> {
    // SAFETY: `file` keeps the descriptor open, and both commands take an integer argument.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Whether `path` has been modified, and not yet closed, since the first call for its inode.
pub(super) fn has_observed_writer(path: &Path) -> bool {
    static INOTIFY: LazyLock<Option<OwnedFd>> =
        LazyLock::new(|| inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok());
    static UNCLOSED_WATCHES: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

    let Some(descriptor) = &*INOTIFY else { return false };
    // An inode that is already watched keeps its watch descriptor.
    let watch = inotify::add_watch(descriptor, path, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE);
    let mut unclosed = UNCLOSED_WATCHES.lock();
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut events = inotify::Reader::new(descriptor, &mut buffer);
    while let Ok(event) = events.next() {
        if event.events().contains(ReadFlags::MODIFY) {
            unclosed.insert(event.wd());
        } else if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            // A lost close event would otherwise block its file indefinitely.
            unclosed.clear();
        } else {
            unclosed.remove(&event.wd());
        }
    }
    watch.is_ok_and(|watch| unclosed.contains(&watch))
}
