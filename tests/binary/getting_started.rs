//! Getting started: `init`, help, completions and the schema.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::{BINARY, Project, http, servers::tool, wait_for, wait_until};

#[test]
fn the_starter_manifest_works_unchanged_and_from_a_subfolder() {
    let project = Project::empty();
    project.run("status").exits(2).says("`trueup init`");
    project.run("init").exits(0).says("service.hello");
    assert!(!project.root.join(".trueup").exists());
    project.run_after("mkdir -p a/b; cd a/b", "apply --yes").exits(0);
    wait_until("it has spoken", || project.run("logs hello").out.contains("hello from instance 1"));
    project.run("plan --check").exits(0);

    let commented = project.read("trueup.toml").unwrap();
    let (own, example) = commented.split_once("#\n").unwrap();
    project.write("trueup.toml", &(own.to_owned() + &example.replace("# ", "").replace("#\n", "")));
    project.run("plan").exits(0).says("route.web");
}

#[test]
fn init_overwrites_nothing_and_writes_nothing_for_invalid_input() {
    let project = Project::new("mine");
    project.write("Procfile", "a: true");
    for line in ["init", "init --from Procfile"] {
        project.run(line).exits(2).says("already");
        assert_eq!(project.read("trueup.toml").unwrap(), "mine");
    }
    project.remove("trueup.toml");
    project.write("broken.yaml", "processes: {a: [");
    project.run("init --from broken.yaml").exits(2).says("broken.yaml");
    project.run("init --from Procfil").exits(2).says("there is no Procfil");
    project.write(".env", "A=1\nB='hunter2");
    project.run("init --from Procfile").exits(2).says(".env:2: a quote is never closed");
    assert_eq!(project.read("trueup.toml"), None);
}

#[test]
fn a_mistake_in_a_converted_file_is_named_and_the_rest_is_kept() {
    let project = Project::empty();
    let circle =
        "processes: {a: {command: x, depends_on: {b: }}, b: {command: x, depends_on: {a: }}}";
    project.write("circle.yaml", circle);
    project.run("init --from circle.yaml").exits(0).says("cycle");
    project.run("plan").exits(0).says("service.b");
}

#[test]
fn a_converted_procfile_runs_with_its_dotenv_once_it_is_applied() {
    let (project, (port, _held)) = (Project::empty(), http::fixed_ports());
    project.write(".env", &format!("PORT={port}\nWORD='two words'\n"));
    project.write(".foreman", "formation: all=1\ntimeout: 9\n");
    let procfile = "web: test -e migrated && exec ./trueup sample web\n\
                    release: touch migrated\n\
                    mail-jobs: echo \"$WORD\" > said; exec sleep 1000\n";
    project.write("Procfile", procfile);
    let told = project.run("init --from Procfile --json").exits(0).json();
    assert_eq!(told["records"], json!(["service.web", "task.release", "service.mail-jobs"]));
    assert!(
        told["notes"].as_array().unwrap().iter().any(|note| note["subject"] == ".foreman: timeout")
    );
    assert!(!project.read("trueup.toml").unwrap().contains("two words"));
    assert_eq!((project.read("migrated"), project.read("said")), (None, None));

    project.run("apply --yes").exits(0);
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    wait_until("it has spoken", || project.read("said").as_deref() == Some("two words\n"));
}

#[test]
fn a_converted_compose_file_runs_in_dependency_order() {
    let project = Project::empty();
    project.write(".env", "TOKEN=\"it's secret\"\n");
    let compose = r#"
processes:
  seed: { command: "[[ -d . ]] && echo seeded > log" }
  worker:
    command: echo "$$AUTH $$SHARD" >> log; exec sleep 1000
    environment: ["AUTH=Bearer ${TOKEN}", "SHARD=`$$-{{.PC_REPLICA_NUM}}"]
    depends_on: { seed: { condition: process_completed_successfully } }
    readiness_probe: { exec: { command: grep -q Bearer log }, period_seconds: 1 }
    is_tty: true
"#;
    project.write("process-compose.yaml", compose);
    project.run("init --from process-compose.yaml").exits(0).says("worker.is_tty: left out");
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("log").unwrap(), "seeded\nBearer it's secret `$-0\n");
}

#[test]
fn a_converted_crontab_keeps_its_times_variables_and_percent_signs() {
    let project = Project::empty();
    let crontab = "# m h dom mon dow command\r\nMAILTO=ops@example.com\r\nCRON_TZ=Europe/Paris\r\n\
        WORD = \"two words\"\r\n\
        30 2 29 feb * printf '\\%s\\n' \"$WORD\" '${{ x }}' > said\r\n\
        @yearly cat > letter%Dear all,%bye\r\n\
        @reboot ./start\r\n61 * * * * ./never\r\n";
    project.write("crontab", crontab);
    let told = project.run("init --from crontab").exits(0);
    for note in ["line 2: trueup sends no mail", "line 7: left out: @reboot", "line 8: left out"] {
        told.says(note);
    }
    project.run_after("export HOME=\"$PWD\"", "apply --yes").exits(0);
    assert_eq!(project.status()["tasks"][1]["schedule"], "30 2 29 feb * in Europe/Paris");
    project.run("run printf").exits(0);
    project.run("run cat").exits(0);
    assert_eq!(project.read("said").unwrap(), "two words\n${{ x }}\n");
    assert_eq!(project.read("letter").unwrap(), "Dear all,\nbye\n");
}

