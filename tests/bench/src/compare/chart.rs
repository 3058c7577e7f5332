//! The ratios that have targets, as bars on a logarithmic scale.

use super::figure::{Figure, Target, rounded};

const ROW: usize = 20;
const TOP: usize = 50;
const WIDTH: usize = 1000;

/// Where a ratio is drawn. The scale runs from 1/32 to 16.
fn x(ratio: f64) -> f64 {
    760.0 + 40.0 * ratio.clamp(1.0 / 32.0, 16.0).log2()
}

fn bar(y: usize, figure: &Figure, ratio: f64, limit: f64) -> String {
    let colour = if figure.is_met() == Some(true) { "#2a7ab0" } else { "#d9622b" };
    let name = figure.beside.as_ref().map_or("", |(name, _)| name);
    let (left, width, mark) = (x(ratio).min(x(1.0)), (x(ratio) - x(1.0)).abs(), x(limit) - 1.0);
    format!(
        "<text x='550' y='{line}' text-anchor='end'>{work} / {name}</text>\
         <rect x='{left:.0}' y='{y}' width='{width:.0}' height='14' fill='{colour}'/>\
         <rect x='{mark:.0}' y='{y}' width='2' height='14'/><text x='940' y='{line}'>{ratio}</text>\n",
        line = y + 11,
        work = figure.work,
        ratio = rounded(ratio),
    )
}

pub fn svg(figures: &[Figure]) -> String {
    let judged = figures.iter().filter_map(|figure| match figure.target? {
        Target::AtMost(limit) | Target::AtLeast(limit) => Some((figure, figure.ratio()?, limit)),
        Target::NeverOver(_) => None,
    });
    let bars = Vec::from_iter(
        judged.enumerate().map(|(row, (figure, ratio, limit))| bar(TOP + row * ROW, figure, ratio, limit)),
    );
    let height = TOP + bars.len() * ROW + 10;
    let grid = [0.1, 1.0, 10.0].map(|ratio| {
        let x = x(ratio);
        format!("<path d='M{x:.0} 44V{height}' stroke='#bbb'/><text x='{x:.0}' y='40' text-anchor='middle'>{ratio}</text>\n")
    });
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-size='13'>Ratios of medians. The black mark is the target: blue meets it, and orange \
         misses it.</text>\n{}{}</svg>\n",
        grid.concat(),
        bars.concat()
    )
}
