use std::time::Duration;

use super::*;
use crate::{
    model::{Revision, traffic::Counts},
    monitor::{EventFilter, EventKind, Sample, Subject},
};

/// 2030-01-01, at midnight.
const START: Timestamp = Timestamp(1_893_456_000_000);

fn after(seconds: u64) -> Timestamp {
    START + Duration::from_secs(seconds)
}

fn archive() -> (tempfile::TempDir, Archive) {
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive::create(&folder.path().join("monitor.db")).unwrap();
    (folder, archive)
}

/// Records a step in which a route and an instance each got `rps` requests a second.
fn record_step(archive: &Archive, second: u64, rps: u32) {
    let counts = Some(Counts { requests: 5 * u64::from(rps), ..Counts::default() });
    let sample = Sample { counts, rps: rps.into(), ..Sample::default() };
    let subjects = [
        Subject::of(&"route.shop".parse().unwrap()),
        Subject::copy(&"service.web[0]".parse().unwrap(), 3),
    ];
    let step = Some((after(second), Figures(subjects.map(|it| (it, sample.clone())).into())));
    archive.write(&Batch { step, ..Batch::default() }, after(second + 5)).unwrap();
}

fn rates(
    archive: &Archive,
    subject: &str,
    (from, step, columns): (u64, u64, u32),
) -> Vec<Option<f64>> {
    let (subject, step) = (subject.parse().ok(), Duration::from_secs(step));
    let chart = Chart { subject, from: after(from), step, columns };
    let samples = archive.chart(&chart, after(30 * 86_400)).unwrap();
    samples.iter().map(|it| it.traffic()?.rps).collect()
}

fn change(archive: &Archive, second: u64, is_complete: bool, items: &[(&str, Option<&str>)]) {
    let item = |&(key, value): &(&str, Option<&str>)| {
        let item =
            |value: &str| Item { key: key.into(), value: value.into(), revision: Revision(second) };
        (key.to_owned(), (after(second), value.map(item)))
    };
    let (items, causes) = (items.iter().map(item).collect(), Some(Vec::new()));
    archive
        .write(&Batch { items, is_complete, causes, ..Batch::default() }, after(second))
        .unwrap();
}

#[test]
fn figures_are_fine_for_an_hour_coarse_for_a_week_and_then_gone() {
    let (_folder, archive) = archive();
    for second in (0..7200).step_by(5).filter(|it| !(7000..7005).contains(it)) {
        record_step(&archive, second, if second % 10 == 0 { 10 } else { 30 });
    }
    let (low, mean, high) = (Some(10.0), Some(20.0), Some(30.0));
    assert_eq!(rates(&archive, "route.shop", (6990, 5, 4)), [low, high, None, high]);
    assert_eq!(rates(&archive, "service.web[0]", (3600, 5, 2)), [low, high]);
    assert_eq!(rates(&archive, "route.shop", (0, 5, 2)), [mean, mean]);
    assert_eq!(rates(&archive, "service.web[0]", (0, 5, 1)), [None]);

    record_step(&archive, 7 * 86_400 + 595, 1);
    record_step(&archive, 7 * 86_400 + 1195, 1);
    assert_eq!(rates(&archive, "route.shop", (600, 600, 2)), [None, mean]);
}

#[test]
fn repeats_fold_into_one_event_with_the_latest_output() {
    let (_folder, archive) = archive();
    let crash = |(second, message): (u64, &str)| {
        Event::new(
            after(second),
            &"service.web[0]".parse().unwrap(),
            EventKind::Crash,
            message.into(),
        )
    };
    let events = [(0, "status 3\na"), (1, "status 4"), (200, "status 3\nb"), (900, "status 3")];
    let events = events.map(crash).into();
    archive.write(&Batch { events, ..Batch::default() }, after(900)).unwrap();
    let filter = EventFilter { subject: "service.web".parse().ok(), ..EventFilter::default() };
    let found = archive.events(&filter).unwrap();
    let found: Vec<_> = found.iter().map(|it| (it.since, it.count, &*it.message)).collect();
    assert_eq!(
        found,
        [(after(1), 1, "status 4"), (after(0), 2, "status 3\nb"), (after(900), 1, "status 3")]
    );
}

#[test]
fn a_moment_has_the_values_of_its_time_and_no_verdict_while_no_agent_ran() {
    let (_folder, archive) = archive();
    change(&archive, 10, true, &[("a", Some("1")), ("b", Some("1")), ("c", Some("1"))]);
    change(&archive, 20, false, &[("a", Some("2")), ("b", None)]);
    change(&archive, 90, true, &[("a", Some("3"))]);
    let at = |second| {
        let Moment { mut items, causes, .. } = archive.moment(after(second)).unwrap();
        items.sort();
        let items: Vec<_> = items.into_iter().map(|(key, _, value)| key + &value).collect();
        (items.join(" "), causes.is_some())
    };
    assert_eq!(at(15), ("a1 b1 c1".into(), true));
    assert_eq!(at(20), ("a2 c1".into(), true));
    assert_eq!(at(60), ("a2 c1".into(), false));
    assert_eq!(at(91), ("a3".into(), true));
    assert_eq!(archive.moment(after(5)).unwrap().starts_at, Some(after(10)));
}

#[test]
fn a_time_without_an_agent_has_no_verdict_even_where_only_coarse_figures_are_left() {
    let (_folder, archive) = archive();
    change(&archive, 0, true, &[("a", Some("1"))]);
    record_step(&archive, 100, 1);
    let (causes, unwatched_since) = (Some(Vec::new()), Some(after(110)));
    archive.write(&Batch { causes, unwatched_since, ..Batch::default() }, after(400)).unwrap();
    for second in [600, 1200, 9000] {
        record_step(&archive, second, 1);
    }
    let has_verdict = |second| archive.moment(after(second)).unwrap().causes.is_some();
    assert_eq!([105, 200, 450].map(has_verdict), [true, false, true]);
}

#[test]
fn a_flood_stays_under_the_cap_and_pushes_out_only_its_own_oldest_rows() {
    let (_folder, mut archive) = archive();
    archive.cap = 2 << 20;
    record_step(&archive, 0, 7);
    let value = "x".repeat(30_000);
    for second in 1..400 {
        change(&archive, second, false, &[("a", Some(&value))]);
        let pages: i64 = archive.db.pragma_query_value(None, "page_count", |it| it.get(0)).unwrap();
        assert!(pages * PAGE <= archive.cap);
    }
    assert_eq!(rates(&archive, "route.shop", (0, 5, 1)), [Some(7.0)]);
    assert_eq!(archive.moment(after(395)).unwrap().items.len(), 1);
    assert!(archive.moment(after(5)).unwrap().starts_at > Some(after(300)));
}

#[test]
fn a_damaged_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("monitor.db");
    std::fs::write(&path, "not a database ".repeat(500)).unwrap();
    Archive::remove_if_damaged(&path, &Archive::create(&path).err().unwrap());
    record_step(&Archive::create(&path).unwrap(), 0, 1);
}
