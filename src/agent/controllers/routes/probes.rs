//! Probes remote instances whose health no other agent reports any more.

use std::{net::SocketAddr, time::Duration};

use tokio::time::sleep;

use crate::{
    agent::workers::{Next, Status, Workers},
    runtime::process::{HttpCheck, check_remote},
};

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);

pub type Probes = Workers<SocketAddr, (), Passes>;

pub struct Passes(bool);

impl Status<()> for Passes {
    type Outcome = bool;
    const WRITES: bool = false;

    fn record(&mut self, (): &(), passes: bool) -> Next {
        self.0 = passes;
        Next::After(INTERVAL)
    }
}

/// Returns whether the endpoint is healthy, starting a probe if needed. Returns `was` until the
/// probe finds otherwise.
pub fn passes(
    probes: &mut Probes,
    endpoint: SocketAddr,
    was: bool,
    http: impl FnOnce() -> Option<HttpCheck>,
) -> bool {
    let probe = probes.want(endpoint, (), || Passes(was));
    probe.start_if_due(|(), &mut Passes(last)| {
        let http = http();
        // The job ends only when the result changes, so that a steady result costs no rounds.
        async move {
            while check_remote(endpoint, http.as_ref(), TIMEOUT).await == last {
                sleep(INTERVAL).await;
            }
            !last
        }
    });
    probe.status.0
}
