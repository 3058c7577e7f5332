//! Naming objects on a command line, as for kubectl.

use kubebus_protocol::{Name, Target};

#[derive(Clone, Default, clap::Args)]
#[group(id = "scope")]
pub struct Scope {
    /// Only this namespace [default: all]
    #[arg(short, long, env = "KUBEBUS_NAMESPACE", value_name = "NAME")]
    namespace: Option<Name>,
    /// Every namespace, even if one is given
    #[arg(short = 'A', long, env = "KUBEBUS_ALL_NAMESPACES")]
    pub all_namespaces: bool,
}

impl Scope {
    /// The one namespace that is meant, or the empty text.
    pub fn namespace(&self) -> &str {
        self.namespace.as_ref().filter(|_| !self.all_namespaces).map_or("", Name::as_str)
    }
}

/// Some objects of one kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Objects {
    /// The kind, as it was typed.
    pub spelling: String,
    /// Empty for all.
    pub names: Vec<String>,
}

/// Reads `KIND[,KIND…] [NAME…]`, or `KIND/NAME…`.
pub fn parse(words: &[String]) -> Result<Vec<Objects>, String> {
    let Some((first, rest)) = words.split_first() else { return Ok(Vec::new()) };
    let mut all = Vec::<Objects>::new();
    let mut add =
        |spelling: &str, names: &[String]| match all.iter_mut().find(|known| known.spelling == spelling) {
            Some(known) => known.names.extend_from_slice(names),
            None => all.push(Objects { spelling: spelling.into(), names: names.into() }),
        };
    if words.iter().any(|word| word.contains('/')) {
        for word in words {
            let parts = word
                .split_once('/')
                .filter(|(kind, name)| !kind.is_empty() && !name.is_empty() && !name.contains('/'));
            let (kind, name) = parts.ok_or(format!(
                "{:?} is not KIND/NAME; write it as pod/web-0, with any namespace after -n",
                words.join(" ")
            ))?;
            add(kind, &[name.into()]);
        }
    } else {
        first.split(',').filter(|kind| !kind.is_empty()).for_each(|kind| add(kind, rest));
    }
    if all.is_empty() { Err(format!("{first:?} names no kind")) } else { Ok(all) }
}

/// Whether a spelling is a target's kind or its regular plural. This needs no watcher, and no CRD.
pub fn spells(spelling: &str, target: &Target) -> bool {
    let spelling = spelling.to_ascii_lowercase();
    let kind = target.kind.to_ascii_lowercase();
    let (name, group) = spelling.split_once('.').unwrap_or((&spelling, ""));
    let plural_of_y = kind.strip_suffix('y').and_then(|stem| name.strip_prefix(stem)) == Some("ies");
    (matches!(name.strip_prefix(&kind), Some("" | "s" | "es")) || plural_of_y)
        && target.group().starts_with(group)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_named_in_each_of_kubectls_ways() {
        let parsed = |line: &str| {
            let all = parse(&Vec::from_iter(line.split(' ').map(String::from))).ok()?;
            Some(
                Vec::from_iter(all.iter().map(|it| format!("{}:{}", it.spelling, it.names.join("+"))))
                    .join(" "),
            )
        };
        assert_eq!(parsed("pods,deploy").unwrap(), "pods: deploy:");
        assert_eq!(parsed("pod db-0 db-1").unwrap(), "pod:db-0+db-1");
        assert_eq!(parsed("pod/a svc/a pod/b").unwrap(), "pod:a+b svc:a");
        assert_eq!(["pod ns/a", "pod/ns/a", "pod/", ","].map(parsed), [None, None, None, None]);
    }

    #[test]
    fn kinds_and_their_plurals_need_no_watcher() {
        let policy = Target::new("networking.k8s.io/v1", "NetworkPolicy", "", "");
        for spelling in ["NetworkPolicy", "networkpolicies", "networkpolicy.networking.k8s.io"] {
            assert!(spells(spelling, &policy), "{spelling}");
        }
        assert!(!spells("network", &policy) && !spells("networkpolicy.calico.org", &policy));
    }
}
