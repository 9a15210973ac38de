fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Macros embed these directories, and cargo would not notice a new file in one.
    for embedded in ["proto", "migrations", "adapters/shipped", "adapters/templates"] {
        println!("cargo::rerun-if-changed={embedded}");
    }
    tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::api::codec::Codec")
        .btree_map(".")
        .compile_fds(protox::compile(["transaction.proto"], ["proto"])?)?;
    Ok(())
}
