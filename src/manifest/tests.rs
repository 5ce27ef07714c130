use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::fields;

fn read(text: &str) -> Result<Manifest, Mistakes> {
    let folder = Folder::at(env!("CARGO_MANIFEST_DIR").as_ref()).unwrap();
    parse::manifest(text, &folder, &Kinds::new(&folder))
}

fn mistakes(text: &str) -> String {
    read(text).err().expect("it has mistakes").to_string()
}

#[test]
fn every_mistake_is_reported_with_its_line_and_the_nearest_name() {
    insta::assert_snapshot!(mistakes(
        r#"[servise.api]
command = "api"

[service.web]
comand = "web"
instances = -1
health = { htp = "/", interval = 5 }
state = "stoped"

[service.jobs]
command = "jobs ${{ file.confg.path }} ${{ file.config.pth }}"

[file.config]
path = "app.conf"
content = ""

[file.twin]
path = "./app.conf"
source = "Cargo.toml"

[file."bad name"]

[file.lost]
path = "lost"
source = "no/such/file"
mode = 640

[balancer.edge]
kind = "bultin"

[route.shop]
service = "jobs"
balancers = [
  "edge",
  "egde",
]
"#
    ));
}

#[test]
fn a_syntax_error_does_not_hide_the_other_mistakes() {
    let report =
        mistakes("[file.a]\npath = \"a\ncontent = \"\"\n[service.b]\ncommand = \"b\"\nprot = 1\n");
    let lines: Vec<_> = report.lines().skip(1).collect();
    assert_eq!(lines.len(), 2, "{report}");
    assert!(lines[0].starts_with("trueup.toml:2: "), "{report}");
    assert_eq!(lines[1], "trueup.toml:6: service.b.prot: unknown field; did you mean `port`?");
}

#[test]
fn a_cycle_is_reported_as_its_path() {
    let file = |name, next| {
        format!("[file.{name}]\npath = \"{name}\"\ncontent = \"${{{{ file.{next}.path }}}}\"\n")
    };
    assert_eq!(
        mistakes(&[file("a", "b"), file("b", "c"), file("c", "a")].concat()),
        "trueup.toml:3: file.a.content: these depend on each other in a cycle: file.a -> file.b -> file.c -> file.a"
    );
}

#[test]
fn overlapping_ports_are_a_mistake() {
    let service =
        |name, port| format!("[service.{name}]\ncommand = \"x\"\nport = {port}\ninstances = 3\n");
    assert!(read(&[service("a", 9100), service("b", 9103)].concat()).is_ok());
    assert_eq!(
        mistakes(&[service("a", 9100), service("b", 9102)].concat()),
        "trueup.toml:7: service.b.port: 127.0.0.1:9102 already belongs to service.a"
    );
}

#[test]
fn a_manifest_that_declares_nothing_is_a_mistake() {
    assert!(mistakes("name = \"shop\"\n").contains("declares nothing"));
}

#[test]
fn other_spellings_give_the_same_spec() {
    let text = "\u{feff}[service.web]\r\ncommand = 'w'\r\ninstances = \"3\"\r\nstop_timeout = \"90s\"\r\nstop_signal = \"sigint\"\r\nenv = { A = 1, B = true }";
    let spec = json!({"command": "w", "instances": 3, "stop_timeout": "1m 30s", "stop_signal": "INT", "env": {"A": "1", "B": "true"}});
    assert_eq!(read(text).unwrap().specs.pop_first().unwrap().1.spec, fields::of(&spec));
}

proptest! {
    #[test]
    fn a_damaged_manifest_never_panics(at in 0..1500_usize, cut in 0..40_usize, insert in r#"[\[\]{}=".,\n$a1é-]{0,6}"#) {
        let mut text: Vec<char> = include_str!("../../assets/demo.toml").chars().take(1700).collect();
        text.splice(at..at + cut, insert.chars());
        if let Err(Mistakes(found)) = read(&text.into_iter().collect::<String>()) {
            prop_assert!(!found.is_empty());
        }
    }
}
