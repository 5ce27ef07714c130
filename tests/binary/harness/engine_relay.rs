//! A socket in front of the container engine, which a test can cut, or make hold a request.

use std::{
    io::{Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    sync::{Arc, Condvar, Mutex, Weak},
    thread,
};

use super::wait_until;

#[derive(Default)]
struct State {
    is_down: bool,
    clients: Vec<Weak<UnixStream>>,
    /// The next request with this text is held until it is cleared.
    hold: Option<&'static str>,
    is_holding: bool,
    /// How many held requests the engine has answered.
    landed: usize,
}

pub struct EngineRelay {
    /// The value for `DOCKER_HOST`.
    pub address: String,
    state: Arc<(Mutex<State>, Condvar)>,
    _folder: tempfile::TempDir,
}

fn relay(mut client: &UnixStream, shared: &(Mutex<State>, Condvar)) -> Option<()> {
    let (state, released) = shared;
    let address = std::env::var("DOCKER_HOST").unwrap_or("/var/run/docker.sock".to_owned());
    let connect = || UnixStream::connect(address.trim_start_matches("unix://")).ok();
    let mut engine = connect()?;
    let (mut from, mut to) = (engine.try_clone().ok()?, client.try_clone().ok()?);
    thread::spawn(move || {
        std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both))
    });
    let mut buffer = vec![0; 1 << 16];
    while let Ok(read @ 1..) = client.read(&mut buffer) {
        let (request, mut state) = (&buffer[..read], state.lock().unwrap());
        if !state.is_holding
            && state.hold.is_some_and(|it| String::from_utf8_lossy(request).contains(it))
        {
            state.is_holding = true;
            drop(released.wait_while(state, |it| it.hold.is_some()));
            // It lands although its sender may be dead.
            let mut late = connect()?;
            late.write_all(request).ok()?;
            std::io::copy(&mut client, &mut late).ok()?;
            let _ = late.read(&mut [0]);
            let mut state = shared.0.lock().unwrap();
            (state.landed, state.is_holding) = (state.landed + 1, false);
            break;
        }
        drop(state);
        engine.write_all(request).ok()?;
    }
    engine.shutdown(Shutdown::Write).ok()
}

impl EngineRelay {
    pub fn start() -> Self {
        let (folder, state) =
            (tempfile::tempdir().unwrap(), Arc::<(Mutex<State>, Condvar)>::default());
        let path = folder.path().join("engine.sock");
        let (listener, shared) = (UnixListener::bind(&path).unwrap(), state.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.0.lock().unwrap();
                if !state.is_down {
                    let (client, shared) = (Arc::new(client), shared.clone());
                    state.clients.push(Arc::downgrade(&client));
                    thread::spawn(move || relay(&client, &shared));
                }
            }
        });
        Self { address: format!("unix://{}", path.display()), state, _folder: folder }
    }

    pub fn set_down(&self, is_down: bool) {
        let mut state = self.state.0.lock().unwrap();
        state.is_down = is_down;
        for client in state.clients.iter().filter_map(Weak::upgrade).filter(|_| is_down) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Runs `cause`, and returns once a request with this text is being held.
    pub fn hold<T>(&self, text: &'static str, cause: impl FnOnce() -> T) -> T {
        self.state.0.lock().unwrap().hold = Some(text);
        let result = cause();
        wait_until(&format!("{text} is requested"), || self.state.0.lock().unwrap().is_holding);
        result
    }

    /// Passes the held request on, after its sender has died, and waits for the engine's answer.
    pub fn release(&self) {
        let landed = {
            let mut state = self.state.0.lock().unwrap();
            state.hold = None;
            state.landed
        };
        self.state.1.notify_all();
        wait_until("the request has landed", || self.state.0.lock().unwrap().landed > landed);
    }
}
