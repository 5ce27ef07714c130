use super::*;
use crate::kinds::service::autoscale::Figure;

const MINUTE: Duration = Duration::from_mins(1);

/// Gives the autoscaler one reading for each interval. Returns each change, with the number of the
/// reading that led to it.
fn changes(
    bounds: std::ops::RangeInclusive<u32>,
    mut count: u32,
    loads: &[(usize, Option<f64>)],
) -> Vec<(usize, u32)> {
    let settings = Autoscale { figure: Figure::Requests, target: 50, down_after: MINUTE, bounds };
    let (mut readings, mut now, mut changes) = (Readings::default(), Timestamp(0), Vec::new());
    let loads = loads.iter().flat_map(|&(times, load)| std::iter::repeat_n(load, times));
    for (number, load) in (1..).zip(loads) {
        readings.set_count(count, now);
        now = now + INTERVAL;
        readings.add(now, load, MINUTE);
        if let Some(decision) = readings.decide(&settings, now) {
            count = decision.count;
            changes.push((number, count));
        }
    }
    changes
}

#[test]
fn the_count_goes_up_after_three_high_readings_and_at_most_doubles() {
    assert_eq!(changes(1..=99, 2, &[(9, Some(140.0))]), [(3, 3)]);
    assert_eq!(changes(1..=20, 2, &[(15, Some(5000.0))]), [(3, 6), (6, 12), (9, 20)]);
}

#[test]
fn a_load_within_the_tolerance_or_a_short_spike_changes_nothing() {
    assert_eq!(changes(1..=9, 2, &[(99, Some(110.0)), (2, Some(900.0)), (99, Some(51.0))]), []);
}

#[test]
fn the_count_goes_down_to_what_the_peak_of_down_after_needs() {
    let loads = [(5, Some(400.0)), (10, Some(10.0)), (1, Some(160.0)), (99, Some(10.0))];
    assert_eq!(changes(2..=9, 8, &loads), [(36, 4), (51, 2)]);
}

#[test]
fn a_missing_figure_holds_the_count_and_starts_the_wait_again() {
    assert_eq!(changes(1..=9, 4, &[(29, Some(0.0)), (99, None), (31, Some(0.0))]), [(159, 1)]);
    assert_eq!(changes(1..=9, 1, &[(2, Some(900.0)), (1, None), (2, Some(900.0))]), []);
}

#[test]
fn a_queue_can_take_the_count_to_zero_and_back() {
    assert_eq!(changes(0..=9, 1, &[(40, Some(0.0)), (3, Some(1.0))]), [(31, 0), (43, 1)]);
}

#[test]
fn old_readings_decide_nothing() {
    let settings = Autoscale { figure: Figure::Cpu, target: 70, down_after: MINUTE, bounds: 1..=9 };
    let mut readings = Readings::default();
    readings.set_count(1, Timestamp(0));
    (1..=3).for_each(|at| readings.add(Timestamp(at), Some(150.0), MINUTE));
    let reason = "150% CPU; the target is 70 for each instance".to_owned();
    assert_eq!(readings.decide(&settings, Timestamp(3)), Some(Decision { count: 3, reason }));
    assert_eq!(readings.decide(&settings, Timestamp(3) + MINUTE), None);
}
