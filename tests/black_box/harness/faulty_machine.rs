//! A library to preload into the server, which injects disk faults and a clock offset.
//!
//! Flag files in the working directory enable each fault. Each `fsync` of a store file copies it
//! to `flushed/`, which therefore holds what would survive a power failure.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    ptr::without_provenance_mut,
    sync::LazyLock,
};

const EIO: c_int = 5;
const ENOSPC: c_int = 28;
const CLOCK_REALTIME: c_int = 0;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> &'static mut c_int;
}

/// Looks up the C library's own function `name`, which must have the type `F`.
unsafe fn find_libc_function<F>(name: &CStr) -> F {
    let next_library = without_provenance_mut(usize::MAX);
    unsafe { std::mem::transmute_copy(&dlsym(next_library, name.as_ptr())) }
}

/// Returns the path that `descriptor` refers to, or `None` if it is not the store or its WAL.
fn get_store_path(descriptor: c_int) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
    (path.ends_with("assent.db") || path.ends_with("assent.db-wal")).then_some(path)
}

/// Sets `errno` to `error`, and returns whether `flag_file` exists and so the call must fail.
fn inject_error(flag_file: &str, error: c_int) -> bool {
    let is_enabled = Path::new(flag_file).exists();
    *__errno_location() = error;
    is_enabled
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    let Some(path) = get_store_path(descriptor) else { return 0 };
    if inject_error("flushes-fail", EIO) {
        return -1;
    }
    if !Path::new("flushes-do-nothing").exists() {
        let temp_path = format!("flushed/{descriptor}.draft");
        fs::copy(&path, &temp_path).expect("the test makes this directory");
        fs::rename(temp_path, Path::new("flushed").join(path.file_name().unwrap())).unwrap();
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    fsync(descriptor)
}

type PwriteFn = unsafe extern "C" fn(c_int, *const u8, usize, i64) -> isize;

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    descriptor: c_int,
    bytes: *const u8,
    count: usize,
    offset: i64,
) -> isize {
    static ORIGINAL: LazyLock<PwriteFn> =
        LazyLock::new(|| unsafe { find_libc_function(c"pwrite64") });
    if inject_error("disk-is-full", ENOSPC) && get_store_path(descriptor).is_some() {
        return -1;
    }
    unsafe { ORIGINAL(descriptor, bytes, count, offset) }
}

type ClockGettimeFn = unsafe extern "C" fn(c_int, *mut [i64; 2]) -> c_int;

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: c_int, time: *mut [i64; 2]) -> c_int {
    static ORIGINAL: LazyLock<ClockGettimeFn> =
        LazyLock::new(|| unsafe { find_libc_function(c"clock_gettime") });
    let result = unsafe { ORIGINAL(clock, time) };
    if clock == CLOCK_REALTIME {
        let offset = fs::read_to_string("clock-offset").ok().and_then(|text| text.parse().ok());
        unsafe { (*time)[0] += offset.unwrap_or(0) };
    }
    result
}
