//! A store that cannot be written, or that has been damaged.

use std::{fmt::Write, fs};

use crate::harness::{
    Project,
    api::Api,
    processes::{self, Signal},
    wait_until,
};

fn files(count: usize) -> String {
    (0..count).fold(String::new(), |mut manifest, n| {
        let _ = writeln!(manifest, "[file.f{n}]\npath = 'out/{n}'\ncontent = '{n}'");
        manifest
    })
}

/// A file size limit fails writes as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_at_any_point_gives_a_clear_error_and_the_next_run_finishes() {
    for blocks in [4, 100, 400, 800] {
        let project = Project::applied(&files(1));
        project.write("trueup.toml", &files(60));
        let ran = project.run_after(&format!("ulimit -f {blocks}"), "apply --yes --parallel 2");
        ran.exits(1).says("disk is full");
        project.run("state verify").exits(0);
        project.run("get f0").exits(0);
        project.run("apply --yes").exits(0);
        project.run("destroy --yes").exits(0);
        assert_eq!(project.files_under("out").len(), 0);
    }
}

#[test]
fn an_export_that_cannot_be_written_fails() {
    let project = Project::applied(&files(1));
    project.run_after("exec >/dev/full", "state export").exits(1).says("No space left");
}

type Damage = fn(&mut Vec<u8>);

/// Asserts that every command rejects the store without changing it, and that an import restores
/// the stack.
fn assert_refused_until_restored(project: &Project) {
    let stored = || {
        ["", "-wal"].map(|end| {
            fs::read(project.root.join(format!(".trueup/state.db{end}"))).unwrap_or_default()
        })
    };
    let before = stored();
    for line in ["apply --yes", "destroy --yes", "status", "state export", "state verify"] {
        project.run(line).exits(1).says("damaged");
    }
    assert!(stored() == before, "the damaged files were changed");
    project.run("state import saved.json").exits(0).says("the store was damaged");
    project.run("state verify").exits(0);
    project.run("get f0").exits(0);
    assert!(project.files_under(".trueup/backups").len() > 1 || before[0].is_empty());
}

#[test]
fn a_damaged_store_is_never_treated_as_empty() {
    let garble = |bytes: &mut Vec<u8>| bytes[4096..].fill(0xa5);
    let ways: [Option<Damage>; 5] = [
        Some(|bytes| bytes.fill(b'x')),
        Some(Vec::clear),
        Some(|bytes| bytes.truncate(8192)),
        Some(garble),
        None,
    ];
    for way in ways {
        let project = Project::applied(&files(20));
        project.write("saved.json", &project.export().to_string());
        let path = project.root.join(".trueup/state.db");
        // A leftover write-ahead log would hide the damage.
        rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
            .unwrap();
        let mut bytes = fs::read(&path).unwrap();
        match way {
            Some(damage) => {
                damage(&mut bytes);
                fs::write(&path, bytes).unwrap();
            }
            None => fs::remove_file(&path).unwrap(),
        }
        assert_refused_until_restored(&project);
    }
}

#[test]
fn commits_lost_with_the_write_ahead_log_are_detected() {
    let api = Api::start();
    let project = Project::applied(&files(1));
    project.write("saved.json", &project.export().to_string());
    project.write("trueup.toml", &(files(1) + &api.manifest(&["a"])));
    api.content().held = Some("put");
    let apply = project.start("apply --yes");
    wait_until("it is at work", || !api.content().documents.is_empty());
    processes::signal(apply.pid(), Signal::KILL);
    apply.finish();
    project.write(".trueup/state.db-wal", &"garbled ".repeat(1000));
    assert_refused_until_restored(&project);
}

#[test]
fn instances_missing_from_a_restored_state_are_stopped() {
    let project = Project::applied("[service.w]\ncommand = ['sleep', '1000']");
    project.write("saved.json", &project.export().to_string());
    let first = project.running("sleep");
    project.run("scale w 3").exits(0);
    processes::kill(project.agent().unwrap());
    project.write(".trueup/state.db", "");
    project.run("state import saved.json").exits(0);
    wait_until("only the first is left", || project.running("sleep") == first);
}