#[test]
fn a_copied_system_crontab_keeps_its_users_and_a_password_is_pointed_out_once() {
    let project = Project::empty();
    let crontab =
        "DB_PASSWORD=hunter2\n17 * * * * root /srv/rotate\n0 1 * * * not-here /srv/report\n";
    project.write("myapp", crontab);
    let told = project.run("init --from myapp --json").exits(0).json();
    assert_eq!(told["records"], json!(["task.rotate", "task.report"]));
    assert_eq!(told["notes"].to_string().matches("DB_PASSWORD").count(), 1);
    assert!(project.read("trueup.toml").unwrap().contains("user = \"not-here\""));
}

const SUPERVISORD: &str = r#"
[supervisord]
nodaemon=true
environment=SHARED="from main",OWN="lost"
[include]
files = conf.d/*.conf
"#;

const PROGRAMS: &str = r#"
; A comment.
[program:worker]
command = sh %(here)s/../show "two words" 100%% a#b --id=%(process_num)02d
    %(ENV_FROM_OUTSIDE)s ; a comment
process_name = %(program_name)s_%(process_num)d
numprocs = 2
numprocs_start = 1
directory = %(here)s
environment =
    OWN="a,b=c",
    NAME='%(program_name)s'
stopsignal = INT
priority = 5

[program:idle]
command: sleep 3600
autostart: false
"#;

/// Sets up two programs that write down their arguments, variables and folder.
fn with_supervisord_conf() -> Project {
    let project = Project::empty();
    std::fs::create_dir(project.root.join("conf.d")).unwrap();
    project.write("supervisord.conf", SUPERVISORD);
    // supervisord would split the folder's name at its space.
    project.write("conf.d/app.conf", &PROGRAMS.replace("%(here)s/../show", "'%(here)s/../show'"));
    let show = r#"printf '%s|' "$@" "$SHARED" "$OWN" "$NAME" "${PWD##*/}" > "../new$4"
        mv "../new$4" "../saw$4"; exec sleep 3600"#;
    project.write("show", show);
    project
}

fn assert_the_programs_saw_their_settings(project: &Project) {
    for id in ["--id=01", "--id=02"] {
        let saw = wait_for("it has started", || project.read(&format!("saw{id}")));
        assert_eq!(saw, format!("two words|100%|a#b|{id}|outside|from main|a,b=c|worker|conf.d|"));
    }
    wait_until("only those two run", || project.running("sleep").len() == 2);
}

#[test]
fn a_converted_supervisord_conf_runs_its_programs() {
    let project = with_supervisord_conf();
    let told = project.run("init --from supervisord.conf").exits(0);
    told.says("FROM_OUTSIDE");
    told.says("`priority` is left out");
    project.write(".env", "FROM_OUTSIDE=outside");
    project.run("apply --yes").exits(0);
    assert_the_programs_saw_their_settings(&project);
}

#[test]
#[ignore = "needs supervisord"]
fn supervisord_itself_runs_those_programs_the_same_way() {
    let project = with_supervisord_conf();
    let start = "FROM_OUTSIDE=outside supervisord -c \"$PWD/supervisord.conf\" > output 2>&1 &";
    tool(&project, "sh", &["-c", start]).unwrap();
    assert_the_programs_saw_their_settings(&project);
}

#[test]
fn completions_the_man_page_and_the_schema_match_the_code() {
    let project = Project::empty();
    project.run("scale --help").exits(0).says("Examples:\n  trueup scale web 5");
    let man = project.run("man").exits(0);
    for part in ["trueup state resolve", r"\-\-if\-revision", "EXIT STATUS"] {
        man.says(part);
    }
    let schema: serde_json::Value =
        serde_json::from_str(&project.run("schema").exits(0).out).unwrap();
    let service = &schema["properties"]["service"]["additionalProperties"]["properties"];
    assert_eq!(service["instances"]["anyOf"][0]["maximum"], 10_000);

    for shell in ["zsh", "fish", "bash"] {
        let script = project.run(&format!("completions {shell}")).exits(0).out;
        assert!(script.contains("if-plan") && !script.contains("demo-cleanup"), "{shell}");
        project.write("script", &script);
    }
    let ask = ". ./script; COMP_WORDS=(trueup state re); COMP_CWORD=2; _trueup trueup re state; echo $COMPREPLY";
    let offered = Command::new("bash").args(["-c", ask]).current_dir(&project.root).output();
    assert_eq!(offered.unwrap().stdout, b"resolve\n");
}

#[test]
fn piped_output_is_plain_and_a_closed_pipe_is_no_error() {
    let project = Project::applied("[task.a]\ncommand = 'echo ran'\n");
    let lines = [
        "--help",
        "apply --help",
        "plan",
        "get",
        "get a --json",
        "status",
        "history",
        "logs a",
        "state export",
        "state verify",
        "unit",
        "man",
        "schema",
        "completions bash",
        "refresh",
        "set a annotation=x --json",
    ];
    for line in lines {
        assert!(!project.run(line).exits(0).out.contains('\x1b'), "{line}");
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(BINARY);
        command.args(line.split(' ')).current_dir(&project.root).stdin(Stdio::null());
        let ran = command.stdout(writer).output().unwrap();
        assert_eq!(
            (ran.status.code(), &*String::from_utf8_lossy(&ran.stderr)),
            (Some(0), ""),
            "{line}"
        );
    }
    project.run_after("exec > /dev/full", "get --json").exits(1).says("cannot write the output");
}
