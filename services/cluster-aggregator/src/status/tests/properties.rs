use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const SLOTS: usize = 14;
const TYPES: [&str; 8] = [
    "Available",
    "Ready",
    "UpToDate",
    "RollingOut",
    "ScalingUp",
    "ScalingDown",
    "HealthCheckSucceeded",
    "OwnerRemediated",
];

fn kind_of(slot: usize) -> &'static str {
    match slot {
        0 => "Plane",
        1 => "MachinePool",
        2..5 => "MachineDeployment",
        5..7 => "MachineSet",
        _ => "Machine",
    }
}

fn any_condition() -> impl Strategy<Value = Value> {
    let statuses = select(&["True", "False", "False", "Unknown"]);
    (select(&TYPES), statuses, select(&["", "a", "b", "* c\nd"]), select(&[LONG_AGO, NOW])).prop_map(
        |(name, status, message, time)| {
            condition(name, status, message).and(json!({"lastTransitionTime": time}))
        },
    )
}

/// One state of an object, less its kind and name.
fn any_state() -> impl Strategy<Value = Value> {
    let versions = select(&["v1.33.0", "v1.34.0+a", "v1.34.0+b", "v1.34.0+1", "odd"]);
    let labels = select(&["plain", "plain", "control-plane", "pool-name"]);
    (vec(any_condition(), 0..8), any::<[Option<u8>; 2]>(), versions, labels, any::<bool>()).prop_map(
        |(conditions, [desired, ready], version, label, stand_alone)| {
            let status = json!({"readyReplicas": ready, "versions": [{"version": version, "replicas": 1}]});
            let state = object("", "")
                .and(json!({"spec": {"replicas": desired, "version": version}, "status": status}));
            let state = state.labelled(label).reporting(conditions);
            if stand_alone { state.stand_alone() } else { state }
        },
    )
}

/// Plays each object's history, where `None` is a deletion. The seed decides how the histories interleave, in
/// which order the cache lists objects, and which events are merged into one pass.
fn play(mut world: World, histories: &[Vec<Option<Value>>], seed: u64) -> Value {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut turns: Vec<_> =
        histories.iter().enumerate().flat_map(|(slot, events)| vec![slot; events.len()]).collect();
    random.shuffle(&mut turns);
    let mut histories: Vec<_> = histories.iter().map(|events| events.iter().cloned()).collect();
    for slot in turns {
        let name = format!("o{slot}");
        world.objects.retain(|object| object["metadata"]["name"] != name);
        let state = histories[slot].next().unwrap();
        world
            .objects
            .extend(state.map(|state| state.and(json!({"kind": kind_of(slot), "metadata": {"name": name}}))));
        random.shuffle(&mut world.objects);
        if random.u8(..4) == 0 {
            world = world.after(1_000).settled();
        }
    }
    let mut status = world.settled().status().clone();
    // When a condition last changed is history, and rightly depends on the order.
    for entry in status["conditions"].as_array_mut().unwrap() {
        entry["lastTransitionTime"].take();
    }
    status
}

fn any_json() -> impl Strategy<Value = Value> {
    let keys = select(&[
        "conditions",
        "v1beta2",
        "versions",
        "version",
        "replicas",
        "type",
        "status",
        "reason",
        "lastTransitionTime",
    ]);
    let leaf = prop_oneof![
        any::<i64>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
        select(&["Available", "True", "v1.2.3", NOW]).prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 40, 6, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            vec((keys.clone(), inner), 0..8).prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// `settled` checks the second pass.
    #[test]
    fn the_order_of_events_does_not_matter_and_a_second_pass_writes_nothing(
        histories in vec(vec(prop::option::weighted(0.85, any_state()), 0..3), SLOTS),
        has_reference: bool,
        seeds: [u64; 2],
    ) {
        let world = if has_reference { World::new([]).with_plane_ref() } else { World::new([]) };
        let only_last: Vec<_> = histories.iter().map(|events| Vec::from_iter(events.last().cloned())).collect();
        prop_assert_eq!(play(world.clone(), &histories, seeds[0]), play(world, &only_last, seeds[1]));
    }

    #[test]
    fn a_status_of_any_shape_still_gives_all_twelve_conditions(statuses in vec(any_json(), SLOTS)) {
        let objects = statuses.into_iter().enumerate().map(|(slot, status)| {
            object(kind_of(slot), &format!("o{slot}")).stand_alone().and(json!({"status": status}))
        });
        let world = World::new(objects).with_plane_ref().settled();
        prop_assert_eq!(world.status()["conditions"].as_array().unwrap().len(), 12);
    }
}
