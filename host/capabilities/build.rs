fn main() {
    // `include_dir!` embeds this directory, and cargo would not notice a new file in it.
    println!("cargo::rerun-if-changed=shipped");
}
