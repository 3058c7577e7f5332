//! The small drawings of a worker's page: a plot of its last minutes, and the map of its shards.

use std::time::Duration;

use maud::{Markup, html};

use super::parts::{number, text};
use crate::{
    console::trends::{PLOTTED, Sample},
    inspect::{print::age, snapshot::Service},
};

const WIDTH: f64 = 300.0;
const HEIGHT: f64 = 60.0;
/// How many colours there are for replicas.
const COLOURS: usize = 6;

/// `class` gives the colour. A console that has just started plots the minute that it has.
pub fn plot(title: &str, class: &str, samples: &[(Duration, Sample)], value: fn(&Sample) -> u64) -> Markup {
    let peak = samples.iter().map(|(_, sample)| value(sample)).max().unwrap_or(0);
    let span = samples.first().map_or(PLOTTED, |(oldest, _)| *oldest).clamp(Duration::from_secs(60), PLOTTED);
    let x = |old: &Duration| (WIDTH * (1.0 - old.div_duration_f64(span))).max(0.0);
    let y = |sample| HEIGHT - 1.0 - (HEIGHT - 4.0) * value(sample) as f64 / peak.max(1) as f64;
    let line = Vec::from_iter(samples.iter().map(|(old, sample)| format!("{:.1},{:.1}", x(old), y(sample))))
        .join(" ");
    let ends = samples
        .first()
        .zip(samples.last())
        .map(|(first, last)| [x(&first.0), x(&last.0)])
        .unwrap_or_default();
    html! {
        figure.card.plot.(if peak == 0 { "flat" } else { class }) {
            figcaption { span { (title) @if peak > 0 { " " small { "peak " (number(peak)) } } } strong { (number(samples.last().map_or(0, |(_, sample)| value(sample)))) } }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label={ "At most " (peak) } {
                polygon points=(format!("{:.1},{HEIGHT} {line} {:.1},{HEIGHT}", ends[0], ends[1])) {}
                polyline points=(line) {}
            }
            div.axis { span { (age(span.as_secs())) " ago" } span { "now" } }
        }
    }
}

/// The letter and the colour that stand for a replica.
pub fn badge(place: usize) -> (char, String) {
    ((b'A' + (place % 26) as u8).into(), format!("replica-{}", place % COLOURS))
}

pub fn shards(service: &Service) -> Markup {
    html! {
        ol.shards aria-label="Who owns each shard" {
            @for (shard, owner) in service.owners.iter().enumerate() {
                @match service.replicas.iter().position(|replica| replica.id == *owner).map(badge) {
                    Some((letter, class)) => li.(class) title={ "Shard " (shard) ": " (text(owner)) } { (letter) },
                    None => li.unowned title={ "Shard " (shard) " has no owner" } { "!" },
                }
            }
        }
    }
}
