//! kwok's annotations that delay a step of a pod's life.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde::Deserialize;

use crate::dice;

const DOMAIN: &str = ".stage.kwok.x-k8s.io/";
const LONGEST: SignedDuration = SignedDuration::from_hours(100 * 365 * 24);

/// Those of a pod's annotations that are delays.
#[derive(Default, Deserialize, PartialEq)]
#[serde(from = "BTreeMap<String, String>")]
pub(crate) struct Delays(BTreeMap<String, String>);

impl From<BTreeMap<String, String>> for Delays {
    fn from(mut annotations: BTreeMap<String, String>) -> Self {
        annotations.retain(|name, _| name.contains(DOMAIN) && name.ends_with("delay"));
        Self(annotations)
    }
}

fn duration(text: &str) -> Option<SignedDuration> {
    let parsed = if text == "0" { SignedDuration::ZERO } else { text.trim().parse().ok()? };
    Some(parsed.clamp(SignedDuration::ZERO, LONGEST))
}

impl Delays {
    /// How long one of kwok's stages takes: its `delay`, or with `jitter-delay` a time between the two. The pod's uid
    /// decides which, so every replica arrives at the same.
    pub fn of(&self, stage: &str, uid: &str) -> SignedDuration {
        let read = |name| duration(self.0.get(&format!("{stage}{DOMAIN}{name}"))?);
        let least = read("delay").unwrap_or_default();
        match read("jitter-delay") {
            Some(most) if most > least => {
                least + ((most - least) / 1000) * (dice(&[uid, stage]) % 1000) as i32
            }
            most => most.unwrap_or(least),
        }
    }

    /// What to say of an annotation that is ignored.
    pub fn fault(&self) -> Option<String> {
        let (name, text) = self.0.iter().find(|(_, text)| duration(text).is_none())?;
        Some(format!("the annotation {name} is ignored: {text:.40} is not a duration, such as 90s or 1m30s"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(delay: &str, jitter: Option<&str>) -> Delays {
        let given = [("delay", Some(delay)), ("jitter-delay", jitter)].into_iter();
        BTreeMap::from_iter(given.filter_map(|(name, text)| Some((format!("s{DOMAIN}{name}"), text?.into()))))
            .into()
    }

    #[test]
    fn a_delay_is_written_as_in_go_and_jitter_is_its_upper_bound() {
        let millis = |delay, jitter, uid: &str| delays(delay, jitter).of("s", uid).as_millis();
        assert_eq!(
            ["60s", "1m30s", "1.5s", "250ms", "0", "-1s"].map(|text| millis(text, None, "u")),
            [60_000, 90_000, 1500, 250, 0, 0]
        );
        assert_eq!(millis("60s", Some("5s"), "u"), 5000);
        let spread = Vec::from_iter((0..50).map(|uid| millis("10s", Some("20s"), &uid.to_string())));
        assert!(spread.iter().all(|time| (10_000..20_000).contains(time)) && spread[0] != spread[1]);
    }

    #[test]
    fn a_number_with_no_unit_is_named() {
        assert!(delays("60", None).fault().unwrap().contains("60 is not a duration"));
        assert_eq!(delays("60s", None).fault(), None);
    }
}
