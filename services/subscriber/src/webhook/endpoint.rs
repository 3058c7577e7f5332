//! One post to the webhook. Its URL and its headers may be secrets, so no message repeats them.

use std::{
    error::Error as _,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use kubebus_bus::Error;
use kubebus_protocol::{header::TRACEPARENT, names::sha256_hex};
use reqwest::{
    Certificate, Client, Url,
    header::{
        CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER, TRANSFER_ENCODING,
    },
    redirect::Policy,
};
use strum::IntoStaticStr;

use crate::event;

const CONNECT_TIME: Duration = Duration::from_secs(5);
const POST_TIME: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, clap::Args)]
#[group(id = "subscription-webhook")]
pub(crate) struct Options {
    /// Post each event to this URL, until it answers with a 2xx status
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_WEBHOOK", hide_env_values = true, value_name = "URL")]
    webhook: Option<String>,
    /// File of headers for the webhook, one `Name: value` on each line; it is read for each post
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_WEBHOOK_HEADERS_FILE", requires = "webhook", value_name = "FILE")]
    webhook_headers_file: Option<PathBuf>,
    /// Trust the certificate authorities in this PEM file for the webhook, in place of the system's
    #[arg(long, env = "KUBEBUS_SUBSCRIBE_WEBHOOK_CA_FILE", requires = "webhook", value_name = "FILE")]
    webhook_ca_file: Option<PathBuf>,
}

impl Options {
    fn url(&self) -> Result<Option<Url>, Error> {
        let invalid = |why: &dyn std::fmt::Display| {
            Error::Config(format!(
                "invalid --webhook: {why}; expected a URL such as https://example.com/events"
            ))
        };
        let Some(text) = &self.webhook else { return Ok(None) };
        match Url::parse(text).map_err(|error| invalid(&error))? {
            url if ["http", "https"].contains(&url.scheme()) => Ok(Some(url)),
            _ => Err(invalid(&"it does not begin with http:// or https://")),
        }
    }

    /// What tells this webhook from another, without giving it away; empty if there is none.
    pub fn described(&self) -> String {
        let describe = |url: Url| {
            format!("{} #{:.4}", url.origin().ascii_serialization(), sha256_hex(url.as_str().as_bytes()))
        };
        self.url().ok().flatten().map(describe).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Kind {
    /// This replica could not send the request.
    Unreachable,
    /// The webhook did not answer in time, or says that it is down or busy.
    Unavailable,
    /// It answered with any other status that is not 2xx.
    Rejected,
}

pub(super) struct Failure {
    pub kind: Kind,
    pub why: String,
    pub retry_after: Duration,
}

impl Failure {
    fn new(kind: Kind, why: String) -> Self {
        Self { kind, why, retry_after: Duration::ZERO }
    }
}

pub(crate) struct Endpoint {
    client: Client,
    url: Url,
    headers_file: Option<PathBuf>,
}

impl Endpoint {
    /// Gives `None` without `--webhook`, and fails if a flag or a file is unusable now.
    pub fn new(options: &Options) -> Result<Option<Self>, Error> {
        let Some(url) = options.url()? else { return Ok(None) };
        // A redirect would take the headers, and the cluster's objects, to a host that nobody chose.
        let mut client = Client::builder()
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIME)
            .timeout(POST_TIME)
            .user_agent(concat!("kubebus/", env!("CARGO_PKG_VERSION")));
        if let Some(file) = &options.webhook_ca_file {
            let authorities = Certificate::from_pem_bundle(read(file).map_err(Error::Config)?.as_bytes());
            let authorities = authorities.ok().filter(|found| !found.is_empty());
            let problem = || Error::Config(format!("{} has no certificate in PEM", file.display()));
            client = client.tls_certs_only(authorities.ok_or_else(problem)?);
        }
        let client = client
            .build()
            .map_err(|error| Error::Config(format!("cannot set up the webhook: {}", cause(error))))?;
        let endpoint = Self { client, url, headers_file: options.webhook_headers_file.clone() };
        endpoint.headers().map_err(Error::Config)?;
        Ok(Some(endpoint))
    }

    fn headers(&self) -> Result<HeaderMap, String> {
        let Some(file) = &self.headers_file else { return Ok(HeaderMap::new()) };
        parse_headers(&read(file)?).map_err(|why| format!("{}: {why}", file.display()))
    }

    pub(super) async fn post(&self, event: Bytes, traceparent: Option<&str>) -> Result<(), Failure> {
        let given = self.headers().map_err(|why| Failure::new(Kind::Unreachable, why))?;
        let mut request = self.client.post(self.url.clone()).header(CONTENT_TYPE, event::CONTENT_TYPE);
        if let Some(traceparent) = traceparent {
            request = request.header(TRACEPARENT, traceparent);
        }
        let response =
            request.headers(given).body(event).send().await.map_err(|error| match error.is_connect() {
                true => Failure::new(
                    Kind::Unreachable,
                    format!(
                        "cannot connect to {}: {}",
                        self.url.origin().ascii_serialization(),
                        cause(error)
                    ),
                ),
                false => Failure::new(Kind::Unavailable, cause(error)),
            })?;
        let status = response.status();
        let (kind, hint) = match status.as_u16() {
            200..=299 => return Ok(()),
            300..=399 => (Kind::Rejected, ", and redirects are not followed"),
            401 | 403 => (Kind::Rejected, "; check --webhook-headers-file"),
            408 | 429 | 502..=504 => (Kind::Unavailable, ""),
            _ => (Kind::Rejected, ""),
        };
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let retry_after = Duration::from_secs(seconds.unwrap_or(0)).min(MAX_RETRY_AFTER);
        Err(Failure { kind, why: format!("it answers {status}{hint}"), retry_after })
    }
}

/// The innermost cause, which is the one that says what to mend.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let innermost = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    innermost.map_or_else(|| error.to_string(), ToString::to_string)
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > MAX_FILE => Err(format!("{} is larger than 1 MiB", path.display())),
        Ok(_) => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

fn parse_headers(text: &str) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let lines = (1..).zip(text.lines().map(str::trim));
    for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        let header = line.split_once(':').filter(|_| line.is_ascii()).and_then(|(name, value)| {
            Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value.trim()).ok()?))
        });
        let (name, mut value) =
            header.ok_or(format!("line {number} is not a header; write it as `Name: value`, in ASCII"))?;
        if [CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
            return Err(format!("line {number} sets {name}, which depends on the event; leave it out"));
        }
        value.set_sensitive(true);
        headers.try_append(name, value).map_err(|_| "it has too many headers")?;
    }
    if headers.is_empty() { Err("it has no header; write one as `Name: value`".into()) } else { Ok(headers) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_headers_may_have_comments_blank_lines_and_any_line_ends() {
        let headers = parse_headers("# ours\r\n\r\n Authorization : Bearer a:b \r\nX-Team:\tshop").unwrap();
        assert_eq!([&headers["authorization"], &headers["x-team"]], ["Bearer a:b", "shop"]);
    }

    #[test]
    fn an_error_names_the_line_and_never_its_text() {
        for text in
            ["A: b\nsecret", "A: b\nBearer secret: x", "A: b\nB: secret\u{a0}x", "A: b\nContent-Length: 1"]
        {
            let error = parse_headers(text).unwrap_err();
            assert!(error.starts_with("line 2 ") && !error.contains("secret"), "{error}");
        }
        assert!(parse_headers("\n").is_err());
    }
}
