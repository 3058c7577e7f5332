//! The figures as a Markdown table.

use super::figure::{Figure, Target, rounded};

fn row(figure: &Figure) -> String {
    let (name, theirs) =
        figure.beside.as_ref().map(|(name, theirs)| (name.as_str(), theirs.to_string())).unwrap_or_default();
    let target = match figure.target {
        Some(Target::AtMost(limit)) => format!("ratio ≤ {limit}"),
        Some(Target::AtLeast(limit)) => format!("ratio ≥ {limit}"),
        Some(Target::NeverOver(limit)) => format!("≤ {limit}"),
        None => String::new(),
    };
    let verdict = figure.is_met().map_or("", |met| if met { ": met" } else { ": **missed**" });
    let ratio = figure.ratio().map(rounded).unwrap_or_default();
    format!("| {} | {} | {name} | {theirs} | {ratio} | {target}{verdict} |\n", figure.work, figure.ours)
}

pub fn markdown(figures: &[Figure]) -> String {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let models = Vec::from_iter(cpus.lines().filter_map(|line| line.strip_prefix("model name\t: ")));
    let (cores, model) = (models.len(), models.first().unwrap_or(&"an unknown processor"));
    let rows: String = figures.iter().map(row).collect();
    format!(
        "Medians of the runs, with the least and the most, on {cores} cores of {model}. Unless a row says otherwise,\n\
         there is one replica of each service, and one NATS server with file storage and its default sync interval\n\
         of 2 minutes. \"As shipped\" is three servers with TLS, and impersonation. NATS counts as kubebus, except\n\
         in rows that name one service.\n\n\
         | Work | kubebus | Beside | Theirs | Ratio | Target |\n|---|---|---|---|---|---|\n{rows}"
    )
}
