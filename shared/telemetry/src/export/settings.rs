//! What the variables ask for one signal. The exporter itself reads the endpoint, headers and compression.

use std::{path::PathBuf, time::Duration};

/// A variable's value. An empty one counts as not set.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[derive(Debug, PartialEq)]
pub(super) struct Settings {
    pub is_grpc: bool,
    /// Whether the endpoint may need TLS, as one with no scheme may.
    pub may_use_tls: bool,
    pub timeout: Duration,
    /// The authorities to trust, instead of the system's.
    pub authorities: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<[PathBuf; 2]>,
}

impl Settings {
    /// `None` if `signal` (`traces`, `metrics` or `logs`) is not to be exported.
    pub fn read(
        signal: &str,
        variable: impl Fn(&str) -> Option<String>,
        warnings: &mut Vec<String>,
    ) -> Option<Self> {
        let word = |value: String| value.trim().to_lowercase();
        let upper = signal.to_uppercase();
        let setting = |name: &str| {
            variable(&format!("OTEL_EXPORTER_OTLP_{upper}_{name}"))
                .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        if variable("OTEL_SDK_DISABLED").map(word).as_deref() == Some("true") {
            return None;
        }
        // Logs already go to standard error, from where most clusters collect them.
        let mut is_wanted = signal != "logs" && setting("ENDPOINT").is_some();
        if let Some(list) = variable(&format!("OTEL_{upper}_EXPORTER")).map(word) {
            let mut names = list.split(',').map(str::trim);
            is_wanted = names.clone().any(|name| name == "otlp");
            let always_on = [("metrics", "prometheus"), ("logs", "console")];
            let is_known = |name| ["otlp", "none"].contains(&name) || always_on.contains(&(signal, name));
            let unknown = names.find(|name| !is_known(*name));
            warnings.extend(unknown.map(|name| {
                format!("OTEL_{upper}_EXPORTER: there is no exporter {name:?}; use otlp or none")
            }));
        }
        if !is_wanted {
            return None;
        }
        let protocol = setting("PROTOCOL").map_or("http/protobuf".into(), word);
        if !["grpc", "http/protobuf"].contains(&protocol.as_str()) {
            warnings.push(format!(
                "OTEL_EXPORTER_OTLP_PROTOCOL: OTLP is sent as http/protobuf, because {protocol:?} is neither that nor grpc"
            ));
        }
        if let Some(other) = setting("COMPRESSION").map(word).filter(|name| name != "gzip" && name != "none")
        {
            warnings.push(format!("OTLP cannot be compressed with {other:?}; use gzip or none"));
        }
        let identity = ["CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| setting(name).map(PathBuf::from));
        if identity[0].is_some() != identity[1].is_some() {
            warnings.push("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY; one alone is ignored".into());
        }
        let [certificate, key] = identity;
        Some(Self {
            is_grpc: protocol == "grpc",
            may_use_tls: setting("ENDPOINT").is_some_and(|endpoint| !endpoint.starts_with("http://")),
            timeout: Duration::from_millis(
                setting("TIMEOUT").and_then(|ms| ms.parse().ok()).unwrap_or(10_000),
            ),
            authorities: setting("CERTIFICATE").map(PathBuf::from),
            identity: certificate.zip(key).map(Into::into),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:4318");

    /// The protocol of traces, metrics and logs, and the number of warnings.
    fn exported(variables: &[(&str, &str)]) -> ([&'static str; 3], usize) {
        let variable = |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.to_owned());
        let mut warnings = Vec::new();
        let protocols = ["traces", "metrics", "logs"].map(|signal| {
            let settings = Settings::read(signal, variable, &mut warnings);
            settings.map_or("", |settings| if settings.is_grpc { "grpc" } else { "http" })
        });
        (protocols, warnings.len())
    }

    #[test]
    fn an_endpoint_turns_on_traces_and_metrics_and_logs_must_be_asked_for() {
        assert_eq!(exported(&[]), (["", "", ""], 0));
        assert_eq!(exported(&[ENDPOINT]), (["http", "http", ""], 0));
        assert_eq!(exported(&[ENDPOINT, ("OTEL_LOGS_EXPORTER", "console, OTLP")]), (["http"; 3], 0));
        assert_eq!(exported(&[ENDPOINT, ("OTEL_SDK_DISABLED", "TRUE")]), (["", "", ""], 0));
    }

    #[test]
    fn another_exporter_turns_otlp_off() {
        assert_eq!(exported(&[ENDPOINT, ("OTEL_METRICS_EXPORTER", "prometheus")]), (["http", "", ""], 0));
        assert_eq!(exported(&[ENDPOINT, ("OTEL_TRACES_EXPORTER", "zipkin")]), (["", "http", ""], 1));
    }

    #[test]
    fn a_signals_own_protocol_outranks_the_common_one() {
        let grpc = ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
        assert_eq!(exported(&[ENDPOINT, grpc]), (["grpc", "grpc", ""], 0));
        let json = ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/json");
        assert_eq!(exported(&[ENDPOINT, grpc, json]), (["grpc", "http", ""], 1));
    }
}
