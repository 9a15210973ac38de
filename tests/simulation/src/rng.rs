//! Derives all randomness of a simulation run, including the host's own, from one seed.

use std::{
    cell::{Cell, RefCell},
    ffi::{c_long, c_uint},
    ops::Range,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};

thread_local! {
    static SEED: Cell<Option<u64>> = const { Cell::new(None) };
    static RNG: RefCell<StdRng> = RefCell::new(StdRng::seed_from_u64(SEED.get().unwrap()));
}

/// Seeds this thread's generator with `value`. Call it before any random number is drawn.
pub fn set_seed(value: u64) {
    SEED.set(Some(value));
}

/// Returns `true` with `probability`.
pub fn random_bool(probability: f64) -> bool {
    RNG.with_borrow_mut(|rng| rng.random_bool(probability))
}

/// A uniformly distributed number in `range`.
pub fn random_number(range: Range<usize>) -> usize {
    RNG.with_borrow_mut(|rng| rng.random_range(range))
}

/// A duration whose milliseconds are uniformly distributed in `range`.
pub fn random_millis(range: Range<usize>) -> Duration {
    Duration::from_millis(random_number(range) as u64)
}

/// A random element of `choices`, which must not be empty.
pub fn choose_random<T: Clone>(choices: &[T]) -> T {
    choices[random_number(0..choices.len())].clone()
}

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

const SYS_GETRANDOM: c_long = if cfg!(target_arch = "x86_64") { 318 } else { 278 };

/// Overrides libc's `getrandom`, from which hash tables and `rand` get their seeds.
///
/// It keeps no state, because some libraries call it only on the first thread that uses them.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, flags: c_uint) -> isize {
    let Some(seed) = SEED.get().filter(|_| length > 0) else {
        // SAFETY: this is what libc's does.
        return unsafe { syscall(SYS_GETRANDOM, buffer, length, flags) as isize };
    };
    let mut source = StdRng::seed_from_u64(!seed);
    // SAFETY: the caller gives `length` bytes to write.
    (0..length).for_each(|index| unsafe { buffer.add(index).write(source.random()) });
    length as isize
}
