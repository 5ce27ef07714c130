use serde_json::json;

use super::world::{InjectedFault, World};
use crate::{
    engine::{decision::Cause, step_result::StepResult},
    model::Action,
};

#[tokio::test]
async fn creates_go_in_dependency_order_and_deletes_in_reverse() {
    let world = World::new().await;
    for (name, needs) in [("a", &["b"][..]), ("b", &["c"]), ("c", &[])] {
        world.declare(name, json!({}), needs).await;
    }
    world.apply().await;
    assert_eq!(world.take_calls(), ["create c", "create b", "create a"]);
    assert_eq!(world.plan().await.0.steps, []);
    for name in ["a", "b", "c"] {
        world.undeclare(name).await;
    }
    world.apply().await;
    assert_eq!(world.take_calls(), ["delete a", "delete b", "delete c"]);
    assert!(world.state().await.entries.is_empty());
}

#[tokio::test]
async fn an_output_is_unknown_in_the_plan_and_filled_in_on_apply() {
    let world = World::new().await;
    world.declare("a", json!({"value": 7}), &[]).await;
    world.declare("b", json!({"value": "${{ thing.a.serial }}"}), &["a"]).await;
    let (plan, _) = world.plan().await;
    assert_eq!(
        (plan.steps[1].certain, &plan.steps[1].edits[1].to),
        (false, &Some(json!("(known after apply)")))
    );
    world.apply().await;
    world.declare("a", json!({"value": 8}), &[]).await;
    world.apply().await;
    assert_eq!(world.things.lock()["b"], "a:8");
    assert_eq!(world.plan().await.0.steps, []);
}

#[tokio::test]
async fn dependents_of_an_interrupted_step_are_planned_with_it() {
    let world = World::new().await;
    world.declare("a", json!({"value": 1}), &[]).await;
    world.declare("b", json!({"value": "${{ thing.a.serial }}"}), &["a"]).await;
    world.apply().await;
    world.declare("a", json!({"value": 2}), &[]).await;
    world.trouble("a", Some(InjectedFault::LoseReply));
    world.apply().await;
    world.trouble("a", None);
    world.apply().await;
    assert_eq!(world.things.lock()["b"], "a:2");
    assert_eq!(world.plan().await.0.steps, []);
}

#[tokio::test]
async fn a_failure_stops_only_its_dependents() {
    let world = World::new().await;
    for (name, needs) in [("a", &[][..]), ("b", &["a"]), ("c", &["b"]), ("d", &[])] {
        world.declare(name, json!({}), needs).await;
    }
    world.trouble("a", Some(InjectedFault::Fail));
    let mut results = world.apply().await;
    results.sort_by(|a, b| a.0.cmp(&b.0));
    let expected = [
        StepResult::Failed("refused".to_owned()),
        StepResult::Skipped("thing.a did not succeed".to_owned()),
        StepResult::Skipped("thing.b did not succeed".to_owned()),
        StepResult::Done(Action::Create),
    ];
    assert_eq!(results.into_iter().map(|(_, result)| result).collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_replacement_creates_first_and_tracks_an_old_copy_whose_delete_failed() {
    let world = World::new().await;
    world.declare("a", json!({"id": "old"}), &[]).await;
    world.apply().await;
    world.declare("a", json!({"id": "new"}), &[]).await;
    world.trouble("old", Some(InjectedFault::Fail));
    world.apply().await;
    assert_eq!(world.copies("a").await.len(), 2);
    world.trouble("old", None);
    world.apply().await;
    assert_eq!(
        world.take_calls(),
        ["create old", "create new", "delete old", "delete old", "read new"]
    );
    assert_eq!(world.copies("a").await.len(), 1);
}

#[tokio::test]
async fn a_renamed_record_keeps_its_resource() {
    let world = World::new().await;
    world.declare("a", json!({"id": "x", "value": 1}), &[]).await;
    world.apply().await;
    world.undeclare("a").await;
    world.declare("b", json!({"id": "x", "value": 2}), &[]).await;
    world.apply().await;
    assert_eq!(world.take_calls(), ["create x", "update x"]);
    assert_eq!(world.things.lock()["x"], 2);
    assert_eq!(world.plan().await.0.steps, []);
}

#[tokio::test]
async fn no_resource_has_two_owners() {
    let world = World::new().await;
    world.declare("a", json!({"id": "x"}), &[]).await;
    world.apply().await;
    world.declare("b", json!({"id": "x", "adopt": true}), &[]).await;
    assert_eq!(
        world.apply().await,
        [("b".to_owned(), StepResult::Failed("x belongs to thing.a".to_owned()))]
    );
}

#[tokio::test]
async fn an_external_resource_is_read_and_never_changed() {
    let world = World::new().await;
    world.things.lock().insert("a".to_owned(), json!("theirs"));
    world.declare("a", json!({"external": true}), &[]).await;
    world.apply().await;
    assert_eq!(world.plan().await.0.steps, []);
    world.undeclare("a").await;
    world.apply().await;
    assert_eq!(world.take_calls(), ["read a"]);
    assert_eq!(world.things.lock()["a"], "theirs");
    assert_eq!(world.copies("a").await, []);
}

#[tokio::test]
async fn a_partial_failure_keeps_the_entry_and_the_next_apply_retries() {
    let world = World::new().await;
    world.declare("a", json!({}), &[]).await;
    world.trouble("a", Some(InjectedFault::Unhealthy));
    assert!(!world.apply().await[0].1.succeeded());
    let (plan, state) = world.plan().await;
    assert_eq!(state.entries.values().next().unwrap().problems, ["ill"]);
    assert_eq!((plan.steps[0].action, plan.steps[0].cause), (Action::Update, Cause::Retry));
    world.trouble("a", None);
    world.apply().await;
    assert_eq!(world.plan().await.0.steps, []);
}

#[tokio::test]
async fn a_step_whose_record_has_changed_is_skipped_with_its_dependents() {
    let world = World::new().await;
    world.declare("a", json!({}), &[]).await;
    world.declare("b", json!({}), &["a"]).await;
    world.declare("c", json!({}), &[]).await;
    let planned = world.plan().await;
    world.declare("a", json!({"value": 1}), &[]).await;
    world.operator("late").await.execute(&planned).await;
    assert_eq!(world.take_calls(), ["create c"]);
}
