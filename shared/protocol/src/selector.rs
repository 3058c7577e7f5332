//! Kubernetes selector syntax, for labels and for annotations.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use crate::names::{is_label_value, is_subdomain};

/// Requirements that must all hold: `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a`, `!a`, `a>1`, `a<1`.
/// The empty selector matches everything. It displays in one canonical form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(BTreeSet<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Test {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Present,
    Absent,
    Above(i64),
    Below(i64),
}

/// Text that is not a [`Selector`].
#[derive(Debug, thiserror::Error)]
#[error("cannot read {0:?}: expected key=value, key!=value, key in (a,b), key notin (a,b), key or !key")]
pub struct InvalidSelector(String);

impl Selector {
    /// Whether the selector matches everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The part of the selector that is about the keys which `is_wanted` picks.
    pub fn about(&self, is_wanted: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(key, _)| is_wanted(key)).cloned().collect())
    }

    /// Whether a set of labels or annotations matches.
    pub fn matches(&self, map: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = map.get(key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Test::Present => value.is_some(),
                Test::Absent => value.is_none(),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

fn is_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    !name.is_empty() && is_label_value(name) && prefix.is_none_or(is_subdomain)
}

fn values<'a>(items: impl IntoIterator<Item = &'a str>) -> Option<BTreeSet<String>> {
    items.into_iter().map(str::trim).map(|item| is_label_value(item).then(|| item.to_owned())).collect()
}

fn requirement(text: &str) -> Option<(String, Test)> {
    if let Some(key) = text.strip_prefix('!').map(str::trim) {
        return is_key(key).then(|| (key.into(), Test::Absent));
    }
    let end = text.find(|c: char| c.is_whitespace() || "=!<>".contains(c)).unwrap_or(text.len());
    let key = &text[..end];
    let rest = text[end..].trim();
    let set = |list: &str| values(list.trim().strip_prefix('(')?.strip_suffix(')')?.split(','));
    let test = if rest.is_empty() {
        Test::Present
    } else if let Some(value) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Test::In(values([value])?)
    } else if let Some(value) = rest.strip_prefix("!=") {
        Test::NotIn(values([value])?)
    } else if let Some(bound) = rest.strip_prefix('>') {
        Test::Above(bound.trim().parse().ok()?)
    } else if let Some(bound) = rest.strip_prefix('<') {
        Test::Below(bound.trim().parse().ok()?)
    } else if let Some(list) = rest.strip_prefix("notin") {
        Test::NotIn(set(list)?)
    } else {
        Test::In(set(rest.strip_prefix("in")?)?)
    };
    is_key(key).then(|| (key.into(), test))
}

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let parts = text.split(|c| {
            in_list = c == '(' || (in_list && c != ')');
            c == ',' && !in_list
        });
        let parsed = parts.map(|part| requirement(part.trim()).ok_or_else(|| InvalidSelector(part.into())));
        parsed.collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join = |values: &BTreeSet<String>| Vec::from_iter(values.iter().cloned()).join(",");
        for (position, (key, test)) in self.0.iter().enumerate() {
            f.write_str(if position == 0 { "" } else { "," })?;
            match test {
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", join(values)),
                Test::In(values) => write!(f, "{key} in ({})", join(values)),
                Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", join(values)),
                Test::NotIn(values) => write!(f, "{key} notin ({})", join(values)),
                Test::Present => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_operator_matches_as_in_kubernetes() {
        let map = BTreeMap::from([("x.io/a".into(), "b".into()), ("n".into(), "5".into())]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&map);
        for text in
            ["", "x.io/a=b", "x.io/a == b", "z!=1", "n in (4, 5),!z", "z notin (1)", "n", "n>4", "n<6"]
        {
            assert!(matches(text), "{text}");
        }
        for text in
            ["x.io/a=c", "n!=5", "z in (1)", "n notin (5,6)", "!n", "z", "n>5", "x.io/a<9", "n,z", "z="]
        {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in
            ["=a", "a=b c", "a in b", "a in (b", "a,,b", "a,", "a>b", "a b", "!", "A_/b", "a===b", "é"]
        {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_canonical_form_reads_back_equal(text in "(a|b|1| in | notin |[=!<>(), é]){0,8}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse::<Selector>().unwrap(), selector);
            }
        }
    }
}
