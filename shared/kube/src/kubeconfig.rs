//! Which cluster to call, as whom and through which proxy, chosen as kubectl would.

use std::{error::Error, fs, net::IpAddr};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use kube::{
    Config,
    client::AuthError,
    config::{Kubeconfig, KubeconfigError},
};
use serde_json::{Value, json};
use tower::BoxError;

use crate::Options;

/// What a kubeconfig, or the pod's ServiceAccount, says now.
pub(crate) struct Settings {
    pub config: Config,
    pub proxy: Option<Intercept>,
    /// The context that was used. A ServiceAccount has none.
    pub context: Option<String>,
}

impl Settings {
    pub fn load(options: &Options) -> Result<Self, BoxError> {
        let mut settings = match Self::from_kubeconfig(options) {
            // A broken KUBECONFIG must not fall back to the pod's ServiceAccount, which may be another cluster's.
            Err(error) if !options.names_a_cluster() => {
                let mut config = Config::incluster()
                    .map_err(|pod| format!("{}, and this is not a pod ({pod})", without_secrets(&*error)))?;
                // The API server is near, so compressing would only cost it CPU.
                config.disable_compression = true;
                return Ok(Self { config, proxy: None, context: None });
            }
            settings => settings?,
        };
        // kube would send the file's last newline as a part of the token.
        let user = &mut settings.config.auth_info;
        if let Some(path) = user.token_file.take() {
            match token_in(&path) {
                Ok(token) => user.token = Some(token.into()),
                Err(error) if user.token.is_none() => {
                    return Err(format!("cannot use the tokenFile {path}: {error}").into());
                }
                Err(_) => {}
            }
        }
        Ok(settings)
    }

    fn from_kubeconfig(options: &Options) -> Result<Self, BoxError> {
        let mut file = options.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
        file.current_context = options.context.clone().or(file.current_context);
        let context = file.current_context.clone();
        let proxy_url = proxy_url(&file);
        let mut config = Config::try_from(file)?;
        config.disable_compression |= is_loopback(&config.cluster_url);
        let proxy = proxy(&config.cluster_url, proxy_url, |name| std::env::var(name).ok())?;
        Ok(Self { config, proxy, context })
    }

    /// Whom the kubeconfig itself impersonates, or null.
    pub fn impersonation(&self) -> Value {
        let user = &self.config.auth_info;
        let parts = [
            json!(user.impersonate),
            json!(user.impersonate_uid),
            json!(user.impersonate_groups),
            json!(user.impersonate_user_extra),
        ];
        let is_given = |part: &Value| ![Value::Null, json!(""), json!([]), json!({})].contains(part);
        if parts.iter().any(is_given) { json!(parts) } else { Value::Null }
    }

    /// A hash that changes when a credential or the certificate authority does.
    pub fn credentials(&self) -> u64 {
        let user = &self.config.auth_info;
        let files = [&user.client_certificate, &user.client_key].map(|path| fs::read(path.as_ref()?).ok());
        // A map of `Value` is sorted, which the maps in `user` are not.
        let user = serde_json::to_value(user).unwrap_or_default().to_string();
        let authority = self.config.root_cert.as_ref().filter(|_| self.config.root_cert_file.is_none());
        kubebus_bus::hash((user, files, authority))
    }
}

fn token_in(path: &str) -> Result<String, BoxError> {
    let text = fs::read_to_string(path)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || token.contains(char::is_control) {
        return Err("it must hold one line, the token".into());
    }
    Ok(token.into())
}

/// An error's text. kube's own would quote the lines around a mistake, or all that a plugin printed.
pub(crate) fn without_secrets(error: &(dyn Error + 'static)) -> String {
    let mut causes = std::iter::successors(Some(error), |error| (*error).source());
    let safe = causes.find_map(|cause| match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(KubeconfigError::Parse(mistake)), _) => {
            let line = mistake.location().map(|at| format!(" at line {}", at.line()));
            Some(format!("it has a mistake{}", line.unwrap_or_default()))
        }
        (_, Some(AuthError::AuthExecParse(_))) => {
            Some("its credential plugin printed no ExecCredential".into())
        }
        (_, Some(AuthError::AuthExecRun { cmd, out })) => {
            let said = String::from_iter(String::from_utf8_lossy(&out.stderr).trim().chars().take(300));
            Some(format!("its credential plugin {cmd} failed ({}) {said}", out.status))
        }
        _ => None,
    });
    safe.unwrap_or_else(|| error.to_string())
}

