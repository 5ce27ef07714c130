use serde_json::json;

use super::world::{InjectedFault, World, at};
use crate::{
    engine::{decision::Cause, planned_step::Step},
    model::{Action, Observation},
};

/// `b` depends on `a`; `c` is independent.
async fn applied() -> World {
    let world = World::new().await;
    for (name, needs) in [("a", &[][..]), ("b", &["a"]), ("c", &[])] {
        world.declare(name, json!({}), needs).await;
    }
    world.apply().await;
    world.take_calls();
    world
}

async fn shown_steps(world: &World) -> Vec<(String, Action, Cause)> {
    let steps = world.plan().await.0.steps.into_iter().filter(Step::is_shown);
    steps.map(|step| (step.address.name().to_owned(), step.action, step.cause)).collect()
}

#[tokio::test]
async fn storing_drift_changes_neither_records_nor_entries() {
    let world = applied().await;
    let before = world.state().await;
    world.things.lock().insert("c".to_owned(), json!(9));
    assert_eq!(world.refresh().await.drifted, [at("c")].into());
    let after = world.state().await;
    assert_eq!((after.records, after.entries), (before.records, before.entries));
    assert_eq!(world.things.lock()["c"], 9);
    assert_eq!(shown_steps(&world).await, [("c".to_owned(), Action::Update, Cause::Drift)]);
}

#[tokio::test]
async fn absent_drops_the_entry_and_its_edges_and_apply_restores_both() {
    let world = applied().await;
    world.things.lock().remove("a");
    world.refresh().await;
    let state = world.state().await;
    assert!(
        state.entry(&at("a")).is_none() && state.entry(&at("b")).unwrap().dependencies.is_empty()
    );
    assert_eq!(shown_steps(&world).await, [("a".to_owned(), Action::Create, Cause::Drift)]);
    world.take_calls();
    world.apply().await;
    assert_eq!(world.take_calls(), ["create a"]);
    assert_eq!(world.state().await.entry(&at("b")).unwrap().dependencies, [at("a")].into());
}

#[tokio::test]
async fn unknown_changes_nothing_and_stops_no_other_read() {
    let world = applied().await;
    let before = world.state().await.entries;
    world.things.lock().remove("a");
    world.trouble("a", Some(InjectedFault::Unreadable));
    let findings = world.refresh().await;
    assert_eq!((findings.read, findings.unknown), (3, [(at("a"), "forbidden".to_owned())].into()));
    assert_eq!(world.state().await.entries, before);
    assert_eq!(shown_steps(&world).await, []);
}

#[tokio::test]
async fn a_later_healthy_read_clears_an_unhealthy_one() {
    let world = applied().await;
    world.trouble("c", Some(InjectedFault::Unhealthy));
    assert_eq!(world.refresh().await.unhealthy, [at("c")].into());
    assert_eq!(shown_steps(&world).await, [("c".to_owned(), Action::Update, Cause::Retry)]);
    world.trouble("c", None);
    world.refresh().await;
    assert_eq!(shown_steps(&world).await, []);
}

#[tokio::test]
async fn a_cancelled_refresh_stops_at_once_and_keeps_what_it_learned() {
    let world = applied().await;
    world.trouble("a", Some(InjectedFault::Hang));
    let operator = world.operator("test").await;
    let cancel = async {
        operator
            .progress
            .watch()
            .wait_for(|operation| operation.stage.is_some_and(|stage| stage.done == 2))
            .await
            .unwrap();
        operator.cancel.cancel();
    };
    let (findings, ()) = tokio::join!(operator.refresh(true), cancel);
    assert_eq!(findings.read, 2);
    assert_eq!(
        world.state().await.observations.into_keys().collect::<Vec<_>>(),
        [at("b"), at("c")]
    );
}

#[tokio::test]
async fn a_check_writes_nothing() {
    let world = applied().await;
    let before = world.state().await.revision;
    world.things.lock().clear();
    assert_eq!(world.operator("test").await.refresh(false).await.drifted.len(), 3);
    assert_eq!(world.state().await.revision, before);
}

#[tokio::test]
async fn a_read_that_a_step_has_overtaken_is_not_stored() {
    let world = applied().await;
    world.trouble("c", Some(InjectedFault::Hang));
    let overtake = async {
        world.called("read c").await;
        world.declare("c", json!({"id": "moved"}), &[]).await;
        let mut planned = world.plan().await;
        planned.0.steps.truncate(1);
        world.operator("quick").await.execute(&planned).await;
        world.things.lock().remove("c");
        world.trouble("c", None);
    };
    tokio::join!(world.refresh(), overtake);
    let state = world.state().await;
    assert_eq!(state.copies(&at("c")).count(), 2);
    assert!(state.observations.values().all(|seen| seen.observation != Observation::Absent));
    assert_eq!(state.observations.len(), 2);
}
