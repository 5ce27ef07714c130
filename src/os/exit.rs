//! The exit status of a process, whether or not it was our child.

use std::{
    os::{fd::BorrowedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
};

use rustix::{
    ioctl::{self, Updater, opcode},
    process::{self as sys, Signal, WaitId, WaitIdOptions},
};

use super::stat::stat;
use crate::model::ProcessId;

pub fn describe(status: ExitStatus) -> String {
    let Some(signal) = status.signal() else {
        return format!("exited with status {}", status.code().unwrap_or_default());
    };
    let hint = if signal == Signal::KILL.as_raw() { " (KILL)" } else { "" };
    format!("killed by signal {signal}{hint}")
}

/// Returns the status of an exited process, and reaps it if it is our child. For any other process,
/// the status is only available until its parent reaps it, or on Linux 6.15 and later.
pub(super) fn collect(id: &ProcessId, handle: BorrowedFd) -> Option<ExitStatus> {
    let reaped = || {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = sys::waitid(WaitId::PidFd(handle), options).ok()??;
        status.exit_status().map(|code| code << 8).or(status.terminating_signal())
    };
    let unreaped = || {
        let stat = stat(id.pid).ok()?;
        stat.wait_status.filter(|_| stat.ended && stat.started == id.started)
    };
    reaped().or_else(unreaped).or_else(|| kept_by_kernel(handle)).map(ExitStatus::from_raw)
}

/// The first version of the kernel's `struct pidfd_info`.
#[repr(C)]
#[derive(Default)]
struct PidfdInfo {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    wait_status: i32,
}

#[expect(unsafe_code, reason = "no crate wraps PIDFD_GET_INFO")]
fn kept_by_kernel(handle: BorrowedFd) -> Option<i32> {
    const GET_INFO: ioctl::Opcode = opcode::read_write::<PidfdInfo>(0xFF, 11);
    const INFO_EXIT: u64 = 1 << 3;
    let mut info = PidfdInfo { mask: INFO_EXIT, ..PidfdInfo::default() };
    // SAFETY: the opcode carries the size of `info`, and the kernel touches no more than that.
    unsafe { ioctl::ioctl(handle, Updater::<GET_INFO, _>::new(&mut info)) }.ok()?;
    (info.mask & INFO_EXIT != 0).then_some(info.wait_status)
}
