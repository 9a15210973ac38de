//! Tests TLS on the API port.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::harness::*;

/// Generates a self-signed certificate authority.
fn generate_authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Returns the PEM of a certificate for 127.0.0.1 signed by `issuer`, followed by its key.
fn issue_certificate(issuer: &CertifiedIssuer<KeyPair>) -> String {
    let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    let key = KeyPair::generate().unwrap();
    params.signed_by(&key, issuer).unwrap().pem() + &key.serialize_pem()
}

#[tokio::test]
async fn plain_text_on_non_loopback_address_requires_proxy_flag() {
    let directory = TestDirectory::new("");
    directory
        .run_command_line("serve --listen 0.0.0.0:0")
        .await
        .assert_exit(1, &["plain text", "--proxy-ends-tls"]);
    assert!(!directory.path("assent-data/assent.db").exists());
}

#[tokio::test]
async fn server_requires_tls_1_3_verifies_clients_and_reloads_certificate() {
    let [first_authority, second_authority, client_authority] =
        [0; 3].map(|_| generate_authority());
    let directory = TestDirectory::new(
        "server.tls = { certificate = 'tls.pem', key = 'tls.pem', ca = 'clients.pem' }",
    );
    let files = [
        ("tls.pem", issue_certificate(&first_authority)),
        ("first.pem", first_authority.pem()),
        ("second.pem", second_authority.pem()),
        ("clients.pem", client_authority.pem()),
        ("me.pem", issue_certificate(&client_authority)),
        ("untrusted.pem", issue_certificate(&first_authority)),
    ];
    files.iter().for_each(|(name, pem)| directory.write_file(name, pem));
    let server = directory.start_server().await;
    let list_transactions = async |tls_flags: &str| {
        server.directory.run_command_line(&format!("tx list {tls_flags}")).await
    };
    list_transactions("--ca first.pem --client-certificate me.pem")
        .await
        .assert_exit(0, &["STATE"]);
    list_transactions("--ca first.pem").await.assert_exit(1, &["present a client certificate"]);
    list_transactions("--ca first.pem --client-certificate untrusted.pem")
        .await
        .assert_exit(1, &["no answer"]);
    list_transactions("--ca second.pem --client-certificate me.pem")
        .await
        .assert_exit(1, &["invalid peer certificate"]);

    let probe_readiness = async |max_version| {
        let roots = [reqwest::Certificate::from_pem(first_authority.pem().as_bytes()).unwrap()];
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only(roots)
            .tls_version_max(max_version);
        client
            .build()
            .unwrap()
            .get(server.address() + "/ready")
            .send()
            .await
            .map(|response| response.status())
    };
    assert_eq!(probe_readiness(reqwest::tls::Version::TLS_1_3).await.unwrap(), 200);
    assert!(probe_readiness(reqwest::tls::Version::TLS_1_2).await.is_err());

    server.directory.write_file("tls.pem", "half written");
    wait_until("the invalid certificate is logged", async || {
        server.directory.read_log().contains("CERTIFICATE_REFUSED")
    })
    .await;
    list_transactions("--ca first.pem --client-certificate me.pem").await.assert_exit(0, &[]);
    server.directory.write_file("tls.pem", issue_certificate(&second_authority));
    wait_until("the server presents the new certificate", async || {
        list_transactions("--ca second.pem --client-certificate me.pem").await.code == Some(0)
    })
    .await;
}
