//! trueup: a terminal operations console.
//!
//! Imports point one way, down this list.
//!
//! | module | job |
//! | --- | --- |
//! | [`cli`] | arguments, text and JSON output, exit codes |
//! | [`demo`] | the sample stack and its servers |
//! | [`console`], [`agent`], [`proxy`] | the terminal UI; supervision and convergence; the built-in balancer |
//! | [`ops`] | the verbs, written once for console and commands |
//! | [`manifest`] | files to records |
//! | [`providers`], [`rollout`] | one module per kind; a service's next moves |
//! | [`logs`] | capping, indexing and merging services' output |
//! | [`engine`] | planner, executor, journal, refresh, fan-out |
//! | [`store`], [`secrets`] | the compare-and-swap store and its back ends; what is never stored |
//! | [`os`], [`model`] | Linux system calls; plain types and their rules |

mod agent;
mod cli;
mod console;
mod demo;
mod drivers;
mod engine;
#[cfg(test)]
mod fuzz;
mod kinds;
mod logs;
mod manifest;
mod model;
mod ops;
mod os;
mod proxy;
mod render;
mod rollout;
mod runtime;
mod schema;
mod secrets;
mod store;

use std::process::ExitCode;

use crate::os::current_process;

/// The exit status of a Rust program that panics.
const PANICKED: i32 = 101;

fn main() -> ExitCode {
    current_process::show_as(c"trueup");
    report_panics();
    cli::main()
}

/// Makes a panic on any thread exit the process. Exiting is safe, because all completed work is
/// journaled; continuing without one of the tasks is not.
fn report_panics() {
    let (report, _) = color_eyre::config::HookBuilder::default()
        .theme(color_eyre::config::Theme::new())
        .panic_section(
            "This is a bug in trueup. Services keep running, and no stored data is lost.",
        )
        .into_hooks();
    std::panic::set_hook(Box::new(move |panic| {
        use std::io::Write;
        console::restore_terminal();
        let _ = writeln!(std::io::stderr(), "{}", report.panic_report(panic));
        std::process::exit(PANICKED);
    }));
}
