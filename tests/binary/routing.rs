//! What a route does with requests: paths, headers, redirects, files and compression.

use std::{
    fs,
    io::Read,
    os::unix::fs::symlink,
    process::{Command, Stdio},
};

use serde_json::json;

use crate::{
    harness::{
        Project, Terminal,
        http::{self, Connection},
        http2::Http2,
        proxy::{Proxy, accept},
    },
    https::{EDGE, WEB},
};

fn route(name: &str, fields: &str) -> String {
    format!("[route.{name}]\nbalancers = ['edge']\n{fields}\n")
}

#[test]
fn a_path_is_stripped_and_headers_are_set_in_both_directions() {
    let (listener, member) = http::listen();
    let rule = json!({
        "path": "/api", "strip_path": true,
        "headers": { "X-Frame-Options": "DENY", "Server": "" }, "request_headers": { "X-Tier": "gold" },
    });
    let proxy = Proxy::with(rule, &[member]);
    let mut client = Connection::to(proxy.port).unwrap();
    client.send("GET /api/users?a HTTP/1.1\r\nHost: a\r\nx-tier: mine\r\nX_Tier: mine\r\nX-Forwarded-Prefix: /x\r\n\r\n").unwrap();
    let mut instance = accept(&listener);
    let request = instance.receive().unwrap();
    assert_eq!(
        (request.word(1), request.header("x-tier"), request.header("x-forwarded-prefix")),
        ("/users?a", Some("gold"), Some("/api"))
    );
    assert!(!request.head.contains("mine"));
    instance.answer_with(200, "Server: app/1.0\r\nx-frame-options: no\r\n", "").unwrap();
    let reply = client.receive().unwrap();
    assert_eq!((reply.header("x-frame-options"), reply.header("server")), (Some("deny"), None));
}

