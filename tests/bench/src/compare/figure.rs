//! A measured figure, what it is compared with, and its target.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One value from each run.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        assert!(value.is_finite(), "a run measured nothing");
        self.0.push(value);
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    pub fn median(&self) -> f64 {
        let sorted = self.sorted();
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    /// By nearest rank.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.sorted()[(self.0.len() * percent).div_ceil(100).max(1) - 1]
    }
}

/// About three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().position(|limit| value.abs() >= *limit).unwrap_or(2);
    if value == 0.0 { "0".into() } else { format!("{value:.decimals$}") }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [self.median(), self.percentile(0), self.percentile(100)].map(rounded);
        if self.0.len() == 1 { f.write_str(&median) } else { write!(f, "{median} ({least} to {most})") }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Target {
    /// Of the ratio of the medians.
    AtMost(f64),
    AtLeast(f64),
    /// Of kubebus's value in every run.
    NeverOver(f64),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Figure {
    /// What is measured, with its unit.
    pub work: String,
    pub ours: Samples,
    pub beside: Option<(String, Samples)>,
    pub target: Option<Target>,
}

impl Figure {
    pub fn new(work: impl Into<String>, ours: &Samples) -> Self {
        Self { work: work.into(), ours: ours.clone(), beside: None, target: None }
    }

    pub fn beside(self, name: impl Into<String>, theirs: &Samples) -> Self {
        Self { beside: Some((name.into(), theirs.clone())), ..self }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.ours.median() / self.beside.as_ref()?.1.median())
    }

    pub fn is_met(&self) -> Option<bool> {
        Some(match self.target? {
            Target::AtMost(limit) => self.ratio()? <= limit,
            Target::AtLeast(limit) => self.ratio()? >= limit,
            Target::NeverOver(limit) => self.ours.percentile(100) <= limit,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_judged_by_medians_and_a_limit_by_the_worst_run() {
        let (ours, theirs) = (Samples(vec![130.0, 9.0, 10.0]), Samples(vec![30.0, 10.0]));
        let met = |target| Figure::new("", &ours).beside("", &theirs).target(target).is_met();
        let targets =
            [Target::AtMost(0.5), Target::AtMost(0.49), Target::AtLeast(0.51), Target::NeverOver(12.0)];
        assert_eq!(targets.map(met), [true, false, false, false].map(Some));
        assert_eq!(ours.to_string(), "10.0 (9.00 to 130)");
    }

    #[test]
    fn the_99th_percentile_of_200_values_leaves_two_above_it() {
        assert_eq!(Samples((1..=200).rev().map(f64::from).collect()).percentile(99), 198.0);
    }
}
