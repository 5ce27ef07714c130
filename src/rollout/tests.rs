use proptest::prelude::*;

use super::*;

const NOW: Timestamp = Timestamp(1_000_000);
const SECOND: Duration = Duration::from_secs(1);

fn version(name: &str) -> Hash {
    Hash::of_bytes(name.as_bytes())
}

fn goal(count: u32, wanted: &str) -> Goal {
    Goal {
        count,
        version: Some(version(wanted)),
        rolling: true,
        good: Some(version("v1")),
        first_port: None,
        batch: 1,
        timeout: 60 * SECOND,
        min_healthy: Duration::ZERO,
    }
}

fn slot(index: u32, generation: Generation) -> Slot {
    Slot { index, generation }
}

fn serving(index: u32, generation: Generation, of: &str) -> Instance {
    let state = ProcessState::Healthy;
    Instance {
        slot: slot(index, generation),
        version: version(of),
        port: None,
        stage: Stage::Settled,
        process: ProcessReport {
            state,
            process: None,
            port: None,
            since: NOW,
            restarts: 0,
            crashes: 0,
            reason: None,
        },
        joined: true,
        held: None,
    }
}

fn starting(index: u32, generation: Generation, of: &str) -> Instance {
    let mut instance =
        Instance { stage: Stage::Creating(NOW), joined: false, ..serving(index, generation, of) };
    instance.process.state = ProcessState::Starting;
    instance
}

fn moves(goal: &Goal, instances: &[Instance]) -> Vec<Move> {
    next(goal, instances, NOW).0
}

#[test]
fn the_right_number_with_the_wrong_indices_is_wrong() {
    let instances = [serving(0, 1, "v1"), serving(2, 1, "v1")];
    assert_eq!(moves(&goal(2, "v1"), &instances), [Move::Retire(slot(2, 1)), Move::Start(1)]);
}

#[test]
fn a_change_of_count_touches_only_the_indices_added_or_removed() {
    let instances = [serving(0, 1, "v1"), serving(1, 1, "v1")];
    assert_eq!(next(&goal(2, "v1"), &instances, NOW), (vec![], Verdict::Steady));
    assert_eq!(moves(&goal(4, "v1"), &instances), [Move::Start(2), Move::Start(3)]);
    assert_eq!(moves(&goal(1, "v1"), &instances), [Move::Retire(slot(1, 1))]);
}

#[test]
fn an_instance_is_admitted_only_once_healthy() {
    let mut instance = starting(0, 1, "v1");
    assert_eq!(next(&goal(1, "v1"), &[instance.clone()], NOW), (vec![], Verdict::Working));
    instance.process.state = ProcessState::Healthy;
    assert_eq!(moves(&goal(1, "v1"), &[instance]), [Move::Admit(slot(0, 1))]);
}

#[test]
fn only_an_unproven_version_has_to_stay_healthy_first() {
    let admitted = |of, after| {
        let instance = Instance { stage: Stage::Creating(NOW), ..serving(0, 1, of) };
        !next(&Goal { min_healthy: SECOND, ..goal(1, of) }, &[instance], NOW + after).0.is_empty()
    };
    assert_eq!(
        [admitted("v1", Duration::ZERO), admitted("v2", Duration::ZERO), admitted("v2", SECOND)],
        [true, false, true]
    );
}

#[test]
fn an_instance_stops_once_drained_or_after_the_drain_timeout() {
    let draining =
        Instance { stage: Stage::Deleting(NOW), held: Some(30 * SECOND), ..serving(0, 1, "v1") };
    let after = |instance: &Instance, time| {
        next(&goal(0, "v1"), std::slice::from_ref(instance), NOW + time).0
    };
    assert_eq!(after(&draining, 29 * SECOND), []);
    assert_eq!(after(&draining, 30 * SECOND), [Move::Stop { slot: slot(0, 1), drained: false }]);
    assert_eq!(
        after(&Instance { held: None, ..draining }, SECOND),
        [Move::Stop { slot: slot(0, 1), drained: true }]
    );
}

#[test]
fn the_old_copy_goes_only_after_the_new_one_has_joined() {
    let (old, other) = (serving(0, 1, "v1"), serving(1, 1, "v1"));
    let joining = Instance { joined: false, ..serving(0, 2, "v2") };
    assert_eq!(moves(&goal(2, "v2"), &[old.clone(), other.clone()]), [Move::Start(0)]);
    assert_eq!(moves(&goal(2, "v2"), &[old.clone(), joining, other.clone()]), []);
    assert_eq!(
        moves(&goal(2, "v2"), &[old, serving(0, 2, "v2"), other]),
        [Move::Retire(slot(0, 1))]
    );
}

