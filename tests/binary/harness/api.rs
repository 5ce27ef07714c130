//! A mock document API that records requests and injects faults.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Write,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    http::{Connection, Message, listen},
    wait_until,
};

#[derive(Default)]
pub struct Content {
    pub documents: BTreeMap<String, String>,
    /// The requests received, such as `put /a`.
    pub requests: Vec<String>,
    /// If set, the response to every request.
    pub answer: Option<(u16, &'static str)>,
    /// Requests with this prefix, such as `get /a`, are executed, but not answered until this is
    /// cleared.
    pub held: Option<&'static str>,
    /// Whether documents have an `ETag`, and writes need a matching `If-Match`.
    pub tagged: bool,
    /// Faults to inject, in order. Each happens once, to the next request with its prefix.
    pub faults: VecDeque<(&'static str, Fault)>,
    /// The headers of the last request, in lower case.
    pub head: String,
    pub posts: u32,
}

pub enum Fault {
    /// The request is not executed, and gets this status and these header lines.
    Refuse(u16, &'static str),
    /// The request is not executed, and is echoed in a 400 response.
    Echo,
    /// The request is executed, and the connection is closed without a response.
    HangUp,
    /// Another client writes this to the same path just before the request.
    Race(&'static str),
}

impl Content {
    /// Executes a request. Returns the status, any header lines, and the body.
    fn execute(&mut self, request: &Message, path: &str) -> (u16, String, String) {
        let found = self.documents.get(path).cloned();
        let hash = |text| BuildHasherDefault::<DefaultHasher>::default().hash_one(text);
        let tag = found.as_ref().filter(|_| self.tagged).map(|text| format!("\"{}\"", hash(text)));
        let plain = |status, body| (status, String::new(), body);
        match (request.word(0), found.clone()) {
            ("get" | "delete", None) => plain(404, String::new()),
            ("get", Some(found)) => {
                (200, tag.map(|tag| format!("ETag: {tag}\r\n")).unwrap_or_default(), found)
            }
            ("post", _) => {
                self.posts += 1;
                self.documents.insert(format!("{path}/{}", self.posts), request.body.clone());
                plain(201, format!("{{\"data\": {{\"key\": {}}}}}", self.posts))
            }
            (_, Some(_)) if request.header("if-none-match").is_some() => plain(412, String::new()),
            _ if request.header("if-match") != tag.as_deref() => plain(412, String::new()),
            ("delete", _) => plain(200, self.documents.remove(path).unwrap()),
            _ => plain(
                200,
                self.documents.insert(path.to_owned(), request.body.clone()).unwrap_or_default(),
            ),
        }
    }
}

pub struct Api {
    pub port: u16,
    content: Arc<Mutex<Content>>,
}

impl Api {
    pub fn start() -> Self {
        let (listener, port) = listen();
        let content = Arc::new(Mutex::default());
        let shared = content.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let content = shared.clone();
                std::thread::spawn(move || serve(&mut Connection::over(stream)?, &content));
            }
        });
        Self { port, content }
    }

    pub fn content(&self) -> MutexGuard<'_, Content> {
        self.content.lock()
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.content().requests)
    }

    /// Returns a manifest with a document whose id the server assigns.
    pub fn posted(&self, name: &str) -> String {
        let items = format!("http://127.0.0.1:{}/items", self.port);
        format!(
            "[http.{name}]\ncreate_url = \"{items}\"\nurl = \"{items}/{{id}}\"\nid_field = \"data.key\"\nbody = {{ n = 1 }}\n"
        )
    }

    /// Returns a manifest with a document for each name, at the path of that name.
    pub fn manifest(&self, names: &[&str]) -> String {
        names.iter().fold(String::new(), |mut manifest, name| {
            let _ = writeln!(
                manifest,
                "[http.{name}]\nurl = \"http://127.0.0.1:{}/{name}\"\nbody = {{ on = true }}",
                self.port
            );
            manifest
        })
    }

    /// Like [`Self::manifest`], but with a timeout so long that a held request does not time out.
    pub fn manifest_with_long_timeout(&self, names: &[&str]) -> String {
        self.manifest(names).replace("body", "timeout = \"1h\"\nbody")
    }
}

fn serve(connection: &mut Connection, shared: &Mutex<Content>) -> io::Result<()> {
    loop {
        let request = connection.receive()?;
        let (method, path) = (request.word(0), request.word(1).split('?').next().unwrap());
        let mut content = shared.lock();
        content.requests.push(format!("{method} {path}"));
        content.head.clone_from(&request.head);
        let is_due = content
            .faults
            .front()
            .is_some_and(|(start, _)| format!("{method} {path}").starts_with(start));
        let fault = is_due.then(|| content.faults.pop_front().unwrap().1);
        if let Some(Fault::Race(theirs)) = fault {
            content.documents.insert(path.to_owned(), theirs.to_owned());
        }
        let (status, headers, body) = match (content.answer, &fault) {
            (Some((status, body)), _) => (status, String::new(), body.to_owned()),
            (_, Some(Fault::Refuse(status, headers))) => {
                (*status, (*headers).to_owned(), String::new())
            }
            (_, Some(Fault::Echo)) => {
                let token = request.header("authorization").unwrap_or_default();
                (400, String::new(), format!("{token} {} {}", request.word(1), request.body))
            }
            _ => content.execute(&request, path),
        };
        if matches!(fault, Some(Fault::HangUp)) {
            return Ok(());
        }
        drop(content);
        wait_until("the answer may go", || {
            shared.lock().held.is_none_or(|held| !format!("{method} {path}").starts_with(held))
        });
        connection.answer_with(status, &headers, &body)?;
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.content().held = None;
    }
}
