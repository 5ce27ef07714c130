use proptest::prelude::*;

use super::*;

const NOW: Timestamp = Timestamp(1_000_000);
const SECOND: Duration = Duration::from_secs(1);

fn goal(count: u32, version_choice: VersionChoice) -> Goal {
    Goal {
        indices: (0..count).collect(),
        may_begin: true,
        version_choice,
        first_port: None,
        stop_first: false,
        batch_replaces: true,
        batch_size: 1,
        batch: BTreeSet::new(),
        canaries: None,
        is_halted: false,
        reverts: false,
        timeout: 60 * SECOND,
        min_healthy: Duration::ZERO,
    }
}

fn steady(count: u32) -> Goal {
    goal(count, VersionChoice::Rolling)
}

fn trying(count: u32, batch: &[u32]) -> Goal {
    Goal {
        batch: batch.iter().copied().collect(),
        ..goal(count, VersionChoice::Trying { fallback: true })
    }
}

fn halted(count: u32, batch: &[u32]) -> Goal {
    Goal { version_choice: VersionChoice::Holding, is_halted: true, ..trying(count, batch) }
}

/// An instance's version: whether it is current, and whether it is the last good one.
type On = (bool, bool);
const GOOD: On = (true, true);
const OLD: On = (false, true);
const NEW: On = (true, false);
const FAILED: On = (false, false);

fn batch(indices: &[u32]) -> Move {
    Move::Batch { indices: indices.iter().copied().collect(), replaces: true }
}

fn slot(index: u32, generation: Generation) -> Slot {
    Slot { index, generation }
}

fn serving(index: u32, generation: Generation, (current, proven): On) -> Instance {
    Instance {
        on_trial: false,
        is_faulty: false,
        slot: slot(index, generation),
        current,
        proven,
        port: None,
        stage: Stage::Settled,
        process: ProcessReport {
            state: ProcessState::Healthy,
            ..ProcessReport::starting(None, NOW)
        },
        joined: true,
        rejection: None,
        held: None,
    }
}

fn starting(index: u32, generation: Generation, of: On) -> Instance {
    let mut instance =
        Instance { stage: Stage::Creating(NOW), joined: false, ..serving(index, generation, of) };
    instance.process.state = ProcessState::Starting;
    instance
}

fn moves(goal: &Goal, instances: &[Instance]) -> Vec<Move> {
    next(goal, instances, NOW).0
}

#[test]
fn wrong_indices_are_replaced_even_if_the_count_is_right() {
    let instances = [serving(0, 1, GOOD), serving(2, 1, GOOD)];
    assert_eq!(moves(&steady(2), &instances), [Move::Retire(slot(2, 1)), Move::Start(1)]);
}

#[test]
fn a_change_of_count_touches_only_the_indices_added_or_removed() {
    let instances = [serving(0, 1, GOOD), serving(1, 1, GOOD)];
    assert_eq!(next(&steady(2), &instances, NOW), (vec![], Verdict::Steady));
    assert_eq!(moves(&steady(4), &instances), [Move::Start(2), Move::Start(3)]);
    assert_eq!(moves(&steady(1), &instances), [Move::Retire(slot(1, 1))]);
}

#[test]
fn an_instance_is_admitted_only_once_healthy() {
    let mut instance = starting(0, 1, GOOD);
    assert_eq!(next(&steady(1), &[instance.clone()], NOW), (vec![], Verdict::Working));
    instance.process.state = ProcessState::Healthy;
    assert_eq!(moves(&steady(1), &[instance]), [Move::Admit(slot(0, 1))]);
}

#[test]
fn only_an_unproven_version_has_to_stay_healthy_first() {
    let admitted = |of, after| {
        let instance = Instance { stage: Stage::Creating(NOW), ..serving(0, 1, of) };
        !next(&Goal { min_healthy: SECOND, ..steady(1) }, &[instance], NOW + after).0.is_empty()
    };
    assert_eq!(
        [admitted(GOOD, Duration::ZERO), admitted(NEW, Duration::ZERO), admitted(NEW, SECOND)],
        [true, false, true]
    );
}

#[test]
fn an_instance_stops_once_drained_or_after_the_drain_timeout() {
    let draining =
        Instance { stage: Stage::Deleting(NOW), held: Some(30 * SECOND), ..serving(0, 1, GOOD) };
    let after =
        |instance: &Instance, time| next(&steady(0), std::slice::from_ref(instance), NOW + time).0;
    assert_eq!(after(&draining, 29 * SECOND), []);
    assert_eq!(after(&draining, 30 * SECOND), [Move::Stop { slot: slot(0, 1), drained: false }]);
    assert_eq!(
        after(&Instance { held: None, ..draining }, SECOND),
        [Move::Stop { slot: slot(0, 1), drained: true }]
    );
}

