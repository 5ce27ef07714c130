//! Counts and logs one attempt to have a member answer a request.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::{access_log::AccessLog, meter::Meter, request::Request};

/// The status that is logged, as by nginx, for a request whose client left before the reply.
pub const CLIENT_LEFT: u16 = 499;
/// A reply that breaks off after this long is taken for a stream, which ends so at every deploy.
const STREAMS_AFTER: Duration = Duration::from_secs(10);

pub struct Attempt<'a> {
    pub log: &'a AccessLog,
    pub meter: &'a Meter,
    pub request: &'a Request<'a>,
    pub member: SocketAddr,
    /// When the request arrived, and when this attempt began.
    pub arrived: Instant,
    pub began: Instant,
    pub is_waiting: AtomicBool,
}

impl Attempt<'_> {
    /// Notes that the member has the whole request, and has not begun its reply.
    pub fn wait(&self) {
        self.is_waiting.store(true, Relaxed);
        self.meter.count(|tally| {
            let backlog = tally.backlog(self.member);
            (backlog.sent, backlog.waiting) = (backlog.sent + 1, backlog.waiting + 1);
        });
    }

    /// Counts a request whose reply has begun, or that has failed for good.
    pub fn reply(&self, status: u16) {
        let (now, was_waiting) = (Instant::now(), self.is_waiting.swap(false, Relaxed));
        self.meter.count(|tally| {
            tally.total.record(status >= 500, Some(now - self.arrived));
            tally.counts(self.member).record(status >= 500, Some(now - self.began));
            tally.backlog(self.member).waiting -= u64::from(was_waiting);
        });
        self.log.write(self.request, Some(self.member), status, now - self.arrived);
    }

    /// Counts an error for a reply with this status that the member did not finish, or ended with
    /// a gRPC error.
    pub fn break_off(&self, status: u16) {
        if status < 500 && self.began.elapsed() < STREAMS_AFTER {
            self.meter.count(|tally| {
                tally.total.errors += 1;
                tally.counts(self.member).errors += 1;
            });
        }
    }

    /// Logs a request whose client left before the reply. It is neither a success nor an error.
    pub fn abandon(&self) {
        self.log.write(self.request, Some(self.member), CLIENT_LEFT, self.arrived.elapsed());
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if *self.is_waiting.get_mut() {
            self.meter.count(|tally| tally.backlog(self.member).waiting -= 1);
        }
    }
}
