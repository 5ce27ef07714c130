use std::time::Duration;

use serde_json::{Value, json};

use super::world::{InjectedFault, World, at};
use crate::{
    engine::step_result::StepResult,
    model::{
        Action, StepReport, StepState,
        StepStatus::{self, *},
    },
};

type Copies = Vec<(Value, Option<StepStatus>)>;

fn copies(of: &[(u32, Option<StepStatus>)]) -> Copies {
    of.iter().map(|&(value, status)| (json!(value), status)).collect()
}

/// Returns a world in which the next apply runs one step of this kind on `a`.
async fn before(verb: &str) -> World {
    let world = World::new().await;
    if verb != "create" {
        world.declare("a", json!({"value": 1}), &[]).await;
        world.apply().await;
        world.take_calls();
    }
    match verb {
        "delete" => world.undeclare("a").await,
        _ => world.declare("a", json!({"value": 2, "external": verb == "read"}), &[]).await,
    }
    world
}

/// Returns the snapshot while the step is in flight, and after it has finished with the given
/// fault.
async fn observe(verb: &str, ending: Option<InjectedFault>) -> (Copies, Copies) {
    let world = before(verb).await;
    world.trouble("a", Some(InjectedFault::Hang));
    let look = async {
        world.called(&format!("{verb} a")).await;
        let in_flight = world.copies("a").await;
        world.trouble("a", ending);
        in_flight
    };
    let (_, in_flight) = tokio::join!(world.apply(), look);
    assert!(world.state().await.claims.is_empty());
    (in_flight, world.copies("a").await)
}

#[tokio::test]
async fn each_step_leaves_the_snapshot_as_the_journals_table_says() {
    let (old, new) = (copies(&[(1, None)]), copies(&[(2, None)]));
    let table = [
        ("create", copies(&[(2, Some(Creating))]), &new, &vec![], InjectedFault::Fail),
        ("update", copies(&[(1, None), (2, Some(Updating))]), &new, &old, InjectedFault::Fail),
        ("read", copies(&[(1, None), (2, Some(Reading))]), &new, &old, InjectedFault::Unreadable),
        ("delete", copies(&[(1, Some(Deleting))]), &vec![], &old, InjectedFault::Fail),
    ];
    for (verb, in_flight, success, failure, trouble) in table {
        assert_eq!(observe(verb, None).await, (in_flight.clone(), success.clone()), "{verb}");
        assert_eq!(
            observe(verb, Some(trouble)).await,
            (in_flight, failure.clone()),
            "failed {verb}"
        );
    }
}

#[tokio::test]
async fn a_lost_reply_is_resolved_by_reading_and_not_by_repeating() {
    for verb in ["create", "update", "delete"] {
        let world = before(verb).await;
        world.trouble("a", Some(InjectedFault::LoseReply));
        world.apply().await;
        let state = world.state().await;
        assert!(state.is_interrupted(state.entry(&at("a")).unwrap()), "{verb}");
        world.trouble("a", Some(InjectedFault::Unreadable));
        assert!(!world.apply().await[0].1.succeeded());
        assert_eq!(world.state().await.entries, state.entries);
        world.trouble("a", None);
        assert!(world.apply().await.iter().all(|(_, result)| result.succeeded()));
        assert_eq!(world.take_calls(), [&format!("{verb} a"), "read a", "read a"]);
        assert_eq!(world.plan().await.0.steps, []);
    }
}

#[tokio::test]
async fn a_step_that_timed_out_without_effect_is_done_again() {
    let world = before("create").await;
    world.trouble("a", Some(InjectedFault::Hang));
    let mut hasty = world.operator("hasty").await;
    hasty.limits.timeout = Some(Duration::from_millis(20));
    hasty.apply().await;
    assert_eq!(world.copies("a").await, copies(&[(2, Some(Creating))]));
    world.trouble("a", None);
    assert_eq!(world.apply().await[0].1, StepResult::Done(Action::Create));
    assert_eq!(world.things.lock()["a"], 2);
}

#[tokio::test]
async fn steps_run_in_parallel_up_to_the_limit() {
    let world = World::new().await;
    let names = ["a", "b", "c", "d", "e"];
    for name in names {
        world.declare(name, json!({}), &[]).await;
        world.trouble(name, Some(InjectedFault::Hang));
    }
    let mut operator = world.operator("test").await;
    operator.limits.parallel = 3;
    let look = async {
        world.calls.subscribe().wait_for(|calls| calls.len() >= 3).await.unwrap();
        assert_eq!(world.state().await.claims.len(), 3);
        // Steps in flight finish, and no more start.
        operator.cancel.cancel();
        world.troubles.send_modify(std::collections::BTreeMap::clear);
    };
    let (results, ()) = tokio::join!(operator.apply(), look);
    assert_eq!(results.iter().filter(|(_, result)| result.succeeded()).count(), 3);
    assert_eq!((world.things.lock().len(), world.take_calls().len()), (3, 3));
}

#[tokio::test]
async fn a_claim_blocks_only_its_own_entry_and_names_its_owner() {
    let world = before("create").await;
    world.trouble("a", Some(InjectedFault::Hang));
    let (ana, ben) = (world.operator("ana").await, world.operator("ben").await);
    let second = async {
        world.called("create a").await;
        world.declare("a", json!({"value": 3}), &[]).await;
        world.declare("b", json!({}), &[]).await;
        let mut hasty = world.operator("hasty").await;
        hasty.limits.timeout = Some(Duration::from_millis(20));
        let mut planned = world.plan().await;
        planned.0.steps.retain(|step| step.address == at("a"));
        assert_eq!(
            hasty.execute(&planned).await[0].1,
            StepResult::Failed("still claimed by ana after 20ms".to_owned())
        );
        let release = async {
            let waits = |step: &StepReport| {
                step.state == StepState::Waiting && step.note.as_deref() == Some("for ana")
            };
            ben.progress
                .watch()
                .wait_for(|operation| operation.active.iter().any(waits))
                .await
                .unwrap();
            world.called("create b").await;
            world.trouble("a", None);
        };
        tokio::join!(ben.apply(), release);
    };
    tokio::join!(ana.apply(), second);
    assert_eq!(world.take_calls(), ["create a", "create b", "update a"]);
    assert_eq!(world.copies("a").await, copies(&[(3, None)]));
}

#[tokio::test]
async fn a_former_owners_result_is_refused() {
    let world = before("create").await;
    world.trouble("a", Some(InjectedFault::Hang));
    let former = world.operator("former").await;
    let depose = async {
        world.called("create a").await;
        former.session.close().await;
        world.trouble("a", None);
    };
    let (results, ()) = tokio::join!(former.apply(), depose);
    assert!(!results[0].1.succeeded());
    assert_eq!(world.copies("a").await, copies(&[(2, Some(Creating))]));
}

#[tokio::test]
async fn two_operators_with_one_plan_take_each_step_once() {
    let world = World::new().await;
    for n in 0..20 {
        world.declare(&format!("t{n}"), json!({}), if n > 0 { &["t0"] } else { &[] }).await;
    }
    let planned = world.plan().await;
    let (ana, ben) = (world.operator("ana").await, world.operator("ben").await);
    let (hers, his) = tokio::join!(ana.execute(&planned), ben.execute(&planned));
    assert!(hers.iter().chain(&his).all(|(_, result)| result.succeeded()));
    assert_eq!(world.take_calls().len(), 20);
}
