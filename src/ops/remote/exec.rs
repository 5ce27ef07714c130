//! Runs an operator's command on another machine, and relays its input and output through the
//! store. They may contain secrets, so each side encrypts its messages for the other's temporary key.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::{ffi::OsStringExt, process::ExitStatusExt},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe::Receiver,
    sync::mpsc,
    time::sleep,
};

use super::{Call, one_off, session_key::SessionKey};
use crate::{
    model::{Address, Id, text::root_cause},
    ops::stack::Stack,
    os::pty::{Ends, Relayed, Size},
    secrets::Reader,
    store::{self, Commit, Range, Session, Store, StoreError, Txn, Watch},
};

/// The most bytes in one message.
pub const CHUNK: usize = 64 << 10;
/// The store keeps every message until it is compacted, so a dump could fill it.
const MOST_BYTES: usize = 64 << 20;
/// How long to wait for more output once the command has exited.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// What the operator's side sends.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// The first message. `terminal` has the value of `TERM`.
    Start {
        argv: Vec<Bytes>,
        terminal: Option<(String, Size)>,
    },
    Data(Bytes),
    End,
    Resize(Size),
}

/// What the agent sends.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    /// The first message, with the agent's public key.
    Ready(String),
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last message, with the exit code as a shell reports it.
    Exit(u8),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub Vec<u8>);

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        BASE64.encode(bytes.0)
    }
}

impl TryFrom<String> for Bytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64.decode(text).map(Self)
    }
}

/// One direction: a key that holds one message at a time, until the receiver removes it.
pub(super) struct Pipe<'a> {
    store: &'a dyn Store,
    session: &'a Session,
    /// The caller's lease.
    lease: Id,
    key: String,
    watch: Box<dyn Watch>,
    sent: usize,
}

#[expect(clippy::needless_pass_by_value, reason = "passed to `map_err`")]
fn failed(error: StoreError) -> String {
    error.to_string()
}

impl<'a> Pipe<'a> {
    pub async fn open(
        store: &'a dyn Store,
        session: &'a Session,
        call: &Call,
        purpose: &str,
    ) -> Result<Self, String> {
        let key = call.key_for(purpose);
        let ranges = [Range::Key(key.clone())];
        let watch = store.watch(&ranges, store.list(&ranges).await.map_err(failed)?.revision);
        Ok(Self { store, session, lease: call.lease, key, watch, sent: 0 })
    }

    async fn changed(&mut self) -> Result<(), String> {
        self.watch.next().await.map(drop).map_err(failed)
    }

    pub async fn send(&mut self, public: &str, message: &impl Serialize) -> Result<(), String> {
        let plain = serde_json::to_vec(message).map_err(|error| error.to_string())?;
        self.sent += plain.len() / 4 * 3;
        if self.sent > MOST_BYTES {
            return Err(format!(
                "a command on another machine may read or print {} MiB, because that passes through the store; use a file there",
                MOST_BYTES >> 20
            ));
        }
        let mut txn = Txn::default();
        txn.expect(self.key.clone(), None).put_leased(
            self.lease,
            self.key.clone(),
            &SessionKey::encrypt_for(public, &plain)?,
        );
        while self.session.commit(txn.clone()).await.map_err(failed)? == Commit::Rejected {
            self.changed().await?;
        }
        Ok(())
    }

    pub async fn receive<T: serde::de::DeserializeOwned>(
        &mut self,
        own: &SessionKey,
    ) -> Result<T, String> {
        loop {
            if let Some(message) =
                store::read::<String>(self.store, &self.key).await.map_err(failed)?
            {
                let _ = self
                    .session
                    .commit(Txn::default().remove(self.key.clone()).clone())
                    .await
                    .map_err(failed)?;
                return serde_json::from_slice(&own.decrypt(&message)?)
                    .map_err(|error| error.to_string());
            }
            self.changed().await?;
        }
    }

    /// Waits until the key is gone, as it is once the caller's lease has ended.
    async fn closed(&mut self) -> Result<(), String> {
        while self.store.get(&self.key).await.map_err(failed)?.is_some() {
            self.changed().await?;
        }
        Ok(())
    }
}

