use proptest::prelude::*;

use super::*;
use crate::guard::seeded;

const SECOND: Duration = Duration::from_secs(1);

/// One worker's writes to one object, under a limit of 3. Someone else writes before each.
struct Ring {
    fights: Fights,
    worker: Name,
    now: Instant,
    manager: &'static str,
    read_version: &'static str,
}

impl Ring {
    fn new() -> Self {
        Self {
            fights: Fights::default(),
            worker: "w".parse().unwrap(),
            now: Instant::now(),
            manager: "helm",
            read_version: "theirs",
        }
    }

    fn write(&mut self, changes: Option<&[(&str, u64)]>) -> Option<Fight> {
        let change = |(path, value): &(&str, u64)| Change {
            path: path.to_string().into(),
            value: *value,
            managers: vec![self.manager.into()],
        };
        let changes = changes.map(|changes| changes.iter().map(change).collect());
        let write = Write {
            target: Target::default(),
            uid: "u".into(),
            subresource: String::new(),
            read_version: self.read_version.into(),
            written_version: "ours".into(),
            member: "first".into(),
            changes,
        };
        self.fights.prune(self.now);
        self.fights.wrote(&self.worker, &write, 3, self.now)
    }

    fn set(&mut self, path: &str, value: u64) -> Option<Fight> {
        self.write(Some(&[(path, value)]))
    }

    fn wait(&self, subresource: &str) -> Option<Duration> {
        self.fights.check(&self.worker, "u", subresource, self.now).map(|(_, left)| left)
    }
}

#[test]
fn a_fight_begins_at_the_limit_and_names_only_the_reverted_field() {
    let mut ring = Ring::new();
    let mut round = |time| ring.write(Some(&[("status.phase", 1), ("status.time", time)]));
    assert_eq!([round(0), round(1), round(2)], [None, None, None]);
    assert_eq!(round(3).unwrap().cause(), "helm keeps reverting status.phase");
    assert_eq!((ring.wait(""), ring.wait("status")), (Some(SECOND), None));
}

#[test]
fn a_fight_ends_when_the_worker_is_restarted() {
    let mut ring = Ring::new();
    (0..4).for_each(|_| drop(ring.set("a", 1)));
    ring.fights.sent_by(&ring.worker, "u", "first");
    assert_eq!(ring.wait(""), Some(SECOND));
    ring.fights.sent_by(&ring.worker, "u", "second");
    assert_eq!((ring.wait(""), ring.fights.current().count()), (None, 0));

    for _ in 0..3 {
        ring.fights.sent_by(&ring.worker, "u", "second");
        ring.set("a", 1);
    }
    assert_eq!(ring.wait(""), Some(SECOND), "replicas that take turns are in one fight");
}

#[test]
fn the_pause_doubles_to_a_minute_and_ends_a_minute_after_the_rival_stops() {
    let mut ring = Ring::new();
    let mut pauses = Vec::new();
    for _ in 0..11 {
        pauses.extend(ring.set("a", 1).map(|fight| fight.pause_seconds));
        ring.now += ring.wait("").unwrap_or_default();
    }
    assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 60, 60]);
    assert_eq!(ring.fights.current().count(), 1);
    ring.now += WINDOW;
    assert_eq!(ring.set("a", 1), None);
    assert_eq!(ring.fights.current().count(), 0);
}

#[test]
fn a_rival_that_is_slower_than_the_pause_does_not_lengthen_it() {
    let mut ring = Ring::new();
    for _ in 0..20 {
        ring.set("a", 1);
        ring.now += 15 * SECOND;
    }
    assert_eq!(ring.set("a", 1).unwrap().pause_seconds, 1);
}

#[test]
fn an_occasional_repair_is_no_fight() {
    let mut ring = Ring::new();
    for _ in 0..20 {
        assert_eq!(ring.set("a", 1), None);
        ring.now += 31 * SECOND;
    }
}

#[test]
fn a_workers_own_changes_around_a_field_or_of_unknown_effect_are_no_revert() {
    for between in [Some(&[("a", 9)][..]), Some(&[("a.b[type=c]", 9)][..]), None] {
        let mut ring = Ring::new();
        for _ in 0..20 {
            assert_eq!((ring.set("a.b", 1), ring.write(between)), (None, None));
        }
    }
}

#[test]
fn a_field_that_the_worker_still_manages_or_wrote_last_was_not_reverted() {
    for mut ring in
        [Ring { manager: "kubebus-w", ..Ring::new() }, Ring { read_version: "ours", ..Ring::new() }]
    {
        assert!((0..20).all(|_| ring.set("a", 1).is_none()));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_worker_whose_fields_nobody_touches_never_fights(wishes in prop::collection::vec(prop::array::uniform3(0..3u64), 1..200)) {
let mut ring = Ring::new();
let mut object = [0; 3];
        for wish in wishes {
            let changes: Vec<_> = (0..3).filter(|n| object[*n] != wish[*n]).map(|n| (["a", "b", "c"][n], wish[n])).collect();
            object = wish;
            prop_assert_eq!(ring.write(Some(&changes)), None);
        }
    }
}
