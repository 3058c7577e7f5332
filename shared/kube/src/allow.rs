//! Which kinds may reach the bus.

use std::str::FromStr;

use kubebus_protocol::{Feed, Refusal, feed::kind_name, refusal};

/// Patterns such as `Pod`, `Deployment.apps`, `*.apps` and `*`. No wildcard covers `Secret`.
#[derive(Clone, Debug)]
pub struct AllowList(Vec<String>);

impl FromStr for AllowList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let patterns = text.split(',').map(str::trim).filter(|pattern| !pattern.is_empty()).map(|pattern| {
            let (kind, group) = pattern.split_once('.').unwrap_or((pattern, ""));
            let named = if kind == "*" { "Any" } else { kind };
            if named.starts_with(|c: char| c.is_ascii_uppercase())
                && Feed::preferred(group, named).validate().is_ok()
            {
                Ok(kind_name(group, kind))
            } else {
                Err(format!("{pattern:?} is not a kind: write it as Pod, Deployment.apps, *.apps or *"))
            }
        });
        patterns.collect::<Result<_, _>>().map(Self)
    }
}

impl AllowList {
    /// Refuses a kind that is not allowed, saying how to allow it.
    pub fn check(&self, group: &str, kind: &str) -> Result<(), Refusal> {
        let name = kind_name(group, kind);
        let covers = |pattern: &String| pattern == "*" || pattern.strip_prefix("*.") == Some(group);
        if self.0.contains(&name) || (name != "Secret" && self.0.iter().any(covers)) {
            return Ok(());
        }
        Err(refusal!(NotAllowed, "{name} may not reach the bus; to allow it, add it to --allow-kinds"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(list: &str) -> Vec<&'static str> {
        let list: AllowList = list.parse().unwrap();
        let kinds = [("", "Pod"), ("", "Secret"), ("apps", "Deployment")];
        kinds
            .into_iter()
            .filter(|(group, kind)| list.check(group, kind).is_ok())
            .map(|(_, kind)| kind)
            .collect()
    }

    #[test]
    fn only_its_own_name_allows_secrets() {
        assert_eq!(allowed("*"), ["Pod", "Deployment"]);
        assert_eq!(allowed("*."), ["Pod", "Deployment"]);
        assert_eq!(allowed("*, Secret"), ["Pod", "Secret", "Deployment"]);
    }

    #[test]
    fn a_kind_is_named_with_its_group() {
        assert_eq!(allowed("*.apps"), ["Deployment"]);
        assert_eq!(allowed("Pod,Deployment"), ["Pod"]);
        assert!("pods".parse::<AllowList>().is_err());
        assert!("apps/Deployment".parse::<AllowList>().is_err());
    }
}