#[test]
fn with_fixed_ports_the_old_copy_goes_first() {
    let on = |index, port| Instance { port: Some(port), ..serving(index, 1, "v1") };
    let goal = Goal { first_port: Some(9100), ..goal(2, "v2") };
    assert_eq!(moves(&goal, &[on(0, 9100), on(1, 9101)]), [Move::Retire(slot(0, 1))]);
    assert_eq!(moves(&goal, &[on(1, 9101)]), [Move::Start(0)]);
}

#[test]
fn a_crash_loop_halts_a_new_version_and_not_the_good_one() {
    for (of, halt) in [("v2", true), ("v1", false)] {
        let mut instance = starting(0, 1, of);
        (instance.process.crashes, instance.process.reason) = (3, Some("exited".to_owned()));
        assert_eq!(
            moves(&goal(1, of), &[instance]),
            [Move::Reject { slot: slot(0, 1), reason: "exited".to_owned(), halt }]
        );
    }
}

#[test]
fn a_halted_rollout_replaces_nothing_and_scales_on_the_good_version() {
    let halted = Goal { rolling: false, ..goal(3, "v1") };
    let failed = Instance { stage: Stage::Flawed, ..starting(1, 2, "v2") };
    let instances = [serving(0, 2, "v2"), serving(1, 1, "v1"), failed];
    assert_eq!(moves(&halted, &instances), [Move::Retire(slot(1, 2)), Move::Start(2)]);
}

#[test]
fn a_scale_down_does_not_wait_for_a_slow_start() {
    assert_eq!(moves(&goal(0, "v1"), &[starting(0, 1, "v1")]), [Move::Abandon(slot(0, 1))]);
}

/// Carries out moves in a world where everything succeeds at once.
fn obey(goal: &Goal, instances: &mut Vec<Instance>, step: &Move) {
    let mut change = |slot: &Slot, change: fn(&mut Instance)| {
        instances.iter_mut().filter(|i| i.slot == *slot).for_each(change);
    };
    match step {
        Move::Admit(slot) => change(slot, |instance| instance.stage = Stage::Settled),
        Move::Retire(slot) => change(slot, |instance| instance.stage = Stage::Deleting(NOW)),
        Move::Stop { slot, .. } => {
            change(slot, |instance| instance.process.state = ProcessState::Stopped);
        }
        Move::Forget(slot) => instances.retain(|instance| instance.slot != *slot),
        &Move::Start(index) => {
            let port = goal.first_port.map(|first| first + u16::try_from(index).unwrap());
            assert!(
                port.is_none() || instances.iter().all(|other| other.port != port),
                "port {port:?} is taken"
            );
            instances.push(Instance {
                port,
                stage: Stage::Creating(NOW),
                ..serving(index, 2, "v2")
            });
        }
        other => panic!("{other:?} where nothing fails"),
    }
}

proptest! {
    #[test]
    fn any_rollout_ends_on_the_wanted_set_without_dipping(
        before in 0..6_u16, count in 0..6_u32, batch in 1..4_usize, first_port in proptest::option::of(98..103_u16),
    ) {
        let old = |index: u16| Instance { port: Some(100 + index), ..serving(index.into(), 1, "v1") };
        let mut instances: Vec<_> = (0..before).map(old).collect();
        let goal = Goal { first_port, batch, ..goal(count, "v2") };
        for round in 0.. {
            prop_assert!(round < 100, "it does not end");
            let (moves, verdict) = next(&goal, &instances, NOW);
            if verdict == Verdict::Steady {
                break;
            }
            for step in &moves {
                obey(&goal, &mut instances, step);
            }
            let up = instances.iter().filter(|instance| instance.is_serving()).count();
            prop_assert!(first_port.is_some() || up >= usize::from(before).min(count as usize));
        }
        instances.sort_by_key(|instance| instance.slot);
        let ended: Vec<_> = instances.iter().map(|instance| (instance.slot.index, instance.version.clone())).collect();
        prop_assert_eq!(ended, (0..count).map(|index| (index, version("v2"))).collect::<Vec<_>>());
    }
}
