//! Serves this agent's figures in Prometheus's text format.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt::{Display, Write},
    io,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Response, StatusCode, header::CONTENT_TYPE, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Monitor, TICK};
use crate::{
    kinds::{metrics, placement, route, service},
    model::{
        Address, ProcessState, Revision,
        traffic::{Counts, float},
    },
    monitor::{Contact, Subject},
    ops::{self, Verdict},
    os::{self, clock},
};

/// The bounds of the latency histograms, in microseconds.
const BOUNDS: [u64; 14] = [
    500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 5_000_000, 10_000_000,
];
/// Clients must not use up the agent's file descriptors.
const MAX_CLIENTS: usize = 16;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Exporter {
    listen: SocketAddr,
    /// The revision of the state that asked for it.
    revision: Revision,
    _task: AbortOnDropHandle<()>,
}

impl Monitor {
    /// Serves the metrics at `listen`, or nowhere. Returns false if it has only begun to close an
    /// earlier listener, and must be called again.
    pub fn serve_metrics(
        self: &Arc<Self>,
        listen: Option<SocketAddr>,
        revision: Revision,
    ) -> io::Result<bool> {
        let exporter = &mut self.seen.lock().exporter;
        if exporter.take_if(|exporter| Some(exporter.listen) != listen).is_some() {
            return Ok(false);
        }
        if let (None, Some(listen)) = (&exporter, listen) {
            let listener = TcpListener::from_std(os::port::listen(listen)?)?;
            let task = AbortOnDropHandle::new(tokio::spawn(serve(self.clone(), listener)));
            *exporter = Some(Exporter { listen, revision, _task: task });
        }
        Ok(true)
    }
}

/// Stops serving once the record is gone. Only one host's controller takes part in deleting it.
pub fn close_if_unwanted(monitor: &Monitor) {
    let seen = &mut *monitor.seen.lock();
    let mut places = seen.state.records_of(metrics::KIND).flat_map(|record| record.places());
    let is_wanted = places.any(|place| monitor.stack.here.serves(&place));
    seen.exporter.take_if(|exporter| !is_wanted && seen.state.revision >= exporter.revision);
}

