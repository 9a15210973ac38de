//! Validates configured URLs and network addresses.

/// An `https` URL, or an `http` URL on loopback, so that the network cannot read or forge traffic.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct SafeUrl(pub url::Url);

impl TryFrom<String> for SafeUrl {
    type Error = &'static str;

    /// Accepts an `https` URL, or an `http` URL whose host is loopback.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_safe = |url: &url::Url| match url.scheme() {
            "http" => url.host_str().is_some_and(is_loopback),
            scheme => scheme == "https",
        };
        let url = text.parse().ok().filter(is_safe);
        url.map(Self).ok_or("write an https:// URL, or an http:// one on loopback")
    }
}

/// Whether `address` is exactly `HOST:PORT`. It then holds no credentials, so logs may show it.
pub fn is_host_and_port(address: &str) -> bool {
    let is_host = |host: &str| !host.is_empty() && !host.contains(['@', '/', ' ']);
    address
        .rsplit_once(':')
        .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
}

/// Whether `host` is `localhost` or a loopback IP address, with or without brackets.
pub fn is_loopback(host: &str) -> bool {
    let ip = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
}
