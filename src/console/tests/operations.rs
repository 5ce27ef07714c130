//! Tests of operations: grouping steps, cancelling, retrying, and quitting while one runs.

use super::shop::*;
use crate::{
    console::{
        message::Message,
        state::{Console, Effect, step_groups},
    },
    kinds::service,
    model::{Action, Ending, Id, Operation, Outcome, StepReport, StepState, TargetReport, Verb},
    ops::{Edit, Summary},
    store::keys,
};

fn finish(console: &mut Console, outcome: Outcome) -> Vec<Effect> {
    let summary = Summary { outcome, ..Summary::default() };
    console.update(Message::Finished(last_job(console), Box::new(Ok(summary))));
    console.update(Message::Tick)
}

#[test]
fn the_agent_s_steps_are_under_the_operation_that_waited_for_them() {
    let console = shop();
    let groups = step_groups::groups(&console);
    let shape: Vec<_> = groups.iter().map(|it| (it.operation.id, it.ended.len())).collect();
    assert_eq!(shape, [(REFRESH, 1), (FAILED_SET, 1), (Id(2), 1)]);
    assert_eq!([1, 2].map(|at| step_groups::attempt(&console, groups[at].ended[0])), [2, 1]);
}

#[test]
fn deleting_a_failed_instance_does_not_affect_the_attempt_count() {
    let mut console = shop();
    let steps = [
        (Action::Create, StepState::Failed, 8),
        (Action::Delete, StepState::Done, 6),
        (Action::Create, StepState::Done, 4),
        (Action::Create, StepState::Done, 2),
    ]
    .map(|(action, state, when)| {
        StepReport::running(at("service.api[7]"), action, ago(when)).ended(
            state,
            ago(when - 1),
            None,
        )
    });
    let set = Operation {
        recent: steps.clone().into(),
        ..Operation::new(Id(9), Verb::Set, "service.api".into(), "ci".into(), ago(8))
    };
    commit(&mut console, |txn| _ = txn.put(keys::operation(set.id), &set));
    assert_eq!(steps.map(|step| step_groups::attempt(&console, &step)), [1, 1, 2, 1]);
}

#[test]
fn only_cancelling_someone_else_s_operation_asks_for_confirmation() {
    let mut console = shop();
    assert_eq!(press(&mut console, "x\r"), []);
    assert_eq!(press(&mut console, "xy"), [Effect::CancelOther(REFRESH)]);
    press(&mut console, "c");
    assert_eq!(press(&mut console, "x"), [Effect::Cancel(last_job(&console))]);
}

#[test]
fn a_key_acts_only_on_the_selected_operation_even_after_it_is_removed() {
    let mut console = shop();
    assert_eq!(press(&mut console, "2jxy"), [], "it has ended");
    assert_eq!(requests(&mut console, "t"), [change("service.worker", Edit::Retry)]);
    commit(&mut console, |txn| _ = txn.remove(keys::operation(FAILED_SET)));
    assert_eq!(press(&mut console, "xyt"), []);
}

#[test]
fn a_check_s_findings_stay_while_the_agent_s_write_keeps_failing() {
    let mut console = shop();
    press(&mut console, "C");
    let failing = TargetReport {
        error: Some("refused".into()),
        ..TargetReport::empty(at("route.shop[edge-b]"), NOW)
    };
    let found = TargetReport {
        check: true,
        at: ago(1),
        create: [service::endpoint(9102)].into(),
        ..failing.clone()
    };
    let check = Operation {
        targets: vec![found],
        ..Operation::new(Id(7), Verb::Check, String::new(), "ci".into(), NOW)
    };
    console.update(Message::Progress(last_job(&console), Box::new(check)));
    commit(&mut console, |txn| _ = txn.put(keys::target(&failing.address), &failing));
    assert!(screen(&mut console, 250, 60).contains("+    ✗ refused"));
    assert_eq!(console.listing.condition(&at("route.shop")).unwrap().word(), "drifted");
}

#[test]
fn a_retry_with_nothing_left_does_not_reconcile_the_whole_stack() {
    let mut console = shop();
    let ending = Some(Ending { at: NOW, outcome: Outcome::Cancelled, message: String::new() });
    let delete = Operation {
        ending,
        ..Operation::new(Id(8), Verb::Delete, "file.gone".into(), "ci".into(), NOW)
    };
    commit(&mut console, |txn| _ = txn.put(keys::operation(delete.id), &delete));
    assert_eq!(requests(&mut console, "2jt"), []);
    assert_eq!(notice(&console), "this delete has nothing left to retry");
}

#[test]
fn quitting_during_an_operation_asks_what_to_do_with_it() {
    let mut console = shop();
    press(&mut console, "cq\r");
    assert_eq!((finish(&mut console, Outcome::Done), console.quitting), (vec![], false));
    press(&mut console, "cqw");
    finish(&mut console, Outcome::Failed);
    assert!(!console.quitting, "a failure has to be seen");
    assert!(press(&mut console, "cqy").contains(&Effect::Cancel(last_job(&console))));
    assert!(!console.quitting);
    finish(&mut console, Outcome::Cancelled);
    assert!(console.quitting);
}

#[test]
fn the_console_suspends_only_after_its_own_steps_finish() {
    let mut console = shop();
    assert!(!press(&mut console, "c\x1aw").contains(&Effect::Suspend));
    assert_eq!(finish(&mut console, Outcome::Done), [Effect::Suspend]);
}

#[test]
fn a_new_dialog_takes_no_keys_from_an_open_prompt() {
    let mut console = shop();
    press(&mut console, "/");
    console.update(Message::Show("news".into(), Vec::new()));
    press(&mut console, "any\r");
    assert_eq!((&*console.listing.shape().filter.text, console.dialogs.len()), ("any", 1));
}
