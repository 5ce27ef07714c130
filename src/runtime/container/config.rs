//! Builds the request that creates a container.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use bollard::{
    models::{
        ContainerCreateBody, DeviceMapping, EndpointSettings, HealthConfig, HostConfig,
        NetworkingConfig, PortBinding, PortMap, ResourcesUlimits,
    },
    query_parameters::CreateContainerOptions,
};

use super::{
    engine::Engine,
    network::{self, Network},
    owner,
    volumes::{self, Mounts},
};
use crate::{
    model::Address,
    os::{
        ENVIRONMENT_VARIABLE,
        launch::{Program, UNBUFFERED},
    },
    runtime::{
        container_spec::{Container, Published, Settings},
        failure::Failure,
        limits::bytes,
    },
};

const HOSTS: &str = "/etc/hosts";

/// One container to create.
pub struct Config<'a> {
    pub name: &'a str,
    /// The instance, whose own volumes it gets, or else the service or task.
    pub address: &'a Address,
    /// It has its secret values.
    pub program: &'a Program,
    pub container: &'a Container,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// An instance, with its `port` if it has one.
    Instance(Option<SocketAddr>),
    /// A command that has no ports or names on the network.
    OneOff,
}

/// Returns the TCP and UDP ports that an instance has on the machine.
pub fn published(
    container: &Container,
    listen: Option<SocketAddr>,
) -> Result<Vec<Published>, String> {
    let own = listen.filter(|_| container.settings().network.is_none()).map(|at| Published {
        ip: Some(at.ip()),
        port: at.port(),
        container_port: container.port.unwrap_or(at.port()),
        is_udp: false,
    });
    let usual = container.ip.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
    let more = container.publish.iter().map(|it| it.parse::<Published>());
    let more = more.map(|it| it.map(|it| Published { ip: it.ip.or(Some(usual)), ..it }));
    own.map(Ok).into_iter().chain(more).collect()
}

fn port_map(published: Vec<Published>) -> PortMap {
    let mut map = PortMap::new();
    for Published { ip, port, container_port, is_udp } in published {
        let key = format!("{container_port}/{}", if is_udp { "udp" } else { "tcp" });
        let binding =
            PortBinding { host_ip: ip.map(|it| it.to_string()), host_port: Some(port.to_string()) };
        map.entry(key).or_default().get_or_insert_default().push(binding);
    }
    map
}

fn device(text: &str) -> DeviceMapping {
    let mut parts = text.splitn(3, ':').map(str::to_owned);
    let on_machine = parts.next();
    DeviceMapping {
        path_in_container: parts.next().or(on_machine.clone()),
        path_on_host: on_machine,
        cgroup_permissions: Some(parts.next().unwrap_or_else(|| "rwm".to_owned())),
    }
}

