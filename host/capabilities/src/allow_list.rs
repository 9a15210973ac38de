//! The allow-list: which URLs and addresses a participant may reach. It does no I/O.

use std::{net::IpAddr, str::FromStr, sync::LazyLock};

use ipnet::IpNet;
use url::{Host, Url};

/// Everything in IANA's special-purpose registries that is not globally
/// reachable, multicast, and the prefixes that tunnel to an IPv4 address.
static NON_PUBLIC_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
     192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
     224.0.0.0/3 ::/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1"
        .split_whitespace()
        .map(|range| range.parse().expect("a well-formed range"))
        .collect()
});

/// One entry of a participant's `allow` list.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
enum AllowRule {
    /// A scheme, host and port, and everything at or below the path.
    Url(Url),
    /// Private addresses that wildcards may resolve to.
    Range(IpNet),
}

/// A participant's `allow` list. A URL that no rule matches is denied.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub struct AllowList(Vec<AllowRule>);

/// How a URL matched a rule, which determines the addresses that its host may resolve to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MatchKind {
    /// Only addresses that pass [`AllowList::is_wildcard_address_allowed`].
    Wildcard,
    /// Any address.
    Exact,
}

impl FromStr for AllowRule {
    type Err = String;

    /// Parses a CIDR range, or an HTTP(S) URL whose host may be `*` or start with `*.`.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(range) = text.parse() {
            return Ok(Self::Range(range));
        }
        let url = parse_http_url(text).map_err(|error| {
            format!(
                "{error}; write `https://host[:port][/path]`, `https://*.domain` or `10.0.0.0/8`"
            )
        })?;
        let host = url.host_str().unwrap_or_default();
        if host != "*" && host.strip_prefix("*.").unwrap_or(host).contains('*') {
            return Err(
                "`*` may replace only a whole host or its leading labels: `*.example.com`".into()
            );
        }
        if url.query().is_some() || url.fragment().is_some() || url.path().contains('*') {
            return Err("remove the `?`, `#` or `*`: a path already grants all its subpaths".into());
        }
        Ok(Self::Url(url))
    }
}

impl TryFrom<String> for AllowRule {
    type Error = String;

    /// Parses `text` as a CIDR range or URL pattern, as `from_str` does.
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Parses `text` as an `http` or `https` URL without credentials.
fn parse_http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).map_err(|error| format!("the address is not a URL: {error}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the address is not an http or https URL".into());
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a URL may not contain a user name or password".into());
    }
    Ok(url)
}

impl AllowList {
    /// Whether the list has no rules, and so denies every URL.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Checks the URL `text` against the list. Returns its normalized form, which is the form to
    /// send, and its strongest match. `participant` is used in the error message.
    pub(crate) fn check_url(
        &self,
        text: &str,
        participant: &str,
    ) -> Result<(Url, MatchKind), String> {
        let url = parse_http_url(text)?;
        match self.0.iter().filter_map(|rule| self.match_rule(rule, &url)).max() {
            Some(match_kind) => Ok((url, match_kind)),
            None => Err(format!(
                "{}{} is not granted; add it to participants.{participant}.allow",
                url.origin().ascii_serialization(),
                url.path()
            )),
        }
    }

    /// Whether a wildcard rule may connect to `address`: it is public, or in a granted range.
    pub(crate) fn is_wildcard_address_allowed(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        !NON_PUBLIC_RANGES.iter().any(|range| range.contains(&address))
            || self
                .0
                .iter()
                .any(|rule| matches!(rule, AllowRule::Range(range) if range.contains(&address)))
    }

    /// Returns how `rule` matches `url`, or `None` if it does not.
    fn match_rule(&self, rule: &AllowRule, url: &Url) -> Option<MatchKind> {
        let AllowRule::Url(granted) = rule else { return None };
        let has_same_scheme_and_port =
            granted.scheme() == url.scheme() && granted.port() == url.port();
        if !has_same_scheme_and_port || !is_within_path(url.path(), granted.path()) {
            return None;
        }
        let Some(suffix) = granted.host_str()?.strip_prefix('*') else {
            return (granted.host() == url.host()).then_some(MatchKind::Exact);
        };
        // An IP literal bypasses the resolver and its filter, so it is checked here.
        let is_match = match url.host()? {
            Host::Domain(name) => name.len() > suffix.len() && name.ends_with(suffix),
            Host::Ipv4(address) => {
                suffix.is_empty() && self.is_wildcard_address_allowed(address.into())
            }
            Host::Ipv6(address) => {
                suffix.is_empty() && self.is_wildcard_address_allowed(address.into())
            }
        };
        is_match.then_some(MatchKind::Wildcard)
    }
}

