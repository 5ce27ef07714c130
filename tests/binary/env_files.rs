//! `env_file`, with files as written for other tools.

use crate::harness::{Project, processes, wait_for};

const SERVICE: &str = "[service.a]\ncommand = ['sleep', '3600']\nrollout = { min_healthy = '0s' }\nenv_file = 'app.env'\n";

#[test]
fn references_are_expanded_and_passwords_keep_their_dollar_signs() {
    let project = Project::new(&format!("{SERVICE}env = {{ TOKEN = '${{{{ secret.TOKEN }}}}' }}"));
    project.write(".env", "SITE=Other\nTOKEN=a${SITE}b$SITE\nREGION=eu\n");
    project.write(
        "app.env",
        "SITE=Shop\nSENDER=\"${SITE} team\"\nPASSWORD=pa$$word\nAS_WRITTEN='${SITE}'\n\
         export URL=https://${REGION}.test:${WEB_PORT:-80}/$SITE # the front\nHASH=$2y$10$abc\nNO=${INSTANCE}\n",
    );
    project.run("apply --yes").exits(0);
    let pid = project.pids()[0];
    assert_eq!(
        ["SENDER", "PASSWORD", "AS_WRITTEN", "URL", "HASH", "NO", "TOKEN"]
            .map(|it| processes::variable(pid, it).unwrap()),
        [
            "Shop team",
            "pa$$word",
            "${SITE}",
            "https://eu.test:80/Shop",
            "$2y$10$abc",
            "0",
            "a${SITE}b$SITE"
        ]
    );
}

#[test]
fn a_later_file_uses_and_replaces_an_earlier_ones_variables() {
    let project = Project::new(&SERVICE.replace("'app.env'", "['app.env', 'local.env']"));
    project.write("app.env", "A=1\nB=1\n");
    project.write("local.env", "B=${A}2\n");
    project.run("apply --yes").exits(0);
    assert_eq!(processes::variable(project.pids()[0], "B").unwrap(), "12");
}

#[test]
fn an_invalid_env_file_fails_the_plan_with_its_line_and_an_unset_name_warns() {
    for kind in ["service", "task"] {
        let project = Project::new(&format!("[{kind}.a]\ncommand = 'true'\nenv_file = 'app.env'"));
        project.write("app.env", "A=1\nthis is no variable\n");
        project.run("plan").exits(2).says("app.env:2");
        project.write("app.env", "A=${MISSING}\n");
        project.run("plan").exits(0).says("MISSING");
    }
}

#[test]
fn an_invisible_character_is_named_in_the_error() {
    let project = Project::new("[service.a]\ncommand\u{a0}= 'true'");
    project.run("plan").exits(2).says("a no-break space (U+00A0)");
    project.write("trueup.toml", SERVICE);
    project.write("app.env", "A\u{200b}=1\n");
    project.run("plan").exits(2).says("a zero-width space");
}

#[test]
fn a_converted_compose_file_preserves_process_environments() {
    let project = Project::empty();
    std::fs::create_dir(project.root.join("api")).unwrap();
    project.write("local.env", "FROM=beside\n");
    project.write("api/local.env", "FROM=api\nMODE=file\nOWN=file\n");
    project.write(
        "process-compose.yaml",
        "environment: [MODE=top, REGION]\nprocesses:\n  api:\n    command: exec sleep 3600\n    working_dir: api\n    \
         env_file: local.env\n    environment: [OWN=process]\n",
    );
    project.run_after("export REGION=eu", "init --from process-compose.yaml").exits(0);
    project.run("apply --yes").exits(0);
    let pid = project.running("sleep").pop_first().unwrap();
    let values = ["FROM", "MODE", "OWN", "REGION"].map(|it| processes::variable(pid, it).unwrap());
    assert_eq!(values, ["api", "file", "process", "eu"]);
}

#[test]
fn a_reference_in_dotenv_is_expanded_as_in_the_original_tool() {
    let compose = "processes:\n  a:\n    command: exec sleep 3600\n    environment: ['URL=${URL}', 'COPY=${URL}/2']\n";
    for (file, text, expected) in [
        ("process-compose.yaml", compose, [("URL", "pg://db/x"), ("COPY", "pg://db/x/2")]),
        ("Procfile", "a: exec sleep 3600", [("URL", "pg://${HOST}/x"), ("PORT", "5000")]),
    ] {
        let project = Project::empty();
        project.write(".env", "HOST=db\nFLAG\nURL=pg://${HOST}/x\n");
        project.write(file, text);
        project.run(&format!("init --from {file}")).exits(0);
        project.run("apply --yes").exits(0);
        let pid = project.running("sleep").pop_first().unwrap();
        for (name, value) in expected {
            assert_eq!(processes::variable(pid, name).unwrap(), value, "{file}");
        }
    }
}

#[test]
fn each_instance_of_a_formation_has_foremans_port() {
    let project = Project::empty();
    project.write(".foreman", "formation: jobs=2\n");
    project.write("Procfile", "jobs: exec sleep 3600");
    project.run("init --from Procfile").exits(0);
    project.run("apply --yes").exits(0);
    let pids = project.running("sleep");
    let mut ports: Vec<_> =
        pids.into_iter().filter_map(|it| processes::variable(it, "PORT")).collect();
    ports.sort();
    assert_eq!(ports, ["5000", "5001"]);
}

#[test]
fn a_password_built_from_references_is_masked() {
    let project =
        Project::new(&SERVICE.replace("['sleep', '3600']", "'echo $URL; exec sleep 3600'"));
    project.write("app.env", "WORD=plum-kettle\nURL=pg://me:${WORD}@${PLACE}/x\n");
    project.run("apply --yes").exits(0);
    let shown =
        wait_for("it has spoken", || Some(project.run("logs a").out).filter(|it| it.contains('|')));
    assert!(!shown.contains("plum-kettle"), "{shown}");
}
