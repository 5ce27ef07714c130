//! The clock, ports, disk and balancers as the agent sees them. The simulation replaces them.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;

use crate::{
    drivers::balancer::{BalancerDriver, Spec},
    model::{Endpoints, Timestamp},
    os::{self, Folder, clock, files, port},
};

/// Keeps other agents on this machine from choosing a port, until it is dropped.
pub type Reservation = Box<dyn Send + Sync>;

#[async_trait]
pub trait System: Send + Sync {
    fn now(&self) -> Timestamp;

    /// Returns the CPU time that this thread has used.
    fn cpu_time(&self) -> Duration;

    fn reserve_port(&self, port: u16) -> io::Result<Reservation>;

    fn reserve_free_port(&self, ip: IpAddr) -> io::Result<(u16, Reservation)>;

    /// Checks that a server could listen on the address.
    fn check_port(&self, address: SocketAddr) -> io::Result<()>;

    /// Replaces a private file, and returns once it is on disk.
    async fn write_file(&self, path: PathBuf, content: Vec<u8>) -> io::Result<()>;

    /// Returns a balancer's driver. See [`Spec::driver_replacing`].
    fn balancer_replacing(
        &self,
        spec: &Spec,
        name: &str,
        earlier: &[Spec],
        owned: &Endpoints,
    ) -> Box<dyn BalancerDriver>;

    fn balancer(&self, spec: &Spec, name: &str) -> Box<dyn BalancerDriver> {
        self.balancer_replacing(spec, name, &[], &Endpoints::new())
    }
}

pub struct RealSystem(pub Folder);

#[async_trait]
impl System for RealSystem {
    fn now(&self) -> Timestamp {
        clock::now()
    }

    fn cpu_time(&self) -> Duration {
        clock::thread_time()
    }

    fn reserve_port(&self, port: u16) -> io::Result<Reservation> {
        Ok(Box::new(port::reserve(port)?))
    }

    fn reserve_free_port(&self, ip: IpAddr) -> io::Result<(u16, Reservation)> {
        let reservation = port::reserve_free(ip)?;
        Ok((reservation.port, Box::new(reservation)))
    }

    fn check_port(&self, address: SocketAddr) -> io::Result<()> {
        port::check(address)
    }

    async fn write_file(&self, path: PathBuf, content: Vec<u8>) -> io::Result<()> {
        os::blocking(move || files::write_durably(&path, &content, Some(0o600))).await
    }

    fn balancer_replacing(
        &self,
        spec: &Spec,
        name: &str,
        earlier: &[Spec],
        owned: &Endpoints,
    ) -> Box<dyn BalancerDriver> {
        spec.driver_replacing(&self.0, name, earlier, owned)
    }
}
