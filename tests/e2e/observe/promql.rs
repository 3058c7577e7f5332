//! The names in a PromQL query. Prometheus itself takes a misspelt one for a metric that has no data.

use std::collections::BTreeSet;

use crate::harness::Suite;

const OPERATORS: [&str; 9] = ["and", "or", "unless", "sum", "min", "max", "count", "by", "on"];

pub fn register(suite: &mut Suite) {
    suite.test(metrics_and_labels_are_told_from_functions_and_text);
}

#[derive(Debug, Default, PartialEq)]
pub struct Names {
    pub metrics: BTreeSet<String>,
    pub labels: BTreeSet<String>,
}

pub fn names(query: &str) -> Names {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut names = Names::default();
    let mut in_labels = false;
    for code in query.split('"').step_by(2) {
        let mut rest = code;
        while let Some(first) = rest.chars().next() {
            let end = rest.find(|c| !is_name(c)).unwrap_or(rest.len()).max(first.len_utf8());
            let (word, after) = rest.split_at(end);
            match word {
                "{" => in_labels = true,
                "}" | ")" => in_labels = false,
                _ if !first.is_ascii_alphabetic() => {}
                _ if in_labels => _ = names.labels.insert(word.into()),
                "by" | "on" => in_labels = true,
                _ if OPERATORS.contains(&word) || after.starts_with('(') => {}
                _ => _ = names.metrics.insert(word.into()),
            }
            rest = after;
        }
    }
    names
}

async fn metrics_and_labels_are_told_from_functions_and_text() {
    let found = names(r#"sum by (a, by) (rate(x_total{b=~"no|{", c!=""}[5m])) / 0.5 and on (d) y > 1"#);
    let set = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
    assert_eq!(found, Names { metrics: set(&["x_total", "y"]), labels: set(&["a", "b", "by", "c", "d"]) });
}
