//! Races that random edits and faults meet too rarely. Each is staged, and the seed varies its
//! timing. An odd seed gives a shared store.

use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    operator::{self, SERVICES},
    run,
    scenario::{Scenario, Script, lacks_members},
    world::{EDGE, FRONT, Model},
};
use crate::fuzz;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Race {
    RestartBalancerAndScaleDown,
    ScaleDownDuringOutage,
    OutageAfterRouteMoved,
    DeleteRouteAfterOutage,
    ReplaceWhileBalancerHangs,
    DeleteRouteWhileBalancerHangs,
}

impl Scenario {
    pub async fn race(&mut self, race: Race) {
        match race {
            Race::RestartBalancerAndScaleDown => self.restart_balancer_and_scale_down().await,
            Race::ScaleDownDuringOutage => self.scale_down_during_outage().await,
            Race::OutageAfterRouteMoved => self.outage_after_route_moved().await,
            Race::DeleteRouteAfterOutage => self.delete_route_after_outage().await,
            Race::ReplaceWhileBalancerHangs => self.replace_while_balancer_hangs().await,
            Race::DeleteRouteWhileBalancerHangs => self.delete_route_while_balancer_hangs().await,
        }
    }

    async fn pause(&self, longest_ms: u64) {
        let pause = self.world.model().millis(longest_ms);
        sleep(pause).await;
    }

    async fn until(&self, holds: impl Fn(&Model) -> bool) {
        let poll = async {
            while !holds(&self.world.model()) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(30 * SECOND, poll).await.unwrap();
    }

    /// Takes the store from the agent for `lasts`.
    async fn outage(&self, lasts: Duration) {
        self.world.expire_agent_leases();
        sleep(Duration::from_millis(15)).await;
        self.world.model().store_is_down = true;
        sleep(lasts).await;
        self.world.model().store_is_down = false;
    }

    async fn restart_balancer_and_scale_down(&mut self) {
        self.start_small(2, FRONT).await;
        self.operator.restart = Some(("balancer.front", None));
        self.operator.spec(SERVICES[0])["instances"] = 1.into();
        self.converge().await;
    }

    /// An instance becomes healthy while its balancer hangs, so no binding records it. It joins the
    /// pool during an outage, and is retired while the balancer hangs again.
    async fn scale_down_during_outage(&mut self) {
        self.start_small(1, EDGE).await;
        self.world.model().hung.insert(EDGE.to_owned());
        self.operator.spec(SERVICES[0])["instances"] = 2.into();
        self.apply().await;
        sleep(Duration::from_secs(3)).await;
        self.world.expire_agent_leases();
        sleep(Duration::from_millis(15)).await;
        self.world.model().store_is_down = true;
        self.world.model().hung.clear();
        self.expect(Duration::from_secs(10), |model| lacks_members(model, EDGE, 2)).await;
        self.operator.spec(SERVICES[0])["instances"] = 1.into();
        self.apply().await;
        self.world.model().hung.insert(EDGE.to_owned());
        self.world.model().store_is_down = false;
        sleep(Duration::from_secs(15)).await;
        self.world.model().hung.clear();
        self.converge().await;
    }

    async fn outage_after_route_moved(&mut self) {
        self.start_small(1, EDGE).await;
        self.operator.specs.insert(SERVICES[1], operator::web(1, &json!("auto"), 1, false));
        self.converge().await;
        self.operator.spec("route.shop")["service"] = "api".into();
        self.apply().await;
        let binding = "route.shop[edge]".parse().unwrap();
        self.until(|model| {
            model
                .state
                .copies(&binding)
                .all(|it| it.step.is_none() && it.inputs["service"] == "api")
        })
        .await;
        self.outage(3 * SECOND).await;
        self.converge().await;
    }

    /// A read that began during the outage is answered after the route has been deleted.
    async fn delete_route_after_outage(&mut self) {
        self.start_small(1, EDGE).await;
        sleep(30 * SECOND).await;
        self.world.model().hung.insert(EDGE.to_owned());
        self.outage(Duration::from_millis(600)).await;
        self.operator.deleted.push("route.shop");
        self.apply().await;
        sleep(4 * SECOND).await;
        self.pause(1000).await;
        self.world.model().hung.clear();
        self.converge().await;
    }

    /// A job that is about to add an instance waits, while a sick instance takes over its port.
    async fn replace_while_balancer_hangs(&mut self) {
        self.start_small(1, EDGE).await;
        let web = self.operator.spec(SERVICES[0]);
        (web["port"], web["instances"]) = (9000.into(), 0.into());
        self.converge().await;
        self.operator.spec(SERVICES[0])["instances"] = 1.into();
        self.apply().await;
        self.until(|model| model.has_been_healthy.iter().any(|it| it.port() == 9000)).await;
        self.world.model().hung.insert(EDGE.to_owned());
        self.pause(800).await;
        self.operator.deploy(SERVICES[0], "hang");
        self.apply().await;
        self.until(|model| model.has_been_healthy.iter().all(|it| it.port() != 9000)).await;
        self.world.model().hung.clear();
        sleep(2 * SECOND).await;
        self.operator.deploy(SERVICES[0], "serve");
        self.converge().await;
    }

    /// The route's first job is still waiting when the route is deleted.
    async fn delete_route_while_balancer_hangs(&mut self) {
        self.start_small(1, EDGE).await;
        self.world.model().hung.insert(EDGE.to_owned());
        self.operator.specs.insert("route.admin", operator::route("web", "/admin", &[EDGE]));
        self.apply().await;
        self.pause(2000).await;
        self.operator.deleted.push("route.admin");
        self.apply().await;
        self.pause(2000).await;
        self.world.model().hung.clear();
        self.converge().await;
    }
}

/// Plays the race with `count` seeds, which all have a shared store if `is_shared`.
fn check(race: Race, count: u64, is_shared: bool) {
    let failures = fuzz::in_parallel(0..count, |number| {
        let seed = if is_shared { 2 * number + 1 } else { number };
        Some(format!("seed {seed}: {}", run(seed, Script::Race(race), None).broken?))
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn an_instance_is_drained_from_a_balancer_that_is_restarting() {
    check(Race::RestartBalancerAndScaleDown, 4, false);
}

#[test]
fn a_member_that_was_added_during_a_store_outage_is_removed_later() {
    check(Race::ScaleDownDuringOutage, 1, true);
}

#[test]
fn a_store_outage_does_not_refill_a_route_with_its_previous_service() {
    check(Race::OutageAfterRouteMoved, 8, true);
}

#[test]
fn a_read_from_a_store_outage_does_not_refill_a_deleted_route() {
    check(Race::DeleteRouteAfterOutage, 8, true);
}

#[test]
fn a_slow_job_does_not_add_an_instance_that_has_been_replaced() {
    check(Race::ReplaceWhileBalancerHangs, 12, false);
}

#[test]
fn a_slow_job_does_not_bind_a_route_that_has_been_deleted() {
    check(Race::DeleteRouteWhileBalancerHangs, 8, false);
}