/// Whether `path` equals `granted` or is a subpath of it, with no encoded `..` segment.
fn is_within_path(path: &str, granted: &str) -> bool {
    let granted = granted.trim_end_matches('/');
    granted.is_empty()
        || path.strip_prefix(granted).is_some_and(|rest| {
            // Some servers decode `%2F`, or drop `;x`, before they act on a `..`.
            let decoded = percent_encoding::percent_decode_str(rest).decode_utf8_lossy();
            (rest.is_empty() || rest.starts_with('/'))
                && !decoded.split(['/', '\\', ';']).any(|segment| segment == "..")
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Matches `url` against the space-separated rules in `granted`. `None` means denied.
    fn match_url(granted: &str, url: &str) -> Option<MatchKind> {
        let list = AllowList(granted.split(' ').map(|entry| entry.parse().unwrap()).collect());
        list.check_url(url, "bank").ok().map(|(_, match_kind)| match_kind)
    }

    #[test]
    fn exact_rule_matches_one_scheme_host_and_port() {
        let granted = "https://pay.example.com";
        for url in ["https://pay.example.com/a?b", "https://PAY.example.com:443"] {
            assert_eq!(match_url(granted, url), Some(MatchKind::Exact), "{url}");
        }
        for url in [
            "http://pay.example.com",
            "https://pay.example.com:8443",
            "https://pay.example.com.evil.test",
            "https://pay.example.com@evil.test",
            "https://evil.test\\@pay.example.com",
            "https://evil.test#pay.example.com",
            "https://user@pay.example.com",
            "https://sub.pay.example.com",
            "file:///pay.example.com",
        ] {
            assert_eq!(match_url(granted, url), None, "{url}");
        }
    }

    #[test]
    fn path_rule_rejects_path_traversal() {
        let is_allowed =
            |path| match_url("http://h.test/api/", &format!("http://h.test{path}")).is_some();
        assert!(is_allowed("/api") && is_allowed("/api/v1/a%2Fb") && is_allowed("/x/../api/y"));
        for path in
            ["/apis", "/api/../x", "/api/%2e%2e/x", "/api/..%2fx", "/api/..;/x", "/api/..%5Cx"]
        {
            assert!(!is_allowed(path), "{path}");
        }
    }

    #[test]
    fn wildcard_rule_matches_only_whole_labels() {
        let match_wildcard = |url| match_url("https://*.example.com", url);
        assert_eq!(match_wildcard("https://a.b.example.com"), Some(MatchKind::Wildcard));
        assert_eq!(
            (match_wildcard("https://example.com"), match_wildcard("https://badexample.com")),
            (None, None)
        );
    }

    #[test]
    fn wildcard_rule_matches_private_addresses_only_in_a_granted_range() {
        for host in [
            "127.0.0.1",
            "2130706433",
            "0x7f.1",
            "0.0.0.0",
            "10.1.2.3",
            "172.31.0.1",
            "192.168.1.1",
            "169.254.1.1",
            "100.64.0.1",
            "[::1]",
            "[::ffff:10.0.0.1]",
            "[fe80::1]",
            "[fd00::1]",
            "[64:ff9b::a00:1]",
            "[2002:a00:1::]",
        ] {
            assert_eq!(match_url("http://*", &format!("http://{host}/")), None, "{host}");
        }
        assert!(match_url("http://*", "http://93.184.216.34").is_some());
        assert!(match_url("http://*", "http://[2606:2800::1]").is_some());
        assert!(match_url("http://* 10.0.0.0/8", "http://10.1.2.3").is_some());
        assert_eq!(match_url("10.0.0.0/8", "http://10.1.2.3"), None);
    }

    #[test]
    fn ambiguous_rules_fail_to_parse() {
        for entry in
            ["example.com", "https://a*.com", "https://h/*", "https://h/?q", "https://u:p@h"]
        {
            assert!(entry.parse::<AllowRule>().is_err(), "{entry}");
        }
    }
}
