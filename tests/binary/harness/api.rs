//! A document API inside the test, which records what it is asked and misbehaves to order.

use std::{collections::BTreeMap, fmt::Write, io, sync::Arc};

use parking_lot::{Mutex, MutexGuard};

use super::{
    http::{Connection, listen},
    wait_until,
};

#[derive(Default)]
pub struct Content {
    pub documents: BTreeMap<String, String>,
    /// As `put /a`.
    pub requests: Vec<String>,
    /// Given in place of any other answer.
    pub answer: Option<(u16, &'static str)>,
    /// Requests that start so, as `get /a`, are carried out, and wait for their answer.
    pub held: Option<&'static str>,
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

    /// A document for each name, at the path of that name.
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
}

fn serve(connection: &mut Connection, shared: &Mutex<Content>) -> io::Result<()> {
    loop {
        let request = connection.receive()?;
        let (method, path) = (request.word(0), request.word(1).split('?').next().unwrap());
        let mut content = shared.lock();
        content.requests.push(format!("{method} {path}"));
        let (status, body) = match (content.answer, method) {
            (Some((status, body)), _) => (status, body.to_owned()),
            (None, "put") => (
                200,
                content.documents.insert(path.to_owned(), request.body.clone()).unwrap_or_default(),
            ),
            (None, "delete") => {
                content.documents.remove(path).map_or((404, String::new()), |old| (200, old))
            }
            (None, _) => content
                .documents
                .get(path)
                .map_or((404, String::new()), |found| (200, found.clone())),
        };
        drop(content);
        wait_until("the answer may go", || {
            shared.lock().held.is_none_or(|held| !format!("{method} {path}").starts_with(held))
        });
        connection.answer(status, &body)?;
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.content().held = None;
    }
}
