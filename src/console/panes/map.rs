//! Pane 5: balancers, routes and instances, with the traffic between them.
//!
//! ```text
//! ● edge-a ─┬─ shop ─────┬─━━━━━━► ● web[0]  release 2  5m   14  0%  2.0ms
//! ● edge-b ─┘  41/s      └─━━━━━━► ✗ web[1]  release 3  9s   13  58% 1.1ms
//! ```
//!
//! If the routes do not all fit, each takes one line, unless it is in trouble, changing or selected.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    page::{Page, Scroll},
    row::Row,
    symbols, traffic,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, Pane},
    },
    kinds::{balancer, route, service},
    model::{Address, ProcessState, Record, traffic::float},
    monitor::{Sample, Subject},
    ops::{self, Condition, InstanceView},
    render::{self, Severity},
};

/// With more instances than this, those of one version share a line, unless they are in trouble.
const ONE_BY_ONE: usize = 8;
const LINE: Role = Role::Border { focused: false };
const AGE: usize = 5;

/// A route with its service, or a service that has no route. A route with no service stands for it.
pub struct Item<'a> {
    route: Option<&'a Record>,
    service: Address,
    severity: Severity,
}

impl Item<'_> {
    pub fn address(&self) -> &Address {
        self.route.map_or(&self.service, |route| &route.address)
    }

    fn balancers(&self) -> Vec<(Address, Address)> {
        let bindings = self.route.into_iter().flat_map(route::bindings);
        bindings.filter_map(|binding| Some((route::balancer_of(&binding)?, binding))).collect()
    }
}

/// Returns the items, the worst first, and the position of the selected one.
pub fn items(console: &Console) -> (Vec<Item<'_>>, Option<usize>) {
    let severity = |address: &Address| console.listing.condition(address).map(Condition::severity);
    let item = |route: Option<&'_ Record>, service: Address| {
        let worst = severity(&service).max(route.and_then(|route| severity(&route.address)));
        (service, worst.unwrap_or(Severity::Good).max(Severity::Good))
    };
    let routes = console.store.records_of(route::KIND).map(|route| {
        let (service, severity) =
            item(Some(route), route::service_of(route).unwrap_or_else(|| route.address.clone()));
        Item { route: Some(route), service, severity }
    });
    let mut items: Vec<_> = routes.collect();
    let listed: BTreeSet<_> = items.iter().map(|item| item.service.clone()).collect();
    for record in console.store.records_of(service::KIND).filter(|it| !listed.contains(&it.address))
    {
        let (service, severity) = item(None, record.address.clone());
        items.push(Item { route: None, service, severity });
    }
    items.sort_by_key(|item| Reverse(item.severity));
    let selected = console.listing.selected().map(Address::root);
    let selected = selected
        .and_then(|it| items.iter().position(|item| *item.address() == it || item.service == it));
    (items, selected)
}

struct Columns {
    /// The balancer's name, and the line from it, which shows its rate if there is room.
    balancer: usize,
    inlet: usize,
    route: usize,
    bar: usize,
    instance: usize,
    version: usize,
    figures: Vec<usize>,
}

impl Columns {
    fn new(console: &Console, items: &[Item], width: usize) -> Self {
        let longest = |lengths: &mut dyn Iterator<Item = usize>, least, most: usize| {
            lengths.fold(least, usize::max).min(most.max(least))
        };
        let store = &console.store;
        let balancer = longest(
            &mut store.records_of(balancer::KIND).map(|it| it.address.name().len()),
            6,
            width / 10,
        ) + 3;
        let route = longest(
            &mut items.iter().filter_map(|it| Some(it.route?.address.name().len())),
            10,
            width / 7,
        ) + 3;
        let instance =
            longest(&mut items.iter().map(|it| it.service.name().len() + 3), 7, width / 6) + 3;
        let version = (width / 8).clamp(10, 22);
        let room = width.saturating_sub(balancer + 2 + route + 1 + 5 + instance + version + AGE);
        let figures = traffic::columns(room.min(20).max(room.saturating_sub(16)));
        let spare = room - figures.iter().map(|&at| traffic::WIDTHS[at]).sum::<usize>();
        let inlet = if spare >= 10 { 8 } else { 2 };
        Self {
            balancer,
            inlet,
            route,
            bar: (5 + spare + 2 - inlet).min(20),
            instance,
            version,
            figures,
        }
    }
}