impl Config<'_> {
    /// Creates the network and volumes that the container needs. Returns its request, and the
    /// network's id.
    pub async fn prepare(&self, engine: &Engine) -> Result<(ContainerCreateBody, String), Failure> {
        let (container, program, settings) =
            (self.container, self.program, self.container.settings());
        let image = container.resolved_image.as_ref().ok_or("there is no image".to_owned())?;
        let instance = Some(self.address).filter(|it| it.index().is_some());
        let Mounts { mut binds, anonymous } = volumes::prepare(engine, container, instance).await?;
        let Network { name: network, id } = match settings.network.clone() {
            Some(name) => Network { name, id: String::new() },
            None => network::ensure(engine).await?,
        };
        if settings.network.is_none() && container.mounts()?.iter().all(|it| it.target != HOSTS) {
            binds.push(format!("{}:{HOSTS}:ro,z", network::hosts_file(&engine.folder).display()));
        }
        let (ports, names) = match self.role {
            Role::Instance(listen) => (
                port_map(published(container, listen)?),
                [self.address.name().to_owned()]
                    .into_iter()
                    .chain(container.aliases.clone())
                    .collect(),
            ),
            Role::OneOff => Default::default(),
        };
        let endpoint = EndpointSettings { aliases: Some(names), ..Default::default() };
        let mut labels: HashMap<_, _> = settings.labels.clone().into_iter().collect();
        labels.extend(engine.owner.labels(&engine.folder));
        labels.insert(owner::ADDRESS.to_owned(), self.address.to_string());
        labels.insert(owner::NAME.to_owned(), self.name.to_owned());
        let mut env = program.env.clone();
        env.entry(UNBUFFERED.0.to_owned()).or_insert(UNBUFFERED.1.to_owned());
        env.extend(
            engine.folder.environment().map(|it| (ENVIRONMENT_VARIABLE.to_owned(), it.to_owned())),
        );
        let body = ContainerCreateBody {
            image: Some(image.id.clone()),
            cmd: Some(program.argv.clone()).filter(|it| !it.is_empty()),
            // One empty word removes the image's entrypoint.
            entrypoint: container
                .entrypoint
                .clone()
                .map(|it| if it.is_empty() { vec![String::new()] } else { it }),
            env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            working_dir: program
                .dir
                .is_absolute()
                .then(|| program.dir.to_string_lossy().into_owned()),
            user: program.user.clone(),
            hostname: settings.hostname.clone(),
            labels: Some(labels),
            volumes: Some(anonymous),
            exposed_ports: Some(ports.keys().cloned().collect()),
            // trueup runs the check itself, and more often at the start.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".to_owned()]),
                ..Default::default()
            }),
            networking_config: (settings.network.is_none()).then(|| NetworkingConfig {
                endpoints_config: Some([(network.clone(), endpoint)].into()),
            }),
            host_config: Some(HostConfig {
                binds: Some(binds),
                network_mode: Some(network),
                port_bindings: Some(ports),
                // A program that is process 1 ignores every signal that it has no handler for.
                init: Some(
                    settings.init.unwrap_or(!image.has_init || container.entrypoint.is_some()),
                ),
                ..self.host_config(settings)
            }),
            ..Default::default()
        };
        Ok((body, id))
    }

    #[expect(clippy::cast_possible_truncation, reason = "`cpu` is at most 4096")]
    fn host_config(&self, settings: Settings) -> HostConfig {
        let (limits, signed) = (self.program.limits, |size: u64| i64::try_from(size).ok());
        let open_files = limits.open_files.and_then(signed).map(|most| {
            vec![ResourcesUlimits {
                name: Some("nofile".to_owned()),
                soft: Some(most),
                hard: Some(most),
            }]
        });
        let in_memory = |text: &String| {
            let (path, options) = text.split_once(':').unwrap_or((text, ""));
            (path.to_owned(), options.to_owned())
        };
        HostConfig {
            memory: limits.memory.and_then(signed),
            memory_swap: limits.memory.and_then(signed),
            nano_cpus: limits.cpu.map(|cores| (cores * 1e9).round() as i64),
            ulimits: open_files,
            privileged: settings.privileged,
            readonly_rootfs: settings.read_only,
            cap_add: settings.cap_add,
            cap_drop: settings.cap_drop,
            devices: Some(settings.devices.iter().map(|it| device(it)).collect()),
            security_opt: settings.security_opt,
            group_add: settings.group_add,
            dns: settings.dns,
            tmpfs: Some(settings.tmpfs.iter().map(in_memory).collect()),
            shm_size: settings.shm_size.as_deref().and_then(bytes).and_then(signed),
            sysctls: Some(settings.sysctls.into_iter().collect()),
            ..Default::default()
        }
    }

    /// Returns the new container's id.
    pub async fn create(
        &self,
        engine: &Engine,
        body: ContainerCreateBody,
    ) -> Result<String, Failure> {
        let platform = self.container.resolved_image.as_ref().and_then(|it| it.platform.clone());
        let options = CreateContainerOptions {
            name: Some(self.name.to_owned()),
            platform: platform.unwrap_or_default(),
        };
        let created = engine.change(engine.docker().create_container(Some(options), body)).await;
        Ok(created
            .map_err(|it| it.explained(|why| format!("cannot create its container: {why}")))?
            .id)
    }
}
