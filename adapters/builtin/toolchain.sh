# shellcheck shell=bash
# Sourced by ../build and ../ci-rust. Puts the pinned Rust first on PATH, and
# installs it from conda-forge if it is missing.

# The newest that conda-forge has with a standard library for WebAssembly.
rust_version=1.96.0
tools=${ASSENT_TOOLS:-$HOME/.cache/assent}
toolchain=$tools/rust-wasm

toolchain_is_complete() {
    [[ -d $toolchain/lib/rustlib/wasm32-unknown-unknown && -d $toolchain/lib/rustlib/src/rust ]] &&
        [[ $("$toolchain/bin/rustc" --version) == "rustc $rust_version "* ]]
}

if ! toolchain_is_complete; then
    if ! command -v micromamba >/dev/null; then
        echo "error: micromamba is needed to install Rust $rust_version into $toolchain" >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$toolchain" --override-channels -c conda-forge \
        "rust=$rust_version" "rust-src=$rust_version" \
        "rust-std-wasm32-unknown-unknown=$rust_version"
fi

export PATH=$toolchain/bin:$PATH
export CARGO_TARGET_DIR=$tools/guest-target
# The caller's choices for the host's build must not reach the guests' bytes.
unset RUSTC RUSTFLAGS CARGO_ENCODED_RUSTFLAGS CARGO_INCREMENTAL "${!CARGO_PROFILE_@}"
