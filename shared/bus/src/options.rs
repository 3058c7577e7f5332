//! The flags that say how to reach the bus, and how to be a member.

use std::{
    ops::{Bound::Included, RangeBounds},
    path::PathBuf,
    time::Duration,
};

use async_nats::ServerAddr;
use kubebus_protocol::Name;

use crate::Error;

/// How to reach NATS, and which cluster's bus to use.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Bus")]
#[group(id = "bus")]
#[non_exhaustive]
pub struct Options {
    /// NATS servers, separated by commas [default: $NATS_URL, else nats://127.0.0.1:4222]
    #[arg(long, env = "KUBEBUS_NATS_URL", hide_env_values = true, value_name = "URLS")]
    pub nats_url: Option<String>,
    /// Scopes every subject, stream and bucket, so that clusters can share one NATS
    #[arg(long, env = "KUBEBUS_CLUSTER", default_value = "default", value_name = "NAME")]
    pub cluster: Name,
    /// NATS user
    #[arg(long, env = "KUBEBUS_NATS_USER", requires = "nats_password_file", value_name = "NAME")]
    pub nats_user: Option<String>,
    /// File that holds the NATS user's password
    #[arg(long, env = "KUBEBUS_NATS_PASSWORD_FILE", requires = "nats_user", value_name = "FILE")]
    pub nats_password_file: Option<PathBuf>,
    /// File that holds an NKey seed
    #[arg(long, env = "KUBEBUS_NATS_NKEY_FILE", value_name = "FILE")]
    pub nats_nkey_file: Option<PathBuf>,
    /// NATS credentials file (JWT and seed)
    #[arg(long, env = "KUBEBUS_NATS_CREDS_FILE", value_name = "FILE")]
    pub nats_creds_file: Option<PathBuf>,
    /// Require TLS, and trust the certificate authorities in this PEM file
    #[arg(long, env = "KUBEBUS_NATS_CA_FILE", value_name = "FILE")]
    pub nats_ca_file: Option<PathBuf>,
    /// Client certificate for NATS, in PEM
    #[arg(long, env = "KUBEBUS_NATS_CERT_FILE", requires = "nats_key_file", value_name = "FILE")]
    pub nats_cert_file: Option<PathBuf>,
    /// Key of the client certificate, in PEM
    #[arg(long, env = "KUBEBUS_NATS_KEY_FILE", requires = "nats_cert_file", value_name = "FILE")]
    pub nats_key_file: Option<PathBuf>,
    /// Require TLS, and begin with it, for a server that has handshake_first
    #[arg(long, env = "KUBEBUS_NATS_TLS_FIRST")]
    pub nats_tls_first: bool,
    /// The JetStream domain to use, such as the hub's when connected to a leaf node [default: the server's own]
    #[arg(long, env = "KUBEBUS_NATS_DOMAIN", value_parser = domain, value_name = "NAME")]
    pub nats_domain: Option<String>,
    /// The size of each new feed and bucket, in MiB, on an account that requires streams to have one
    #[arg(long, env = "KUBEBUS_NATS_STREAM_MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub nats_stream_mib: u32,
    /// Copies of each stream that a watcher or writer creates [default: 3 on a NATS cluster, else 1]
    #[arg(long, env = "KUBEBUS_NATS_REPLICAS", value_parser = clap::value_parser!(u8).range(1..=5), value_name = "N")]
    pub nats_replicas: Option<u8>,
}

fn domain(text: &str) -> Result<String, &'static str> {
    let is_token = !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || ".*>".contains(c));
    if is_token { Ok(text.into()) } else { Err("expected the domain's name alone, such as hub") }
}

impl Options {
    /// The URLs given by flag or variable, if any.
    pub fn given_url(&self) -> Option<String> {
        self.nats_url.clone().or_else(|| std::env::var("NATS_URL").ok()).filter(|url| !url.is_empty())
    }

    pub(crate) fn servers(&self) -> Result<Vec<ServerAddr>, Error> {
        let urls = self.given_url().unwrap_or_else(|| "nats://127.0.0.1:4222".into());
        // The URL is not repeated in the error, as it may hold a password.
        let invalid = |_| {
            Error::Config(
                "invalid --nats-url or NATS_URL: expected nats://host:port or tls://host:port, or a ws:// or wss:// URL".into(),
            )
        };
        urls.split(',').map(|url| url.trim().parse().map_err(invalid)).collect()
    }
}

/// How a process stays a member.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Bus")]
#[group(id = "member")]
#[non_exhaustive]
pub struct MemberOptions {
    /// How long a silent replica keeps its claims; it renews five times as often
    #[arg(long, env = "KUBEBUS_MEMBER_TIMEOUT", default_value = "2500ms", value_parser = duration_within("500ms"..="5m"), value_name = "DURATION")]
    pub member_timeout: Duration,
}

impl MemberOptions {
    /// Options with the given timeout.
    pub fn with_timeout(member_timeout: Duration) -> Self {
        Self { member_timeout }
    }
}

/// The `value_parser` of a duration flag. Its range is written as users write durations: `"1s"..="5m"`,
/// `"5s"..` or `..="24h"`.
pub fn duration_within(
    range: impl RangeBounds<&'static str> + Clone,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let given =
            humantime::parse_duration(text).map_err(|error| format!("{error}; write it as 15s or 10m"))?;
        let bounds = [range.start_bound(), range.end_bound()];
        let [least, most] =
            bounds.map(|bound| bound.map(|text| humantime::parse_duration(text).unwrap_or_default()));
        match bounds {
            _ if (least, most).contains(&given) => Ok(given),
            [Included(least), Included(most)] => Err(format!("it must be between {least} and {most}")),
            [Included(least), _] => Err(format!("it must be at least {least}")),
            [_, Included(most)] => Err(format!("it must be at most {most}")),
            _ => Err("it is out of range".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_outside_its_range_is_refused_with_that_range() {
        let parse = duration_within("500ms"..="5m");
        assert_eq!([parse("500ms"), parse("5m")], [500, 300_000].map(|ms| Ok(Duration::from_millis(ms))));
        assert_eq!(parse("301s").unwrap_err(), "it must be between 500ms and 5m");
        assert_eq!(duration_within("5s"..)("4s").unwrap_err(), "it must be at least 5s");
        assert_eq!(duration_within(..="24h")("2d").unwrap_err(), "it must be at most 24h");
        assert!(parse("15").unwrap_err().ends_with("write it as 15s or 10m"));
    }
}