#[test]
fn the_old_instance_is_retired_only_after_the_new_one_has_joined() {
    let (old, other) = (serving(0, 1, OLD), serving(1, 1, OLD));
    let joining = Instance { joined: false, ..serving(0, 2, NEW) };
    assert_eq!(
        moves(&trying(2, &[]), &[old.clone(), other.clone()]),
        [batch(&[0]), Move::Start(0)]
    );
    assert_eq!(moves(&trying(2, &[0]), &[old.clone(), joining, other.clone()]), []);
    assert_eq!(
        moves(&trying(2, &[0]), &[old, serving(0, 2, NEW), other]),
        [Move::Retire(slot(0, 1))]
    );
}

#[test]
fn the_old_instance_stays_while_a_balancer_rejects_the_new_one() {
    let next = |lasting| {
        let rejection = Some(BalancerRejection { reason: "no".to_owned(), lasting });
        next(
            &trying(1, &[0]),
            &[serving(0, 1, OLD), Instance { rejection, ..serving(0, 2, NEW) }],
            NOW,
        )
    };
    assert_eq!(next(false), (vec![], Verdict::Rolling));
    assert_eq!(
        next(true),
        (vec![], Verdict::Unhealthy { index: 0, reason: "the rollout is blocked: no".into() })
    );
}

#[test]
fn a_blocked_rollout_keeps_an_unhealthy_old_instance_and_retires_an_unwanted_new_one() {
    let rejection = |on| {
        let rejection = Some(BalancerRejection { reason: "no".to_owned(), lasting: true });
        Instance { rejection, ..serving(0, 2, on) }
    };
    assert_eq!(moves(&trying(1, &[0]), &[crashing(serving(0, 1, OLD)), rejection(NEW)]), []);
    for (goal, old) in [(trying(1, &[]), OLD), (steady(1), GOOD)] {
        let instances = [serving(0, 1, old), rejection(FAILED)];
        assert_eq!(
            next(&goal, &instances, NOW),
            (vec![Move::Retire(slot(0, 2))], Verdict::Working)
        );
    }
}

#[test]
fn with_fixed_ports_the_old_instance_stops_first() {
    let on = |index, port| Instance { port: Some(port), ..serving(index, 1, OLD) };
    let goal = |batch| Goal { first_port: Some(9100), ..trying(2, batch) };
    assert_eq!(
        moves(&goal(&[]), &[on(0, 9100), on(1, 9101)]),
        [batch(&[0]), Move::Retire(slot(0, 1))]
    );
    assert_eq!(moves(&goal(&[0]), &[on(1, 9101)]), [Move::Start(0)]);
}

#[test]
fn the_next_batch_waits_for_all_of_the_last_and_begins_with_the_unhealthy() {
    let goal = Goal { batch_size: 2, ..trying(5, &[0, 1]) };
    let mut instances: Vec<_> =
        (0..5).map(|at| serving(at, 1, if at < 2 { NEW } else { OLD })).collect();
    instances[4].process.state = ProcessState::Unhealthy;
    assert_eq!(moves(&goal, &instances), [batch(&[2, 4]), Move::Start(2), Move::Start(4)]);
    instances[1] = starting(1, 1, NEW);
    assert_eq!(moves(&goal, &instances), []);
}

fn crashing(mut instance: Instance) -> Instance {
    let process = &mut instance.process;
    (process.state, process.crashes, process.reason) =
        (ProcessState::Crashed, 3, Some("exited".into()));
    instance
}

#[test]
fn a_crash_loop_halts_a_new_version_and_not_the_good_one() {
    let reject = || Move::Reject { slot: slot(0, 1), reason: "exited".to_owned() };
    let halt = || Move::Halt { index: 0, reason: "exited".to_owned() };
    assert_eq!(moves(&steady(1), &[crashing(starting(0, 1, GOOD))]), [reject()]);
    assert_eq!(moves(&trying(1, &[0]), &[crashing(starting(0, 1, NEW))]), [reject(), halt()]);
    assert_eq!(
        moves(&trying(2, &[0]), &[crashing(serving(0, 1, NEW)), serving(1, 1, OLD)]),
        [halt()]
    );
}

#[test]
fn a_halted_rollout_reverts_its_last_batch_and_crashed_instances_and_scales_on_the_good_version() {
    let instances = [
        serving(0, 2, FAILED),
        crashing(serving(1, 2, FAILED)),
        serving(2, 2, FAILED),
        serving(3, 1, GOOD),
        Instance { stage: Stage::CreateFailed, ..starting(3, 2, FAILED) },
    ];
    assert_eq!(
        moves(&halted(5, &[2, 3]), &instances),
        [Move::Retire(slot(3, 2)), Move::Start(4), Move::Start(1), Move::Start(2)]
    );
}

