//! Decides which process a probed port belongs to.
//!
//! A probe may target another process or an admin port. So each probe keeps its port as
//! `health.port`, and only a process that is likely to listen there gets it as its `port`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    manifest::convert::{Conversion, ports::listening_port},
    model::{Address, Fields, fields},
};

/// What is known of one service's `PORT`.
pub struct Listener {
    /// The service's index in the conversion's tables.
    pub at: usize,
    /// The value of `PORT`, and whether it is set for this process alone rather than for all.
    pub variable: Option<(String, bool)>,
    pub has_shell: bool,
}

struct Service<'a> {
    listener: &'a Listener,
    address: &'a Address,
    spec: &'a Fields,
    /// The port named in the service's command or in its own variables.
    stated: Option<u64>,
}

impl Service<'_> {
    fn depends_on(&self, other: &Self) -> bool {
        self.spec["depends_on"].as_array().is_some_and(|all| all.contains(&json!(other.address)))
    }

    /// Returns whether the service can be given `port`. That field sets PORT, which must not
    /// overwrite a different value.
    fn can_take(&self, port: u64) -> bool {
        let port_text = port.to_string();
        let mut variables = self.spec["env"].as_object().into_iter().flatten();
        let is_secondary = variables.any(|(name, value)| name != "PORT" && *value == port_text);
        !self.spec.contains_key("instances")
            && self.listener.variable.as_ref().is_none_or(|(value, _)| *value == port_text)
            && self.stated.map_or(!is_secondary, |stated| stated == port)
    }
}

fn owner<'a>(port: u64, probers: &[&'a Service], is_alone: bool) -> Option<&'a Service<'a>> {
    let only = |test: &dyn Fn(&Service) -> bool| {
        let mut found = probers.iter().copied().filter(|it| test(it));
        found.next().filter(|_| found.next().is_none())
    };
    let needs_none = |it: &Service| !probers.iter().take(100).any(|other| it.depends_on(other));
    only(&|it| it.stated == Some(port))
        .or_else(|| only(&needs_none).filter(|_| probers.len() > 1))
        .or_else(|| only(&|it| it.address.name() == "web"))
        .or_else(|| only(&|it| is_alone || it.listener.variable.is_some()))
        .filter(|it| it.can_take(port))
}

pub fn assign(listeners: &[Listener], converted: &mut Conversion) {
    let service = |listener| {
        let Listener { at, variable, .. }: &Listener = listener;
        let (address, spec) = &converted.tables[*at];
        let words = spec["command"].as_array().map(|it| it.iter().map(fields::show).collect());
        let command = words.unwrap_or_else(|| vec![fields::show(&spec["command"])]).join(" ");
        let own = variable.as_ref().filter(|(_, is_own)| *is_own).and_then(|it| it.0.parse().ok());
        Service { listener, address, spec, stated: listening_port(&command).map(u64::from).or(own) }
    };
    let services: Vec<_> = listeners.iter().map(service).collect();
    let (mut probers, mut stating) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for service in &services {
        if let Some(port) = service.spec["health"]["port"].as_u64() {
            probers.entry(port).or_default().push(service);
        }
        stating.extend(service.stated.map(|port| (port, service.address)));
    }
    let owners = probers.iter().filter_map(|(&port, probers)| {
        let owner = owner(port, probers, services.len() == 1)?;
        let belongs_to_other = owner.stated.is_none() && stating.contains_key(&port);
        // A program that listens on PORT if set, and on its own default otherwise, must not see the
        // probe's port in PORT.
        let hides_port = owner.stated.is_none() && owner.listener.variable.is_none();
        (!belongs_to_other).then_some((
            owner.listener.at,
            owner.listener.has_shell,
            port,
            hides_port,
        ))
    });
    for (at, has_shell, port, hides_port) in owners.collect::<Vec<_>>() {
        let (address, spec) = &mut converted.tables[at];
        fields::set(spec, &["health", "port"], None);
        fields::set(spec, &["env", "PORT"], None);
        spec.retain(|_, value| *value != json!({}));
        spec.insert("port".to_owned(), port.into());
        if hides_port {
            let command = without_port(&spec["command"], has_shell);
            spec.insert("command".to_owned(), command);
            let name = address.name().to_owned();
            converted.note(name, "its command unsets PORT, which was not set before; to scale it, make it listen on $PORT");
        }
    }
}

fn without_port(command: &Value, has_shell: bool) -> Value {
    let in_shell = |script: &Value| Value::from(format!("unset PORT; {}", fields::show(script)));
    match command.as_array().map(Vec::as_slice) {
        None => in_shell(command),
        Some([shell, option, script]) if has_shell => json!([shell, option, in_shell(script)]),
        Some(words) => {
            ["env", "-u", "PORT"].map(Value::from).into_iter().chain(words.to_vec()).collect()
        }
    }
}