async fn serve(monitor: Arc<Monitor>, listener: TcpListener) {
    let mut clients = JoinSet::new();
    loop {
        while clients.try_join_next().is_some() {}
        if clients.len() >= MAX_CLIENTS {
            clients.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(TICK).await;
            continue;
        };
        let monitor = monitor.clone();
        let answer = service_fn(move |request: hyper::Request<_>| {
            let (monitor, is_found) = (monitor.clone(), request.uri().path() == "/metrics");
            async move {
                let mut reply = Response::new(Full::<Bytes>::from("the metrics are at /metrics\n"));
                if is_found {
                    monitor.poll_balancers(true, TICK).await;
                    *reply.body_mut() = page(&monitor).into();
                } else {
                    *reply.status_mut() = StatusCode::NOT_FOUND;
                }
                let kind = hyper::header::HeaderValue::from_static(
                    "text/plain; version=0.0.4; charset=utf-8",
                );
                reply.headers_mut().insert(CONTENT_TYPE, kind);
                Ok::<_, Infallible>(reply)
            }
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
        clients.spawn(timeout(CLIENT_TIMEOUT, connection));
    }
}

/// The lines of each metric, by its name.
#[derive(Default)]
struct Page(BTreeMap<String, String>);

impl Page {
    /// Adds a sample. Its type follows from its name, by Prometheus's conventions.
    fn add(&mut self, name: &str, help: &str, labels: &str, value: impl Display) {
        let of_histogram =
            ["_bucket", "_sum", "_count"].iter().find_map(|it| name.strip_suffix(it));
        let (family, kind) = match of_histogram {
            Some(family) => (family, "histogram"),
            None if name.ends_with("_total") => (name, "counter"),
            None => (name, "gauge"),
        };
        let head = || format!("# HELP trueup_{family} {help}\n# TYPE trueup_{family} {kind}\n");
        let lines = self.0.entry(family.to_owned()).or_insert_with(head);
        let _ = writeln!(lines, "trueup_{name}{{{labels}}} {value}");
    }

    /// Adds the traffic of a `what`, which is `route` or `instance`.
    fn add_traffic(
        &mut self,
        what: &str,
        labels: &str,
        counts: Option<Counts>,
        in_flight: Option<u64>,
    ) {
        if let Some(in_flight) = in_flight {
            self.add(&format!("{what}_requests_in_flight"), "Open requests.", labels, in_flight);
        }
        let Some(Counts { requests, errors, latency }) = counts else { return };
        self.add(&format!("{what}_requests_total"), "Requests.", labels, requests);
        let help = "Replies with a 5xx status, and requests that no instance answered.";
        self.add(&format!("{what}_errors_total"), help, labels, errors);
        let timed @ 1.. = latency.within(Duration::MAX) else { return };
        let (name, help) =
            (format!("{what}_request_duration_seconds"), "Time until the reply began.");
        let bucket = format!("{name}_bucket");
        for bound in BOUNDS.map(Duration::from_micros) {
            let labels = format!("{labels},le=\"{}\"", bound.as_secs_f64());
            self.add(&bucket, help, &labels, latency.within(bound));
        }
        self.add(&bucket, help, &format!("{labels},le=\"+Inf\""), timed);
        self.add(&format!("{name}_sum"), help, labels, float(latency.total_micros) / 1e6);
        self.add(&format!("{name}_count"), help, labels, timed);
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn page(monitor: &Monitor) -> String {
    let (stack, seen, now) = (&monitor.stack, &mut *monitor.seen.lock(), clock::now());
    let (report, mut page, mut totals) =
        (seen.own_view(stack, true), Page::default(), BTreeMap::new());
    for balancer in seen.balancers.values() {
        balancer.visit_totals(|address, own| {
            Counts::add(totals.entry(address.clone()).or_default(), own);
        });
    }
    // A total is zero only if it is measured.
    let mut traffic = |address: &Address, subject: &Subject| {
        let sample = report.figures.get(subject);
        let zero = sample.and_then(|sample| sample.counts.as_ref()).map(|_| Counts::default());
        (totals.remove(address).or(zero), sample.and_then(|sample| sample.in_flight))
    };
    let (state, verdict) = (&seen.state, Verdict::of(&stack.kinds, &seen.state, &report, now));
    for word in ["serving", "degraded", "down", "unknown"] {
        let labels = format!("state=\"{word}\"");
        page.add(
            "verdict",
            "1 for the current verdict.",
            &labels,
            u8::from(verdict.word() == word),
        );
    }
    for (address, contact) in &report.balancers {
        let (labels, is_up) =
            (format!("balancer=\"{}\"", address.name()), *contact == Contact::Answers);
        if !matches!(contact, Contact::NoFigures(_)) {
            page.add("balancer_up", "Whether the balancer answers.", &labels, u8::from(is_up));
        }
    }
    for record in state.records_of(route::KIND) {
        let (counts, in_flight) = traffic(&record.address, &Subject::of(&record.address));
        page.add_traffic(
            "route",
            &format!("route=\"{}\"", record.address.name()),
            counts,
            in_flight,
        );
        for view in route::certificates::reported(state, record) {
            let labels = format!("route=\"{}\",host=\"{}\"", record.address.name(), view.host);
            if let Some(at) = view.expires_at {
                page.add(
                    "certificate_expiry_timestamp_seconds",
                    "When the certificate expires.",
                    &labels,
                    at.0 / 1000,
                );
            }
        }
    }
    for record in state.records_of(service::KIND) {
        let (service, instances) = (&record.address, ops::instances(state, &record.address));
        let labels = format!("service=\"{}\"", service.name());
        page.add(
            "service_instances_desired",
            "Instances that should run.",
            &labels,
            placement::due(state, record),
        );
        page.add("service_instances_ready", "Healthy instances.", &labels, ops::ready(&instances));
        // During a rollout an index has two instances, and the later one is the newer.
        let newest: BTreeMap<_, _> = instances.iter().map(|it| (it.index, it)).collect();
        for (index, instance) in newest {
            let (labels, subject) =
                (format!("{labels},index=\"{index}\""), instance.subject(service));
            let (counts, in_flight) = traffic(&service.with_part(index), &subject);
            page.add_traffic("instance", &labels, counts, in_flight);
            if !placement::is_ours(state, &stack.here, &instance.place) {
                continue;
            }
            let is_up = u8::from(instance.state == ProcessState::Healthy);
            page.add("instance_up", "Whether the instance is healthy.", &labels, is_up);
            page.add(
                "instance_restarts_total",
                "Restarts after a crash or failed checks.",
                &labels,
                instance.restarts,
            );
            if let Some(version) = &instance.version {
                let labels = format!("{labels},version=\"{}\"", escaped(version));
                page.add("instance_info", "The version that the instance runs.", &labels, 1);
            }
            if let Some(usage) = report.figures.get(&subject).and_then(|sample| sample.usage) {
                page.add(
                    "instance_cpu_ratio",
                    "CPU use, where 1 is one core.",
                    &labels,
                    usage.cpu_percent / 100.0,
                );
                page.add("instance_memory_bytes", "Resident memory.", &labels, usage.memory_bytes);
            }
        }
    }
    page.0.into_values().collect()
}