#[test]
fn a_waiting_rollout_keeps_a_new_instance_that_has_crashed_once() {
    let mut instances = [serving(0, 2, FAILED), crashing(serving(1, 2, FAILED))];
    instances[0].process.crashes = 1;
    assert_eq!(moves(&goal(2, VersionChoice::Holding), &instances), [Move::Start(1)]);
    assert_eq!(moves(&halted(2, &[]), &instances), [Move::Start(0), Move::Start(1)]);
}

#[test]
fn a_scale_up_does_not_wait_for_a_new_version_that_has_yet_to_serve() {
    let (old, new) = (serving(0, 1, OLD), starting(0, 2, NEW));
    let goal = trying(2, &[0]);
    assert_eq!(
        next(&goal, &[old.clone(), new.clone()], NOW),
        (vec![Move::FallBack(1)], Verdict::Working)
    );
    assert_eq!(moves(&goal, &[old.clone(), new.clone(), starting(1, 1, OLD)]), []);
    assert_eq!(next(&goal, &[old, new, serving(1, 1, OLD)], NOW), (vec![], Verdict::Rolling));
    assert_eq!(moves(&goal, &[serving(0, 2, NEW)]), [Move::Start(1)]);
}

#[test]
fn added_indices_that_got_the_good_version_are_replaced_one_batch_at_a_time() {
    let goal = Goal { batch_replaces: false, ..trying(2, &[0, 1]) };
    let instances = [serving(0, 1, OLD), serving(1, 1, OLD)];
    assert_eq!(moves(&goal, &instances), [batch(&[0]), Move::Start(0)]);
}

#[test]
fn indices_that_come_with_a_new_version_are_its_first_batch() {
    let first = Move::Batch { indices: [1].into(), replaces: false };
    assert_eq!(moves(&trying(2, &[]), &[serving(0, 1, OLD)]), [first, Move::Start(1)]);
    let fixed = Goal { first_port: Some(9100), batch_replaces: false, ..trying(1, &[0]) };
    assert_eq!(
        next(&fixed, &[starting(0, 1, NEW)], NOW).1,
        Verdict::Working,
        "its count is not up yet"
    );
}

#[test]
fn one_instance_is_restarted_although_another_is_unhealthy() {
    let instances = [crashing(serving(0, 1, GOOD)), serving(1, 1, OLD)];
    assert_eq!(moves(&trying(2, &[]), &instances), [batch(&[1]), Move::Start(1)]);
}

#[test]
fn a_scale_down_does_not_wait_for_a_slow_start() {
    assert_eq!(moves(&steady(0), &[starting(0, 1, GOOD)]), [Move::Abandon(slot(0, 1))]);
}

/// Applies a move, simulating a world in which every step succeeds immediately.
fn apply_move(goal: &mut Goal, instances: &mut Vec<Instance>, step: &Move) {
    let mut change = |slot: &Slot, change: fn(&mut Instance)| {
        instances.iter_mut().filter(|i| i.slot == *slot).for_each(change);
    };
    match step {
        Move::Batch { indices, .. } => goal.batch.clone_from(indices),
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
                ..serving(index, 2, NEW)
            });
        }
        other => panic!("{other:?} where nothing fails"),
    }
}

proptest! {
    #[test]
    fn any_rollout_reaches_the_desired_instances_without_losing_capacity(
        before in 0..6_u16, count in 0..6_u32, batch in 1..4_usize, first_port in proptest::option::of(98..103_u16),
    ) {
        let old = |index: u16| Instance { port: Some(100 + index), ..serving(index.into(), 1, OLD) };
        let mut instances: Vec<_> = (0..before).map(old).collect();
        let version_choice = VersionChoice::Trying { fallback: false };
        let mut goal = Goal { first_port, batch_size: batch, ..goal(count, version_choice) };
        for round in 0.. {
            prop_assert!(round < 100, "it does not end");
            let (moves, verdict) = next(&goal, &instances, NOW);
            if verdict == Verdict::Steady {
                break;
            }
            for step in &moves {
                apply_move(&mut goal, &mut instances, step);
            }
            let up = instances.iter().filter(|instance| instance.is_serving()).count();
            let may_be_down = if first_port.is_some() && count <= before.into() { batch } else if first_port.is_some() { usize::MAX } else { 0 };
            prop_assert!(up.saturating_add(may_be_down) >= usize::from(before).min(count as usize));
        }
        instances.sort_by_key(|instance| instance.slot);
        let ended: Vec<_> = instances.iter().map(|instance| (instance.slot.index, instance.current)).collect();
        prop_assert_eq!(ended, (0..count).map(|index| (index, true)).collect::<Vec<_>>());
    }
}
