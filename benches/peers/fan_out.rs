//! Checks that many slow requests are made concurrently.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    harness::{
        Project,
        http::{self, Connection, Message},
    },
    meter::{self, Cost},
    report::{Bound::AtMost, Report, Unit, figure, heading},
    stacks,
};

const DOCUMENTS: usize = 2000;
const PARALLEL: usize = 100;
const DOCUMENT_LATENCY: Duration = Duration::from_millis(50);
const BALANCERS: usize = 50;
const BALANCER_LATENCY: Duration = Duration::from_millis(100);
const ROUNDS: usize = 9;

pub fn run(report: &mut Report) {
    documents(report);
    balancers(report);
}

/// Starts a slow HTTP server and returns its port. Each connection has a thread, so no response
/// waits for another.
fn serve(
    delay: Duration,
    answer: impl Fn(&Message) -> (u16, String) + Send + Sync + 'static,
) -> u16 {
    let ((listener, port), answer) = (http::listen(), Arc::new(answer));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (mut connection, answer) = (Connection::over(stream).unwrap(), answer.clone());
            thread::spawn(move || -> std::io::Result<()> {
                loop {
                    let request = connection.receive()?;
                    thread::sleep(delay);
                    let (status, body) = answer(&request);
                    connection.answer_with(status, "ETag: \"any\"\r\n", &body)?;
                }
            });
        }
    });
    port
}

fn documents(report: &mut Report) {
    heading("2,000 documents that each answer in 50 ms, read 100 at a time");
    let (stored, answered) = (Mutex::new(HashMap::new()), Arc::new(AtomicUsize::new(0)));
    let counter = answered.clone();
    let port = serve(DOCUMENT_LATENCY, move |request| {
        let (mut stored, path) = (stored.lock(), request.word(1));
        if request.word(0) == "put" {
            stored.insert(path.to_owned(), request.body.clone());
        }
        counter.fetch_add(1, SeqCst);
        stored.get(path).map_or((404, String::new()), |body| (200, body.clone()))
    });
    let project = stacks::project(&(0..DOCUMENTS).fold(String::new(), |mut text, at| {
        let url = format!("http://127.0.0.1:{port}/{at}");
        let _ = writeln!(text, "[http.d{at}]\nurl = {url:?}\nbody = {{ id = {at} }}");
        text
    }));
    stacks::trueup(&project, &format!("apply --yes --parallel {PARALLEL}"));
    let refresh = |_| {
        answered.store(0, SeqCst);
        let cost = stacks::trueup(&project, &format!("refresh --parallel {PARALLEL}"));
        assert_eq!(answered.load(SeqCst), DOCUMENTS);
        cost
    };
    let runs: Vec<_> = (0..ROUNDS).map(refresh).collect();
    let (times, peak) = (meter::seconds(&runs), Unit::Bytes.show(meter::memory(&runs).median()));
    figure("refresh", format_args!("{times}, {peak}"));
    let ideal = (DOCUMENT_LATENCY * u32::try_from(DOCUMENTS / PARALLEL).unwrap()).as_secs_f64();
    report.check("refresh over the ideal 1 s", Unit::Times, times.median() / ideal, AtMost(1.25));
}

/// A service behind slow mocks of Caddy's admin API, with each mock's list of upstreams.
struct MockedStack(Project, Vec<Arc<Mutex<String>>>);

impl MockedStack {
    fn of(count: usize) -> Self {
        let pools: Vec<_> = (0..count).map(|_| Arc::new(Mutex::new("[]".to_owned()))).collect();
        let names: Vec<_> = (0..count).map(|at| format!("b{at}")).collect();
        let mut manifest = format!(
            "[service.web]\ncommand = [{:?}, \"sample\", \"web\"]\ninstances = 3\nport = \"auto\"\n\
             [route.shop]\nservice = \"web\"\nbalancers = {names:?}\n",
            crate::harness::BINARY
        );
        for (name, pool) in names.iter().zip(pools.clone()) {
            let port = serve(BALANCER_LATENCY, move |request| match request.word(1) {
                "/id/shop" => {
                    (200, format!(r#"{{"handler":"reverse_proxy","upstreams":{}}}"#, pool.lock()))
                }
                "/id/shop/upstreams" => {
                    pool.lock().clone_from(&request.body);
                    (200, String::new())
                }
                _ => (200, "[]".to_owned()),
            });
            let admin = format!("http://127.0.0.1:{port}");
            let _ = writeln!(manifest, "[balancer.{name}]\nkind = \"caddy\"\nadmin = {admin:?}");
        }
        Self(stacks::applied(&manifest), pools)
    }

    fn reconcile(&self, emptied: bool) -> Cost {
        // The agent also polls once a second; a random delay keeps the rounds out of phase with
        // that.
        thread::sleep(Duration::from_millis(fastrand::u64(0..1100)));
        self.1.iter().filter(|_| emptied).for_each(|pool| "[]".clone_into(&mut pool.lock()));
        let cost = stacks::trueup(&self.0, "reconcile --yes");
        assert!(self.1.iter().all(|pool| pool.lock().matches("dial").count() == 3));
        cost
    }
}

fn balancers(report: &mut Report) {
    heading("Balancers that answer each request in 100 ms");
    let mocked_stacks = [1, BALANCERS].map(MockedStack::of);
    for (emptied, state) in [(false, "in sync"), (true, "emptied")] {
        let [one, all] = mocked_stacks.each_ref().map(|stack| {
            meter::seconds(&(0..ROUNDS).map(|_| stack.reconcile(emptied)).collect::<Vec<_>>())
        });
        figure(&format!("reconcile of 1, {state}"), &one);
        figure(&format!("reconcile of {BALANCERS}, {state}"), &all);
        report.ratio(&format!("{BALANCERS} over 1, {state}"), [&all, &one], AtMost(1.5));
    }
}