pub fn page(console: &Console, (width, height): (usize, usize)) -> Page {
    let (items, selected) = items(console);
    let columns = Columns::new(console, &items, width);
    let rows = |item: &Item| {
        let desired =
            console.store.records.get(&item.service).map_or(0, |it| service::desired(&it.spec));
        (desired as usize).clamp(1, ONE_BY_ONE).max(item.balancers().len())
    };
    let all_fit = items.len() < height && items.iter().map(rows).sum::<usize>() < height;
    let is_troubled = items.first().is_some_and(|item| item.severity >= Severity::Warning);
    let in_view = selected.filter(|_| console.focus == Pane::Map || !is_troubled);
    let scroll = in_view.map_or(Scroll::Line(0), Scroll::Item);
    let mut page = Page::of((width, height.saturating_sub(1)), scroll, |page| {
        for (at, item) in items.iter().enumerate() {
            let is_selected = Some(at) == selected;
            let is_open = all_fit || is_selected || item.severity > Severity::Good;
            page.begin_item();
            if is_open || !page.skips(1) {
                Block { console, columns: &columns, item, is_selected }.fill(page, is_open);
            }
        }
        if items.is_empty() {
            page.paragraph(Severity::Faint, "No services.");
        }
    });
    let heading = Row::new(width)
        .cell(Severity::Faint, "BALANCER", columns.balancer + columns.inlet + 1)
        .cell(Severity::Faint, "ROUTE", columns.route + columns.bar)
        .cell(Severity::Faint, "INSTANCE", columns.instance)
        .cell(Severity::Faint, "VERSION", columns.version)
        .number(Severity::Faint, "AGE", AGE);
    page.rows.insert(0, traffic::headings(heading, &columns.figures));
    page
}

/// The lines of one item.
struct Block<'a> {
    console: &'a Console,
    columns: &'a Columns,
    item: &'a Item<'a>,
    is_selected: bool,
}

