//! Tells from the state which balancers this agent measures, and whose traffic each pool has.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use crate::{
    engine::Limits,
    kinds::{balancer, route, service},
    model::{
        Address, Here, fields,
        traffic::{PoolTraffic, Reading},
    },
    monitor::{Figures, Sample, Subject},
    ops,
    store::State,
};

pub struct Topology {
    pub balancers: BTreeMap<Address, Arc<Target>>,
    /// The routes of each service.
    pub routes: BTreeMap<Address, Vec<Address>>,
}

/// One balancer, and what is routed through it.
pub struct Target {
    address: Address,
    pub spec: balancer::Spec,
    pub timeout: Duration,
    /// The route binding of each pool, and its service if it has one.
    pools: BTreeMap<String, (Address, Option<Address>)>,
    /// The instances of those services.
    instances: BTreeMap<Address, BTreeMap<SocketAddr, Subject>>,
    /// Everything that gets figures from this balancer.
    pub subjects: Vec<Subject>,
}

impl Topology {
    pub fn of(state: &State, here: &Here) -> Self {
        let mut routes = BTreeMap::<_, Vec<_>>::new();
        for record in state.records_of(route::KIND) {
            if let Some(service) = route::service_of(record) {
                routes.entry(service).or_default().push(record.address.clone());
            }
        }
        let mut targets = BTreeMap::new();
        for record in state.records_of(balancer::KIND) {
            let is_here = record.places().iter().any(|place| here.serves(place));
            let Some(spec) = fields::parse(&record.spec).ok().filter(|_| is_here) else { continue };
            let timeout = Limits::default().stated(Some(record), None).unwrap_or(balancer::TIMEOUT);
            let (address, (pools, instances, subjects)) =
                (record.address.clone(), Default::default());
            targets.insert(
                address.clone(),
                Target { address, spec, timeout, pools, instances, subjects },
            );
        }
        // A binding's newest copy comes last, and so decides whose a pool is.
        for entry in state.entries_of(route::KIND) {
            let target = route::balancer_of(&entry.address).and_then(|it| targets.get_mut(&it));
            let text = |field| entry.inputs.get(field)?.as_str();
            let service = text("service").and_then(|name| Address::new(service::KIND, name).ok());
            let (Some(target), Some(pool)) = (target, text("pool")) else { continue };
            if let Some(service) = &service {
                target.instances.entry(service.clone()).or_insert_with(|| {
                    let instances = ops::instances(state, service).into_iter();
                    instances.filter_map(|it| Some((it.endpoint?, it.subject(service)))).collect()
                });
            }
            target.pools.insert(pool.to_owned(), (entry.address.clone(), service));
        }
        let finish = |(address, mut target): (Address, Target)| {
            let own = target.pools.values().flat_map(|pool| target.subjects_of(pool));
            let instances = target.instances.values().flat_map(BTreeMap::values).cloned();
            target.subjects = own.chain(instances).collect::<BTreeSet<_>>().into_iter().collect();
            (address, Arc::new(target))
        };
        Self { balancers: targets.into_iter().map(finish).collect(), routes }
    }
}

impl Target {
    pub fn pools(&self) -> BTreeSet<String> {
        self.pools.keys().cloned().collect()
    }

    /// Returns everything that a pool's total counts towards.
    fn subjects_of(&self, (binding, service): &(Address, Option<Address>)) -> Vec<Subject> {
        let route = binding.root();
        let all = [binding, &route, &self.address].into_iter().chain(service);
        all.map(Subject::of).chain([Subject::stack()]).collect()
    }

    /// Attributes the pools' traffic to routes, services and instances.
    pub fn attribute(&self, pools: BTreeMap<String, PoolTraffic>) -> Figures {
        let sample = |Reading { counts, in_flight, mean_ms, backlog }| Sample {
            backlog,
            counts,
            in_flight: Some(in_flight),
            mean_ms,
            ..Sample::default()
        };
        let mut figures = Figures::default();
        for (name, PoolTraffic { total, members }) in pools {
            let (Some(pool), total) = (self.pools.get(&name), sample(total)) else { continue };
            self.subjects_of(pool).into_iter().for_each(|subject| figures.add(subject, &total));
            for (member, reading) in members {
                let instances = pool.1.as_ref().and_then(|service| self.instances.get(service));
                if let Some(instance) = instances.and_then(|it| it.get(&member)) {
                    figures.add(instance.clone(), &sample(reading));
                }
            }
        }
        figures
    }
}
