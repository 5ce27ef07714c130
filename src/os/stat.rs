//! Reads a process's status, and the boot id, from `/proc`.

use std::{fs, io, sync::OnceLock};

use rustix::process::{self as sys, Signal};

pub fn boot() -> &'static str {
    static BOOT: OnceLock<String> = OnceLock::new();
    BOOT.get_or_init(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
    })
}

#[derive(Clone)]
pub struct Stat {
    pub pid: i32,
    pub name: String,
    pub ended: bool,
    pub suspended: bool,
    /// Whether this is a kernel thread.
    pub kernel: bool,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub started: u64,
    pub children_ticks: u64,
    pub resident_pages: u64,
    /// The wait status, or `None` if this user may not see it.
    pub wait_status: Option<i32>,
    /// A bit for each signal, with signal 1 as the lowest.
    ignored: u64,
    caught: u64,
}

impl Stat {
    pub fn ignores(&self, signal: Signal) -> bool {
        self.ignored >> (signal.as_raw() - 1) & 1 == 1
    }

    pub fn catches(&self, signal: Signal) -> bool {
        self.caught >> (signal.as_raw() - 1) & 1 == 1
    }
}

pub fn stat(pid: i32) -> io::Result<Stat> {
    const KERNEL_THREAD: u64 = 0x0020_0000;
    let bytes = fs::read(format!("/proc/{pid}/stat"))?;
    let text = String::from_utf8_lossy(&bytes);
    let parse = || {
        // The command's name, in brackets, may contain anything; the fields after it are plain.
        let (name, fields) = text.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = fields.split_whitespace().collect();
        // Fields are numbered as in proc(5).
        let count = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let signed = |number: usize| fields.get(number - 3)?.parse::<i32>().ok();
        Some(Stat {
            pid,
            ended: matches!(*fields.first()?, "Z" | "X") && count(20)? <= 1,
            name: name.to_owned(),
            suspended: *fields.first()? == "T",
            ignored: count(33)?,
            caught: count(34)?,
            kernel: count(9)? & KERNEL_THREAD != 0,
            parent: signed(4)?,
            group: signed(5)?,
            session: signed(6)?,
            started: count(22)?,
            children_ticks: count(16)? + count(17)?,
            resident_pages: count(24)?,
            wait_status: signed(52).filter(|&status| status != 0 || sys::geteuid().is_root()),
        })
    };
    parse().ok_or_else(|| io::ErrorKind::InvalidData.into())
}
