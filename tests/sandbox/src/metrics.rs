//! Reading Prometheus text.

/// One scrape of a `/metrics` page.
#[derive(Clone, Debug)]
pub struct Metrics {
    text: String,
}

impl Metrics {
    /// Wraps the text of a page.
    pub fn new(text: String) -> Self {
        Self { text }
    }

    /// The page as it was served.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The sum of the series called `name` that have all these labels; zero if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.values(name, labels).iter().fold(0.0, |sum, value| sum + value)
    }

    /// The value of each series called `name` that has all these labels.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let wanted: Vec<_> = labels.iter().map(|(label, value)| format!(",{label}={value:?}")).collect();
        let value = |line: &str| {
            let rest = line.strip_prefix(name)?;
            let (present, rest) = match rest.strip_prefix('{') {
                Some(rest) => rest.rsplit_once('}')?,
                None => ("", rest.strip_prefix(' ')?),
            };
            let present = format!(",{present}");
            wanted.iter().all(|label| present.contains(label)).then_some(())?;
            rest.split_whitespace().next()?.parse().ok()
        };
        self.text.lines().filter_map(value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_and_whole_labels_match() {
        let metrics = Metrics::new(
            "# HELP calls 9\n\
             calls{resource=\"pods\",verb=\"GET\"} 1\n\
             calls{resource=\"pods\",verb=\"PUT\"} 2e1\n\
             calls{subresource=\"pods\",verb=\"GET\"} 300\n\
             calls_total{resource=\"pods\"} 4000\n\
             up 1 1700000000\n"
                .into(),
        );
        assert_eq!(metrics.sum("calls", &[]), 321.0);
        assert_eq!(metrics.values("calls", &[("resource", "pods")]), [1.0, 20.0]);
        assert_eq!(metrics.sum("calls", &[("verb", "GET"), ("resource", "pods")]), 1.0);
        assert_eq!(metrics.sum("calls", &[("resource", "pod")]), 0.0);
        assert_eq!(metrics.sum("up", &[]), 1.0);
    }
}
