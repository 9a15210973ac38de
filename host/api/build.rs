//! Generates the gRPC messages, services and descriptors from the `.proto` files.

use std::path::PathBuf;

const OPERATOR_PACKAGE: &str = ".assent.operator.v1";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_files(["transaction.proto", "operator.proto"])?;
    let output_directory = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        output_directory.join("descriptors.bin"),
        compiler.encode_file_descriptor_set(),
    )?;

    // The operator's messages are the JSON API's bodies too.
    let derive = "#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]";
    let mut generator = tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::grpc::codec::Codec")
        .btree_map(".")
        .type_attribute(OPERATOR_PACKAGE, format!("{derive} #[serde(default)]"));
    let files = compiler.file_descriptor_set();
    let operator = files.file.iter().filter(|file| file.name() == "operator.proto");
    for message in operator.flat_map(|file| &file.message_type) {
        let path = format!("{OPERATOR_PACKAGE}.{}", message.name());
        if path.ends_with("Request") {
            generator = generator.type_attribute(&path, "#[serde(deny_unknown_fields)]");
            for field in message.field.iter().filter(|field| !field.name().ends_with("_json")) {
                let nullable =
                    "#[serde(deserialize_with = \"assent_protocol::deserialize_nullable\")]
                                #[schemars(transform = crate::fields::allow_null)]";
                generator = generator.field_attribute(format!("{path}.{}", field.name()), nullable);
            }
        }
        for name in message.field.iter().filter_map(|field| field.name().strip_suffix("_json")) {
            let as_value = format!(
                "#[serde(rename = {name:?}, with = \"crate::json::raw_text\", skip_serializing_if = \"String::is_empty\")]
                 #[schemars(with = \"serde_json::Value\")]"
            );
            generator = generator.field_attribute(format!("{path}.{name}_json"), as_value);
        }
    }
    Ok(generator.compile_fds(files)?)
}
