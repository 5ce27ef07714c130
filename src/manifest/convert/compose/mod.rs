//! A `process-compose.yaml`. Each key is taken out as it is carried over, so those that remain are
//! the ones to name.

mod process;
mod section;
mod words;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use self::{process::Process, section::Section};
use super::{Conversion, Surroundings};
use crate::{
    model::{Address, fields},
    providers::{service, task},
};

/// What all processes of the file share.
struct Project<'a> {
    around: &'a Surroundings,
    addresses: BTreeMap<String, Address>,
    environment: Vec<(String, String)>,
    vars: BTreeMap<String, String>,
    /// Whether `$NAME` is filled in before any shell sees it.
    expands: bool,
    /// Another than bash, with its argument.
    shell: Option<[String; 2]>,
}

pub(super) fn convert(text: &str, around: &Surroundings) -> Result<Conversion, String> {
    let document: Value =
        serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
    let mut top = Section::of(String::new(), Some(document))?;
    let processes = top.section("processes")?.into_entries();
    if processes.is_empty() {
        return Err("it has no `processes`, as a process-compose.yaml would".to_owned());
    }
    let mut converted = Conversion { name: top.text("name")?, ..Conversion::default() };
    let bare = Surroundings { dir: around.dir.clone(), dotenv: None };
    let mut shell = top.section("shell")?;
    let mut project = Project {
        around: if top.flag("is_dotenv_disabled")? { &bare } else { around },
        addresses: BTreeMap::new(),
        environment: top.environment()?,
        vars: top.vars()?,
        expands: !top.flag("disable_env_expansion")?,
        shell: (shell.text("shell_command")?.zip(shell.text("shell_argument")?)).map(Into::into),
    };
    top.ignore(&["version", "is_strict"]);
    top.name_the_rest(&mut converted);
    shell.name_the_rest(&mut converted);

    let awaited = awaited(&processes);
    for (name, process) in &processes {
        let is_task = awaited.contains(name.as_str())
            && process["availability"]["restart"] != "always"
            && process["disabled"] != true;
        let address = converted.address(if is_task { task::KIND } else { service::KIND }, name)?;
        project.addresses.insert(name.clone(), address);
    }
    let mut ports = BTreeSet::new();
    for (name, given) in processes {
        let given = Section::of(name.clone(), Some(given))?;
        Process::convert(&project, &name, given, &mut ports, &mut converted)?;
    }
    Ok(converted)
}

/// The processes for whose end another waits.
fn awaited(processes: &[(String, Value)]) -> BTreeSet<&str> {
    let waits = processes.iter().filter_map(|(_, process)| process["depends_on"].as_object());
    let for_end =
        waits.flatten().filter(|(_, how)| condition(how).starts_with("process_completed"));
    for_end.map(|(name, _)| name.as_str()).collect()
}

fn condition(dependency: &Value) -> String {
    fields::show(dependency.get("condition").unwrap_or(dependency))
}