fn proxy_url(file: &Kubeconfig) -> Option<String> {
    let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// The proxy for `server`. A `proxy-url` always applies, and the variables never apply to loopback.
fn proxy(
    server: &Uri,
    proxy_url: Option<String>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, String> {
    let variable = |name: &str| {
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        set(name).or_else(|| set(&name.to_lowercase()))
    };
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let (source, url, exempt) = match (proxy_url, variable(name)) {
        (Some(url), _) => ("proxy-url", url, String::new()),
        (None, Some(url)) if !is_loopback(server) => {
            (name, url, hosts_at_port(&variable("NO_PROXY").unwrap_or_default(), server))
        }
        _ => return Ok(None),
    };
    let through = |url: &str, exempt: &str| Matcher::builder().all(url).no(exempt).build().intercept(server);
    let is_exempt = exempt.trim() == "*" || through("http://any", &exempt).is_none();
    let usable = |proxy: &Intercept| !matches!(proxy.uri().scheme_str(), Some("socks4" | "socks4a"));
    match through(&url, "").filter(usable) {
        _ if is_exempt => Ok(None),
        // The URL is not repeated, as it may hold a password.
        None => Err(format!("{source} is not an http://, https:// or socks5:// URL")),
        proxy => Ok(proxy),
    }
}

/// `NO_PROXY` without the server's port, which the matcher would take for a part of the host.
fn hosts_at_port(no_proxy: &str, server: &Uri) -> String {
    let usual = if server.scheme_str() == Some("http") { 80 } else { 443 };
    let port = format!(":{}", server.port_u16().unwrap_or(usual));
    let hosts = no_proxy.split(',').map(str::trim).map(|entry| match entry.strip_suffix(&port) {
        Some(host) if entry.parse::<IpAddr>().is_err() => host.trim_matches(['[', ']']),
        _ => entry,
    });
    Vec::from_iter(hosts).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, proxy_url: Option<&str>, variables: &[(&str, &str)]) -> Result<String, String> {
        let variable = |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        let proxy = proxy(&server.parse().unwrap(), proxy_url.map(String::from), variable)?;
        Ok(proxy.map_or("direct".into(), |proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_covers_subdomains_and_ranges_and_loopback_is_never_proxied() {
        for (server, exempt, expected) in [
            ("https://api.example.com", "", "http://proxy:3128/"),
            ("https://api.example.com", "other.example.com", "http://proxy:3128/"),
            ("https://api.example.com", "example.com", "direct"),
            ("https://api.example.com:6443", "a, .example.com,", "direct"),
            ("https://10.1.2.3:6443", "10.0.0.0/8", "direct"),
            ("https://10.1.2.3:6443", "*", "direct"),
            ("https://10.1.2.3:6443", "a, 10.1.2.3:6443", "direct"),
            ("https://10.1.2.3:6443", "10.1.2.3:443", "http://proxy:3128/"),
            ("https://api.example.com", "example.com:443", "direct"),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", "direct"),
            ("https://[fd00::1:443]", "fd00::1:443", "direct"),
            ("https://127.0.0.1:6443", "", "direct"),
            ("https://[::1]:6443", "", "direct"),
            ("http://api.example.com", "", "direct"),
        ] {
            let variables = [("HTTPS_PROXY", ""), ("https_proxy", "proxy:3128"), ("NO_PROXY", exempt)];
            assert_eq!(chosen(server, None, &variables).unwrap(), expected, "{server} {exempt}");
        }
    }

    #[test]
    fn a_proxy_url_outranks_the_variables() {
        let variables = [("HTTPS_PROXY", "http://other"), ("NO_PROXY", "*")];
        let proxy = chosen("https://127.0.0.1", Some("socks5://me:word@proxy:1080"), &variables);
        assert_eq!(proxy.unwrap(), "socks5://proxy:1080/");
    }

    #[test]
    fn an_unusable_proxy_is_refused_and_not_passed_by() {
        let error = chosen("https://api", Some("ftp://me:word@proxy"), &[]).unwrap_err();
        assert_eq!(error, "proxy-url is not an http://, https:// or socks5:// URL");
    }
}