/// The agent's side. `theirs` is the caller's public key.
pub(super) async fn serve(
    (stack, session): (&Stack, &Session),
    call: &Call,
    address: &Address,
    theirs: &str,
) -> Result<Value, String> {
    let (store, own) = (&*stack.store, SessionKey::generate());
    let mut input = Pipe::open(store, session, call, "input").await?;
    let mut output = Pipe::open(store, session, call, "output").await?;
    let mut open = Pipe::open(store, session, call, "open").await?;
    let left =
        async { open.closed().await.err().unwrap_or_else(|| "the operator has left".to_owned()) };
    let mut left = std::pin::pin!(left);
    output.send(theirs, &Output::Ready(own.public())).await?;
    let first = tokio::select! { first = input.receive(&own) => first?, why = &mut left => return Err(why) };
    let Input::Start { argv, terminal } = first else {
        return Err("the command is missing".to_owned());
    };
    let argv: Vec<_> = argv.into_iter().map(|word| OsString::from_vec(word.0)).collect();
    let mut command = one_off::command(stack, address, Reader::Agent, &argv)
        .await
        .map_err(|it| it.to_string())?;
    command.envs(terminal.iter().map(|(name, _)| ("TERM", name)));
    let program = command.get_program().to_string_lossy().into_owned();
    tracing::info!("running {program} for an operator, in the environment of {address}");
    let code = match Relayed::start(command, terminal.map(|(_, size)| size)) {
        Ok((running, ends)) => {
            let relayed = relay(&running, ends, (&mut input, &own), (&mut output, theirs));
            let relayed =
                tokio::select! { relayed = relayed => relayed, why = &mut left => Err(why) };
            let status = running.finish().await;
            let status = relayed.and(status.map_err(|error| root_cause(&error)))?;
            status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .and_then(|it| it.try_into().ok())
                .unwrap_or(1)
        }
        Err(error) => {
            let message = format!("error: cannot run {program}: {}\n", root_cause(&error));
            output.send(theirs, &Output::Stderr(Bytes(message.into()))).await?;
            if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    output.send(theirs, &Output::Exit(code)).await.map(|()| Value::Null)
}

/// Relays both directions until the command has exited and its output is sent.
async fn relay(
    running: &Relayed,
    Ends { input: stdin, output: stdout, errors }: Ends,
    (input, own): (&mut Pipe<'_>, &SessionKey),
    (output, theirs): (&mut Pipe<'_>, &str),
) -> Result<(), String> {
    let feed = async {
        let mut stdin = Some(stdin);
        loop {
            match (input.receive(own).await, &mut stdin) {
                (Err(why), _) => return why,
                // A command need not read all of its input.
                (Ok(Input::Data(bytes)), Some(stdin)) => _ = stdin.write_all(&bytes.0).await,
                (Ok(Input::End), _) => stdin = None,
                (Ok(Input::Resize(size)), _) => running.resize(size),
                _ => {}
            }
        }
    };
    let (sink, mut chunks) = mpsc::channel(1);
    let read = async |stream: Option<Receiver>,
                      wrap: fn(Bytes) -> Output,
                      sink: mpsc::Sender<Output>| {
        let (Some(mut stream), mut buffer) = (stream, vec![0; CHUNK]) else { return };
        loop {
            // A process that the command has left running may keep the stream open.
            let quiet = async {
                running.ended().await;
                sleep(LAST_OUTPUT).await;
            };
            let read = tokio::select! { biased; read = stream.read(&mut buffer) => read, () = quiet => return };
            let Ok(length @ 1..) = read else { return };
            let _ = sink.send(wrap(Bytes(buffer[..length].to_vec()))).await;
        }
    };
    let readers = async {
        tokio::join!(
            read(Some(stdout), Output::Stdout, sink.clone()),
            read(errors, Output::Stderr, sink),
            running.ended()
        );
        Ok(())
    };
    let send = async {
        while let Some(chunk) = chunks.recv().await {
            output.send(theirs, &chunk).await?;
        }
        Ok::<_, String>(())
    };
    tokio::select! {
        why = feed => Err(why),
        ended = async { tokio::try_join!(readers, send) } => ended.map(drop),
    }
}
