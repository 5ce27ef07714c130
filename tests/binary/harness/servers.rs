//! Real balancers, each with a pool `shop`. They run in the project's folder, and so are killed
//! with the project.

use std::{
    fs::{self, File},
    io::Read,
    net::TcpStream,
    os::unix::net::UnixDatagram,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    Project,
    http::{self, Connection},
    processes::{self, Signal},
    wait_until,
};

pub struct Server {
    pub pid: i32,
    /// The port for clients.
    pub port: u16,
    /// Its `[balancer.NAME]` table, to which a test may add fields.
    pub record: String,
    _ports: UnixDatagram,
}

/// Finds a program among those that `.ci/servers` installs, or else on the `PATH`.
pub fn program(name: &str) -> PathBuf {
    let installed = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("target/servers/bin").join(name);
    if installed.exists() { installed } else { name.into() }
}

/// Starts a server in the project's folder, and returns its pid once it listens on `port`.
pub fn launch(project: &Project, command: &mut Command, port: u16) -> i32 {
    let name = format!("server-{port}.log");
    let log = File::create(project.root.join(&name)).unwrap();
    command
        .current_dir(&project.root)
        .stdin(Stdio::null())
        .stdout(log.try_clone().unwrap())
        .stderr(log);
    let mut child = command.spawn().unwrap_or_else(|error| {
        panic!("cannot run {}: {error}; .ci/servers installs it", command.get_program().display())
    });
    wait_until("the server listens", || {
        assert!(child.try_wait().unwrap().is_none(), "{}", project.read(&name).unwrap());
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let pid = child.id().cast_signed();
    std::thread::spawn(move || child.wait());
    pid
}

/// Runs one of the servers' own tools in the project's folder, and returns its output if it succeeds.
pub fn tool(project: &Project, name: &str, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(program(name));
    command.args(arguments).current_dir(&project.root).env("HOME", &project.root);
    let ran = command.output().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
    let [out, err] = [ran.stdout, ran.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    if ran.status.success() { Ok(out) } else { Err(out + &err) }
}

/// Creates `ca.pem`, and `NAME.pem` and `NAME.key` for each name. The certificates are also valid
/// for 127.0.0.1.
pub fn certificates(project: &Project, names: &[&str]) {
    let make = |name: &str, more: &str| {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem{more}"
        );
        tool(project, "openssl", &line.split(' ').collect::<Vec<_>>()).unwrap();
    };
    make("ca", "");
    for name in names {
        let more = " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:";
        make(name, &format!("{more}{name}"));
    }
}

impl Server {
    /// Starts a server. `start` receives the client port; the next port is for the admin API.
    fn start(project: &Project, start: impl FnOnce(u16) -> (Command, String)) -> Self {
        let (port, ports) = http::fixed_ports();
        let (mut command, record) = start(port);
        let pid = launch(project, &mut command, port);
        Self { pid, port, record, _ports: ports }
    }

    /// Starts HAProxy with retries disabled. It also has the backends `spare` and `fixed`; `fixed`
    /// rejects dynamic servers.
    pub fn haproxy(project: &Project, name: &str) -> Self {
        Self::start(project, |port| {
            let config = format!(
                "global\n  stats socket unix@{name}.sock mode 600 level admin\n  \
                 stats socket 127.0.0.1:{} level admin\n  maxconn 400\n\
                 defaults\n  mode http\n  retries 0\n  timeout connect 1m\n  timeout client 2m\n  \
                 timeout server 2m\n\
                 frontend shop\n  bind 127.0.0.1:{port}\n  default_backend shop\n\
                 backend shop\n  balance roundrobin\n  server by-hand 127.0.0.1:{} disabled\n\n\
                 backend fixed\n  balance static-rr\n\
                 backend spare\n  balance roundrobin\n",
                port + 1,
                port + 2
            );
            project.write(&format!("{name}.cfg"), &config);
            let mut command = Command::new(program("haproxy"));
            command.args(["-W", "-db", "-f", &format!("{name}.cfg")]);
            let fields =
                format!("kind = \"haproxy\"\nsocket = \"{name}.sock\"\nnever_reloaded = true");
            (command, format!("[balancer.{name}]\n{fields}\n"))
        })
    }

    /// Returns HAProxy's response to a command, which is empty during a reload.
    pub fn ask(&self, command: &str) -> String {
        let mut reply = String::new();
        let _ = Connection::to(self.port + 1).and_then(|mut connection| {
            connection.send(&format!("{command}\n"))?;
            connection.0.read_to_string(&mut reply)
        });
        reply
    }

    /// Returns the names of HAProxy's servers.
    pub fn names(&self) -> Vec<String> {
        let state = self.ask("show servers state");
        state.lines().skip(2).filter_map(|line| Some(line.split(' ').nth(3)?.to_owned())).collect()
    }

    /// Returns the pid of HAProxy's current worker.
    pub fn worker(&self) -> Option<i32> {
        self.ask("show info").lines().find_map(|line| line.strip_prefix("Pid: ")?.parse().ok())
    }

    pub fn reload_haproxy(&self) {
        let old = self.worker().unwrap();
        // The master ignores signals for a moment after starting its worker.
        let mut asked = 0;
        wait_until("it has reloaded", || {
            if asked % 100 == 0 {
                processes::signal(self.pid, Signal::USR2);
            }
            asked += 1;
            self.worker().is_some_and(|new| new != old)
        });
    }

    pub fn nginx(project: &Project) -> Self {
        Self::start(project, |port| {
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|kind| format!("{kind}_temp_path tmp;"))
                .concat();
            let config = format!(
                "pid nginx.pid; events {{}}\nhttp {{ access_log off; {temporary}\n\
                 upstream shop {{ include shop.conf; }}\n\
                 server {{ listen 127.0.0.1:{port};\n\
                 location / {{ proxy_pass http://shop; proxy_next_upstream off; }} }} }}\n"
            );
            project.write("nginx.conf", &config);
            project.write("shop.conf", "server 127.0.0.1:1 down; # by hand\n");
            let nginx =
                format!("'{}' -p \"$PWD\" -c nginx.conf -e stderr", program("nginx").display());
            let mut command = Command::new("/bin/sh");
            command.args(["-c", &format!("exec {nginx} -g 'daemon off;'")]);
            let record = format!(
                "[balancer.nginx]\nkind = \"file\"\npath = \"{{pool}}.conf\"\n\
                 line = \"server {{address}}:{{port}};\"\n\
                 check = '''{nginx} -t'''\nreload = '''{nginx} -s reload'''\n"
            );
            (command, record)
        })
    }

    /// Starts Caddy with a handler that has no `upstreams` yet.
    pub fn caddy(project: &Project, version: &str) -> Self {
        let program = program(&format!("caddy-{version}"));
        let said = Command::new(&program).arg("version").output();
        let said = said.map(|said| String::from_utf8_lossy(&said.stdout).into_owned());
        assert!(
            said.is_ok_and(|said| said.trim_start_matches('v').starts_with(&format!("{version}."))),
            "there is no caddy-{version}; .ci/servers installs it"
        );
        Self::start(project, |port| {
            let admin = format!("127.0.0.1:{}", port + 1);
            let config = json!({
                "admin": { "listen": admin, "config": { "persist": false } },
                "apps": { "http": { "servers": { "web": {
                    "listen": [format!("127.0.0.1:{port}")],
                    "automatic_https": { "disable": true },
                    "routes": [{ "handle": [{ "@id": "shop", "handler": "reverse_proxy" }] }],
                } } } },
            });
            project.write("caddy.json", &config.to_string());
            let home = project.root.join("caddy");
            fs::create_dir(&home).unwrap();
            let mut command = Command::new(program);
            command.args(["run", "--config", "caddy.json"]).env_clear().env("HOME", home);
            (command, format!("[balancer.caddy]\nkind = \"caddy\"\nadmin = \"http://{admin}\"\n"))
        })
    }

    /// Sends a request to Caddy's admin API. A reload may cut it off.
    pub fn admin(&self, method: &str, path: &str, body: &str) -> Option<Value> {
        let (mut connection, mut reply) = (Connection::to(self.port + 1).ok()?, String::new());
        let head = format!(
            "{method} {path} HTTP/1.0\r\nHost: 127.0.0.1:{}\r\nContent-Type: application/json\r\n\
             Content-Length: {}\r\n\r\n",
            self.port + 1,
            body.len()
        );
        connection
            .send(&(head + body))
            .and_then(|()| connection.0.read_to_string(&mut reply))
            .ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        head.contains(" 200 ").then(|| serde_json::from_str(body).unwrap_or_default())
    }
}