#[test]
fn hosts_redirects_and_headers_take_variables_and_need_no_service() {
    let routes = [
        route(
            "www",
            "host = '${{ var.hosts }}'\nredirect = 'https://${{ var.site }}/'\nheaders = { X-Site = '${{ var.site }}' }",
        ),
        route("old", "path = '/old'\nstrip_path = true\nredirect = '/new'"),
        route("root", "path = '/root'\nstrip_path = true\nredirect = '/'"),
    ];
    let project = Project::applied(&format!(
        "[vars]\nhosts = 'a.test,*.b.test'\nsite = 'shop.test'\n{EDGE}{}",
        routes.concat()
    ));
    let port = project.balancers()[0].1;
    let location =
        |line, host| http::request(port, line, host, "").header("location").map(str::to_owned);
    assert_eq!(location("GET /a?b=c", "x.b.test").unwrap(), "https://shop.test/a?b=c");
    assert_eq!(location("GET /old/a?b", "other").unwrap(), "/new/a?b");
    assert_eq!(location("GET /old", "other").unwrap(), "/new");
    assert_eq!(location("GET /root//evil.test", "other").unwrap(), "/evil.test");
    assert_eq!(location("GET /", "b.test"), None);
    project.run("set var.site value=new.test").exits(0);
    assert_eq!(http::request(port, "GET /", "a.test", "").header("x-site"), Some("new.test"));
    project.run("set www host=c.test,d.test").exits(0);
    assert!(location("GET /", "d.test").is_some() && location("GET /", "a.test").is_none());
    project.run("status --check").exits(0).says("redirect to /new");
    let terminal = Terminal::open(&project, &[], &[]);
    terminal.resize(60, 200);
    terminal.shows(&["edge", "old", "► redirect to /new"]);
    drop(terminal);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn a_route_that_cannot_work_is_refused() {
    for (fields, why) in [
        ("", "service: is required, unless"),
        ("files = 'a'\nredirect = '/'", "cannot be used with `files`"),
        ("files = './'", "would publish the manifest"),
        ("redirect = 'www.shop.test'", "must be a URL like"),
        ("redirect = '/'\nmax_body = '1MiB'", "needs a `service`"),
        (
            "service = 'web'\nhost = ['a.test', 'Shop.test']",
            "the path shop.test/ on edge already belongs to route.",
        ),
        ("service = 'web'\nhost = 'a.*.test'", "must be a host name"),
        ("service = 'web'\npath = '/api/*'", "leave out the *"),
        ("service = 'web'\nmax_body = 10", "must be a size with its unit"),
        ("service = 'web'\nheaders = { Content-Length = '1' }", "is set by the balancer itself"),
        ("service = 'web'\nheaders = { X-Key = '${{ secret.KEY }}' }", "can use variables, but"),
        ("service = 'web'\nprotocol = 'tcp'", "listen: is required"),
        (
            "service = 'web'\nprotocol = 'tcp'\nlisten = '127.0.0.1:9'\npath = '/a'",
            "is not valid for protocol",
        ),
    ] {
        let manifest = format!("{EDGE}{WEB}host = 'shop.test'\n{}", route("other", fields));
        Project::new(&manifest).run("validate").exits(2).says(why);
    }
}

fn site() -> (Project, u16) {
    let project = Project::new(&format!(
        "{EDGE}{}",
        route("site", "path = '/site'\nfiles = 'public'\ncompress = true")
    ));
    project.run("apply --yes").exits(1).says("cannot serve the folder public");
    for folder in ["public/docs", "public/.git", "public/.well-known", "public/empty"] {
        fs::create_dir_all(project.root.join(folder)).unwrap();
    }
    for name in [
        "index.html",
        "docs/index.html",
        "a b.css",
        ".env",
        ".git/config",
        ".well-known/security.txt",
    ] {
        project.write(&format!("public/{name}"), name);
    }
    project.run("apply --yes").exits(0);
    let port = project.balancers()[0].1;
    (project, port)
}

#[test]
fn files_are_served_with_types_ranges_and_tags() {
    let (project, port) = site();
    let get =
        |path: &str, headers: &str| http::request(port, &format!("GET /site{path}"), "a", headers);
    let style = get("/a%20b.css?v=1", "");
    assert_eq!((&*style.body, style.header("content-type")), ("a b.css", Some("text/css")));
    assert_eq!([get("/", "").body, get("/docs/", "").body], ["index.html", "docs/index.html"]);
    assert_eq!(get("/docs?a", "").header("location"), Some("/site/docs/?a"));
    assert_eq!(get("", "").header("location"), Some("/site/"));
    let range = get("/index.html", "Range: bytes=1-3\r\n");
    assert_eq!(
        (range.status(), &*range.body, range.header("content-range")),
        (206, "nde", Some("bytes 1-3/10"))
    );
    assert_eq!(get("/index.html", "Range: bytes=50-\r\n").status(), 416);
    let whole = get("/index.html", "");
    for (more, status) in [
        (format!("\r\nIf-Range: {}", whole.header("etag").unwrap()), 206),
        ("\r\nIf-Range: \"earlier\"".to_owned(), 200),
        (",5-6".to_owned(), 200),
    ] {
        assert_eq!(
            get("/index.html", &format!("Range: bytes=1-3{more}\r\n")).status(),
            status,
            "{more}"
        );
    }
    let unchanged = format!("If-None-Match: {}\r\n", style.header("etag").unwrap());
    assert_eq!(get("/a%20b.css", &unchanged).status(), 304);
    project.write("public/a b.css", "a new style");
    assert_eq!(get("/a%20b.css", &unchanged).body, "a new style");
    assert_eq!(http::request(port, "DELETE /site/index.html", "a", "").status(), 405);
    let head = Http2::to(port).request("HEAD /site/", &[]).unwrap();
    assert_eq!((head.header("content-length"), &*head.body), (Some("10"), ""));
    assert!(project.status()["routes"][0]["traffic"]["rps"].as_f64().is_some());
}

#[test]
fn nothing_outside_the_folder_and_no_dot_file_is_served() {
    let (project, port) = site();
    for (link, target) in
        [("out", "../trueup.toml"), ("up", ".."), ("env", ".env"), ("in", "index.html")]
    {
        symlink(target, project.root.join("public").join(link)).unwrap();
    }
    assert!(
        Command::new("mkfifo").arg(project.root.join("public/pipe")).status().unwrap().success()
    );
    let status = |path: &str| http::request(port, &format!("GET /site/{path}"), "a", "").status();
    assert_eq!(["in", ".well-known/security.txt"].map(status), [200; 2]);
    for path in [
        ".env",
        "%2eenv",
        ".git/config",
        "docs/../.env",
        "../trueup.toml",
        "%2e%2e/trueup.toml",
        "..%2ftrueup.toml",
        "/etc/passwd",
        "%2fetc/passwd",
        ".well-known/../.env",
        "out",
        "up/trueup.toml",
        "env",
        "pipe",
        "empty/",
        "index.html%00",
        "%ff",
    ] {
        assert_eq!(status(path), 404, "{path}");
    }
    project.run("set site files=public/up").exits(1).says("has trueup's own files");
    assert_eq!(status("trueup.toml"), 503);
}

/// Reads a chunked reply, and returns its head in lower case and what gzip makes of its body.
fn unzipped(client: &mut Connection) -> (String, String) {
    let (head, mut packed) = (client.receive().unwrap().head, Vec::new());
    loop {
        let size = usize::from_str_radix(client.read_through("\r\n").unwrap().trim(), 16).unwrap();
        (&mut client.0).take(size as u64).read_to_end(&mut packed).unwrap();
        client.read_through("\r\n").unwrap();
        if size == 0 {
            break;
        }
    }
    let mut gzip = Command::new("gzip")
        .arg("-d")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    std::io::Write::write_all(&mut gzip.stdin.take().unwrap(), &packed).unwrap();
    (head, String::from_utf8(gzip.wait_with_output().unwrap().stdout).unwrap())
}

#[test]
fn text_is_compressed_for_the_clients_that_accept_it() {
    let (listener, member) = http::listen();
    let (proxy, page) =
        (Proxy::with(json!({ "compress": true }), &[member]), "a line of text\n".repeat(2000));
    let exchange = |accepts: &str, headers: &str| {
        let mut client = Connection::to(proxy.port).unwrap();
        client
            .send(&format!("GET / HTTP/1.1\r\nHost: a\r\nAccept-Encoding: {accepts}\r\n\r\n"))
            .unwrap();
        let mut instance = accept(&listener);
        instance.receive().unwrap();
        instance
            .answer_with(200, &format!("Connection: close\r\nETag: \"1\"\r\n{headers}\r\n"), &page)
            .unwrap();
        client
    };
    let html = "Content-Type: text/html";
    let (head, body) = unzipped(&mut exchange("br, gzip", html));
    assert_eq!((body, head.matches("etag").count()), (page.clone(), 1));
    for line in ["content-encoding: gzip", "vary: accept-encoding", "etag: w/\"1\""] {
        assert!(head.contains(line), "{head}");
    }
    for (accepts, headers) in [
        ("gzip;q=0", html),
        ("identity;q=0, br", html),
        ("gzip", "Content-Type: image/png"),
        ("gzip", "Content-Type: text/html\r\nCache-Control: no-transform"),
        ("gzip", "Content-Type: text/html\r\nContent-Encoding: br"),
    ] {
        let reply = exchange(accepts, headers).receive().unwrap();
        assert!(reply.status() == 200 && reply.body == page, "{}", reply.head);
    }

    // A page that is sent in parts arrives in parts.
    let mut client = Connection::to(proxy.port).unwrap();
    client.send("GET / HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n").unwrap();
    let mut instance = accept(&listener);
    instance
        .receive()
        .and_then(|_| instance.send(&format!("HTTP/1.1 200 OK\r\n{html}\r\n\r\nfirst part")))
        .unwrap();
    client.receive().unwrap();
    client.0.read_exact(&mut [0; 24]).unwrap();

    let (project, port) = site();
    project.write("public/long.txt", &page);
    let mut client = Connection::to(port).unwrap();
    client.send("GET /site/long.txt HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n").unwrap();
    assert_eq!(unzipped(&mut client).1, page);
}
