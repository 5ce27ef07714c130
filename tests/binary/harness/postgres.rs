//! A PostgreSQL server, which is killed with its project.

use std::{
    os::unix::net::UnixDatagram,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    Project, http,
    servers::{self, program},
    wait_until,
};

pub const PASSWORD: &str = "adm1n-m4rk3r";

/// The server refuses to run as root.
const START: &str = r#"chmod a+rx "$0" && mkdir "$0/pg$1" && cd "$0/pg$1" && echo "$2" >password || exit
    if [ "$(id -u)" = 0 ]; then chown nobody .; as="setpriv --reuid nobody --regid nogroup --clear-groups"; fi
    $as "$3" -N -U postgres -A scram-sha-256 --pwfile password data &&
    exec $as "$4" -D data -F -h 127.0.0.1 -p "$1" -k ''"#;

pub struct Postgres {
    pub port: u16,
    _ports: UnixDatagram,
}

impl Postgres {
    pub fn start(project: &Project) -> Self {
        let (port, ports) = http::fixed_ports();
        let programs = ["initdb", "postgres"].map(|name| program(name).canonicalize().unwrap());
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", START])
            .arg(project.outer())
            .args([&port.to_string(), PASSWORD])
            .args(programs);
        servers::launch(project, &mut command, port);
        let server = Self { port, _ports: ports };
        wait_until("PostgreSQL takes queries", || {
            server.sql_as("postgres", PASSWORD, "select").is_ok()
        });
        server
    }

    pub fn config(&self) -> Value {
        json!({ "host": "127.0.0.1", "port": self.port, "username": "postgres", "password": PASSWORD, "sslmode": "disable" })
    }

    fn psql(&self, user: &str, password: &str) -> Command {
        let mut command = Command::new(program("psql"));
        command.args([
            "-qtAX",
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.to_string(),
            "-U",
            user,
            "postgres",
        ]);
        command.env("PGPASSWORD", password);
        command
    }

    pub fn sql_as(&self, user: &str, password: &str, query: &str) -> Result<String, String> {
        let ran = self.psql(user, password).args(["-c", query]).output().unwrap();
        let [out, err] =
            [ran.stdout, ran.stderr].map(|it| String::from_utf8_lossy(&it).trim().to_owned());
        if ran.status.success() { Ok(out) } else { Err(err) }
    }

    #[track_caller]
    pub fn sql(&self, query: &str) -> String {
        self.sql_as("postgres", PASSWORD, query).unwrap()
    }

    pub fn roles(&self) -> String {
        self.sql("select string_agg(rolname, ' ' order by rolname) from pg_roles where rolname !~ '^(pg_|postgres)'")
    }

    /// Makes every change of a role wait, until the lock is dropped.
    pub fn lock_roles(&self) -> Lock {
        let mut psql = self.psql("postgres", PASSWORD);
        psql.args(["-c", "begin", "-c", "lock pg_authid in exclusive mode", "-f", "-"]);
        let lock = Lock(psql.stdin(Stdio::piped()).spawn().unwrap());
        self.wait_for_lock("mode = 'ExclusiveLock' and granted");
        lock
    }

    /// Waits until a change of a role waits for the lock.
    pub fn wait_until_blocked(&self) {
        self.wait_for_lock("not granted");
    }

    fn wait_for_lock(&self, condition: &str) {
        let query = format!(
            "select 1 from pg_locks where relation = 'pg_authid'::regclass and {condition}"
        );
        wait_until("the lock is as expected", || !self.sql(&query).is_empty());
    }
}

pub struct Lock(Child);

impl Drop for Lock {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}
