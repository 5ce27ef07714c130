//! OpenTofu's providers, with the real ones.

mod compared;
mod example;
mod faults;
mod fetching;
mod lifecycle;
mod mistakes;
mod moving_in;
mod renames;
mod replacements;
mod sensitive;

use serde_json::json;

use crate::harness::{
    Project,
    postgres::Postgres,
    providers::{self, resource, table},
};

const LOCAL: &str = "[provider.local]\nsource = 'hashicorp/local'\n";
const RANDOM: &str = "[provider.random]\nsource = 'hashicorp/random'\n";

fn local_file(name: &str, content: &str) -> String {
    resource(name, "local_file", &json!({ "filename": name, "content": content }))
}

/// Returns a project with a PostgreSQL server, its provider, and the records in `more`.
fn with_postgres(more: &str) -> (Project, Postgres) {
    let project = providers::project("");
    let server = Postgres::start(&project);
    project.write("trueup.toml", &(table("postgresql", &server.config()) + more));
    (project, server)
}

fn append(project: &Project, more: &str) {
    project.write("trueup.toml", &(project.read("trueup.toml").unwrap() + more));
}

#[track_caller]
fn assert_settled(project: &Project) {
    project.run("refresh --check").exits(0);
    project.run("plan --check").exits(0);
    project.run("state verify").exits(0);
}