/// Returns the junction on one of `count` lines that all meet on the first.
fn junction(line: usize, count: usize, [middle, last]: [&'static str; 2]) -> &'static str {
    match line {
        0 if count > 1 => "┬",
        0 => "─",
        _ if line + 1 < count => middle,
        _ if line < count => last,
        _ => " ",
    }
}

impl Block<'_> {
    fn fill(&self, page: &mut Page, is_open: bool) {
        let (console, item) = (self.console, self.item);
        let instead = item.route.and_then(|route| route::instead_of_service(&route.spec));
        let instances = if instead.is_some() {
            Vec::new()
        } else {
            ops::instances(&console.store, &item.service)
        };
        let mut groups: Vec<Vec<&InstanceView>> = Vec::new();
        for instance in &instances {
            let is_alone = |it: &InstanceView| {
                let is_fine = it.state == ProcessState::Healthy
                    && !console.is_blamed(&item.service.with_part(it.index));
                instances.len() <= ONE_BY_ONE || (!is_fine && instances.len() <= 4 * ONE_BY_ONE)
            };
            let belongs = |group: &&mut Vec<&InstanceView>| {
                !is_open
                    || (!is_alone(instance)
                        && !is_alone(group[0])
                        && group[0].version == instance.version)
            };
            match groups.iter_mut().find(belongs) {
                Some(group) => group.push(instance),
                None => groups.push(vec![instance]),
            }
        }
        // Old versions come first, so that in a rollout the traffic moves down the list.
        groups.sort_by_key(|group| group[0].label.as_ref().map(|label| label.revision));
        let samples: Vec<_> = groups.iter().map(|group| self.sample(group, is_open)).collect();
        let busiest = samples.iter().map(|sample| sample.rps).fold(0.0, f64::max);
        let balancers = item.balancers();
        let is_blamed = item.route.is_some() && console.is_blamed(item.address());
        let lines = if is_open {
            groups.len().max(balancers.len()).max(1 + 2 * usize::from(is_blamed))
        } else {
            1
        };
        for line in 0..lines {
            page.line(|row| {
                let row = self.route(self.balancer(row, &balancers, line, is_open), line);
                let row = match item.route {
                    Some(_) => row.text(LINE, junction(line, groups.len(), ["├", "└"])),
                    None => row.gap(1),
                };
                match groups.get(line).zip(samples.get(line)) {
                    Some((group, sample)) => {
                        self.instances(self.bar(row, group, sample, busiest), group, sample)
                    }
                    None if line == 0 && instead.is_some() => {
                        self.own_answer(row, instead.as_deref().unwrap_or_default())
                    }
                    None if line == 0 => {
                        let severity = if is_blamed { Severity::Bad } else { Severity::Faint };
                        row.gap(self.columns.bar)
                            .text(severity, format!("○ {} has no instance", item.service.name()))
                    }
                    None => row,
                }
            });
        }
    }

    /// Draws what a route with no service does, and its figures.
    fn own_answer(&self, row: Row, what: &str) -> Row {
        let (console, columns, address) = (self.console, self.columns, self.item.address());
        let row = row.text(LINE, "─".repeat(columns.bar.saturating_sub(2)) + "► ");
        let row = row.cell(Severity::Plain, what, columns.instance + columns.version + AGE);
        traffic::cells(
            row,
            &columns.figures,
            console.traffic(address).as_ref(),
            console.is_blamed(address),
        )
    }

    /// Returns the figures of a line. A route on one line shows its own, which include the requests
    /// that reached no instance.
    fn sample(&self, group: &[&InstanceView], is_open: bool) -> Sample {
        let mut sum = Sample::default();
        let subjects: Vec<_> = if is_open {
            group.iter().map(|instance| instance.subject(&self.item.service)).collect()
        } else {
            vec![Subject::of(self.item.address())]
        };
        subjects
            .iter()
            .filter_map(|subject| self.console.sample(subject))
            .for_each(|it| sum.add(it));
        sum
    }

    fn balancer(&self, row: Row, all: &[(Address, Address)], line: usize, is_open: bool) -> Row {
        let (console, columns) = (self.console, self.columns);
        let Some((balancer, binding)) = all.get(line) else {
            return row.gap(columns.balancer + columns.inlet);
        };
        let condition =
            console.listing.condition(balancer).map_or(Severity::Faint, Condition::severity);
        let (sign, stroke) = match condition {
            Severity::Bad => ("✗ ", "┄"),
            Severity::Warning => ("? ", "┄"),
            _ => ("● ", "─"),
        };
        let more =
            if is_open || all.len() == 1 { String::new() } else { format!("+{}", all.len() - 1) };
        let row = row.column(columns.balancer, |cell| {
            cell.text(condition, sign)
                .name(Severity::Plain, balancer.name(), more.len())
                .text(Severity::Faint, &more)
        });
        let rate =
            console.traffic(binding).and_then(|it| it.rps).filter(|_| columns.inlet > 2 && is_open);
        let rate = rate.map(|rps| format!("{}/s", render::traffic::rate(rps))).unwrap_or_default();
        let row = row.text(LINE, stroke.repeat((columns.inlet - 1).saturating_sub(rate.len())));
        row.text(Severity::Faint, rate)
            .text(LINE, junction(line, if is_open { all.len() } else { 1 }, ["┤", "┘"]))
    }

    /// Draws the route's name on the first line, and its figures below.
    fn route(&self, row: Row, line: usize) -> Row {
        let (console, width, address) = (self.console, self.columns.route, self.item.address());
        let (end, is_blamed) = (row.left().saturating_sub(width), console.is_blamed(address));
        let pointer = if self.is_selected { "▸" } else { " " };
        match (self.item.route, line) {
            (None, 0) => {
                row.text(Role::Key, pointer).cell(Severity::Faint, "(no route)", width - 1)
            }
            (None, _) => row.gap(width),
            (Some(_), 0) => {
                let severity = console.listing.condition(address).map(Condition::severity);
                let role = Role::Strong(
                    severity.filter(|&it| it > Severity::Good).unwrap_or(Severity::Plain),
                );
                let row = row.text(Role::Key, pointer).name(role, address.name(), end + 1).gap(1);
                let rest = row.left().saturating_sub(end);
                row.text(LINE, "─".repeat(rest))
            }
            (Some(_), _) => {
                let figures = console.traffic(address);
                let phrases = figures.map_or(vec!["no figures".to_owned()], |it| {
                    render::traffic::phrases(Some(&it))
                });
                let severity = if is_blamed && line == 2 { Severity::Bad } else { Severity::Faint };
                row.gap(1).cell(severity, phrases.get(line - 1).map_or("", |it| it), width - 1)
            }
        }
    }

    fn is_blamed(&self, group: &[&InstanceView]) -> bool {
        group.iter().any(|instance| symbols::is_failing(self.console, &self.item.service, instance))
    }

    /// Draws the arrow to a line's instances. Its heavy part shows their share of the traffic.
    fn bar(&self, row: Row, group: &[&InstanceView], sample: &Sample, busiest: f64) -> Row {
        let length = self.columns.bar.saturating_sub(2);
        if self.item.route.is_none() {
            return row.gap(self.columns.bar);
        }
        if !group.iter().any(|instance| instance.state == ProcessState::Healthy) {
            return row.text(LINE, "┄".repeat(length)).gap(2);
        }
        let reached = |&cell: &u32| sample.rps * float(length as u64) > busiest * f64::from(cell);
        let heavy = (0..).take(length).filter(reached).count();
        let severity = if self.is_blamed(group) { Severity::Bad } else { Severity::Busy };
        let head = if heavy > 0 { severity.into() } else { LINE };
        row.text(severity, "━".repeat(heavy))
            .text(LINE, "─".repeat(length - heavy))
            .text(head, "► ")
    }

    fn instances(&self, row: Row, group: &[&InstanceView], sample: &Sample) -> Row {
        let (console, columns, service) = (self.console, self.columns, &self.item.service);
        let looks = group.iter().map(|instance| symbols::look(console, service, instance));
        let (severity, sign) = looks.max().unwrap_or((Severity::Faint, ' '));
        let name = match group {
            [only] => format!("{}[{}]", service.name(), only.index),
            _ => format!("{}×{}", service.name(), group.len()),
        };
        let row = row.column(columns.instance, |cell| {
            cell.text(severity, format!("{sign} ")).name(Severity::Plain, &name, 0)
        });
        let versions: BTreeSet<_> =
            group.iter().map(|instance| instance.version.as_deref()).collect();
        let version = match versions.first() {
            _ if versions.len() > 1 => "several",
            version => version.copied().flatten().unwrap_or("unknown"),
        };
        let started = group.iter().filter_map(|instance| instance.started_at).max();
        let age = started.map_or("-".to_owned(), |at| console.age(at));
        let row = row
            .column(columns.version, |cell| cell.name(Severity::Plain, version, 0))
            .number(Severity::Faint, age, AGE);
        match group {
            [only] if only.state != ProcessState::Healthy => {
                let restarts = if only.restarts > 0 {
                    format!(" ↻{}", only.restarts)
                } else {
                    String::new()
                };
                row.gap(1).text(severity, format!("{}{restarts}", only.state.name()))
            }
            _ if self.item.route.is_none() => row,
            _ => traffic::cells(
                row,
                &columns.figures,
                sample.traffic().as_ref(),
                self.is_blamed(group),
            ),
        }
    }
}
