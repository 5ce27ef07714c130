//! One running provider, and the calls that it takes.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, PipeReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::unix::pipe::Receiver,
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::{
    Code, Request,
    client::Grpc,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use super::{
    schema::Schema,
    value::Value,
    wire::{self, Method, Protocol},
};
use crate::{
    model::text::{root_cause, shorten},
    os::{self, tethered::Tether},
    schema::Problem,
};

/// A provider refuses to start without this, so that nobody runs it by mistake.
const COOKIE: (&str, &str) =
    ("TF_PLUGIN_MAGIC_COOKIE", "d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2");
/// Providers compare this with the least version of Terraform that they support.
const CLIENT_VERSION: &str = "1.11.0";
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAX_LINE_BYTES: u64 = 64 << 10;
const ERROR_LINES_KEPT: usize = 3;
/// How long after a lost connection the provider's last words may take to arrive.
const EXIT_DELAY: Duration = Duration::from_secs(1);

/// Why a call did not succeed.
#[derive(Clone, Debug)]
pub enum CallError {
    /// The provider answered with these errors. Their paths begin inside the configuration.
    Refused(Vec<Problem>),
    /// There was no usable answer, so the call may have had its effect.
    Lost(String),
}

impl std::fmt::Display for CallError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused(errors) => f.write_str(&describe(errors)),
            Self::Lost(why) => f.write_str(why),
        }
    }
}

/// Joins a provider's messages into one line.
pub fn describe(all: &[Problem]) -> String {
    let one = |Problem { path, message }: &Problem| match path.join(".") {
        none if none.is_empty() => message.clone(),
        path => format!("{path}: {message}"),
    };
    all.iter().map(one).collect::<Vec<_>>().join("; ")
}

/// A resource as its provider describes it. A null `value` means that there is none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub value: Value,
    pub private: Vec<u8>,
}

pub struct Planned {
    pub state: State,
    /// The attributes that cannot change in place.
    pub requires_replace: Vec<Vec<String>>,
    /// Whether the older SDK made the plan.
    pub is_legacy: bool,
}

/// How to start a provider.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Launch {
    pub program: PathBuf,
    pub dir: PathBuf,
    pub env: BTreeMap<String, String>,
}

/// The process is killed when this is dropped.
pub struct Plugin {
    pub(super) protocol: Protocol,
    channel: Channel,
    errors: ErrorOutput,
    _tether: Tether,
}

/// What a provider writes to its standard error. It blocks unless that is read.
#[derive(Clone, Default)]
struct ErrorOutput {
    /// The first line of a crash report, or else the last few lines that are not log entries.
    lines: Arc<Mutex<VecDeque<String>>>,
    closed: CancellationToken,
}

async fn next_line(reader: &mut BufReader<Receiver>) -> Option<String> {
    let mut line = Vec::new();
    let length = reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
    (length > 0).then(|| String::from_utf8_lossy(&line).trim().to_owned())
}

fn lines_of(pipe: PipeReader) -> io::Result<BufReader<Receiver>> {
    Ok(BufReader::new(Receiver::from_owned_fd(pipe.into())?))
}

impl ErrorOutput {
    async fn follow(self, mut reader: BufReader<Receiver>) {
        let is_crash =
            |line: &String| line.starts_with("panic: ") || line.starts_with("fatal error: ");
        while let Some(line) = next_line(&mut reader).await {
            let mut lines = self.lines.lock();
            if lines.front().is_some_and(is_crash) || line.is_empty() || line.starts_with('{') {
                continue;
            }
            let room = if is_crash(&line) { 0 } else { ERROR_LINES_KEPT - 1 };
            while lines.len() > room {
                lines.pop_front();
            }
            lines.push_back(line);
        }
        self.closed.cancel();
    }

    /// Describes the provider's exit, if it has exited or does so at once.
    async fn exit(&self, what: &str) -> Option<String> {
        timeout(EXIT_DELAY, self.closed.cancelled()).await.ok()?;
        let words = self.lines.lock().make_contiguous().join(" ");
        Some(if words.is_empty() { what.to_owned() } else { format!("{what}: {words}") })
    }
}

/// Parses the line with which a provider says where it listens.
fn handshake(line: &str) -> Result<(Protocol, String), String> {
    let parts: Vec<_> = line.split('|').collect();
    let ["1", version, network, address, ref rest @ ..] = parts[..] else {
        return Err(format!("this is not a provider; it printed `{}`", shorten(line, 100)));
    };
    let protocol = match (version, rest.first()) {
        ("5", Some(&"grpc")) => Protocol::Five,
        ("6", Some(&"grpc")) => Protocol::Six,
        _ => return Err(format!("it speaks protocol {version}, and trueup speaks 5 and 6")),
    };
    Ok((protocol, format!("{}://{address}", if network == "unix" { network } else { "http" })))
}

/// Splits diagnostics into errors and warnings.
fn sorted(all: Vec<wire::Diagnostic>) -> [Vec<Problem>; 2] {
    let mut sorted = [Vec::new(), Vec::new()];
    for wire::Diagnostic { severity, summary, detail, path } in all {
        let [summary, detail] = [summary, detail].map(|it| {
            String::from_utf8_lossy(&it).split_whitespace().collect::<Vec<_>>().join(" ")
        });
        let message = if detail.is_empty() { summary } else { format!("{summary}: {detail}") };
        let path = path.map(wire::Path::keys).unwrap_or_default();
        sorted[usize::from(severity == wire::WARNING)].push(Problem { path, message });
    }
    sorted
}

/// Returns the warnings, unless there are errors.
fn checked(all: Vec<wire::Diagnostic>) -> Result<Vec<Problem>, CallError> {
    let [errors, warnings] = sorted(all);
    if errors.is_empty() { Ok(warnings) } else { Err(CallError::Refused(errors)) }
}

#[expect(clippy::unnecessary_wraps, reason = "every field of this type is optional")]
fn encoded(value: &Value) -> Option<wire::Encoded> {
    Some(wire::Encoded { msgpack: value.pack() })
}

fn command(launch: &Launch, temporary: &Path) -> Command {
    let mut command = Command::new(&launch.program);
    command.current_dir(&launch.dir).stdin(Stdio::null());
    // Nobody reads the log, and writing it takes most of a provider's time.
    for level in [
        "TF_LOG",
        "TF_LOG_SDK",
        "TF_LOG_SDK_PROTO",
        "TF_LOG_SDK_FRAMEWORK",
        "TF_LOG_SDK_HELPER_SCHEMA",
        "TF_LOG_SDK_MUX",
    ] {
        command.env(level, "off");
    }
    let file = launch.program.file_name().unwrap_or_default().to_string_lossy();
    if let Some(name) = file.strip_prefix("terraform-provider-").and_then(|it| it.split('_').next())
    {
        command.env(format!("TF_LOG_PROVIDER_{}", name.to_uppercase().replace('-', "_")), "off");
    }
    // The socket has no other protection than its folder.
    command.env("TMPDIR", temporary).env("PLUGIN_UNIX_SOCKET_DIR", temporary);
    command.env_remove(crate::secrets::keys::VARIABLE).envs(&launch.env);
    command.env(COOKIE.0, COOKIE.1).env("PLUGIN_PROTOCOL_VERSIONS", "6,5");
    command
}

impl Plugin {
    pub async fn start(launch: &Launch) -> Result<Self, String> {
        let own = launch.clone();
        let spawned = os::blocking(move || {
            let (mut tether, output, errors) = (Tether::new()?, io::pipe()?, io::pipe()?);
            let mut command = command(&own, tether.folder());
            tether.spawn(command.stdout(output.1).stderr(errors.1))?;
            Ok((tether, lines_of(output.0)?, lines_of(errors.0)?))
        });
        let cannot = |why: String| format!("cannot start {}: {why}", launch.program.display());
        let (tether, mut output, error_pipe) =
            spawned.await.map_err(|error: io::Error| cannot(root_cause(&error)))?;
        let errors = ErrorOutput::default();
        tokio::spawn(errors.clone().follow(error_pipe));
        let Some(line) = next_line(&mut output).await else {
            return Err(cannot(
                errors.exit("it exited").await.unwrap_or("it printed nothing".to_owned()),
            ));
        };
        tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });
        let (protocol, address) = handshake(&line).map_err(cannot)?;
        let connected = async { Endpoint::from_shared(address)?.connect().await };
        let channel = connected.await.map_err(|error| cannot(root_cause(&error)))?;
        Ok(Self { protocol, channel, errors, _tether: tether })
    }

    pub fn has_exited(&self) -> bool {
        self.errors.closed.is_cancelled()
    }

    async fn call<Q, A>(&self, method: Method, question: Q) -> Result<A, CallError>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut client =
            Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let lost = |error: &dyn std::error::Error| CallError::Lost(root_cause(error));
        let path = PathAndQuery::try_from(method.path(self.protocol)).map_err(|it| lost(&it))?;
        client.ready().await.map_err(|it| lost(&it))?;
        match client.unary(Request::new(question), path, ProstCodec::default()).await {
            Ok(answer) => Ok(answer.into_inner()),
            Err(status) if status.code() == Code::Unimplemented => {
                Err(CallError::Refused(vec![Problem {
                    path: Vec::new(),
                    message: status.message().to_owned(),
                }]))
            }
            Err(status) => {
                Err(CallError::Lost(match self.errors.exit("the provider crashed").await {
                    Some(crash) => crash,
                    None => format!("the call to the provider failed: {}", status.message()),
                }))
            }
        }
    }

    pub(super) async fn schemas(&self) -> Result<wire::Schemas, CallError> {
        let mut schemas: wire::Schemas = self.call(wire::GET_SCHEMA, wire::Empty {}).await?;
        checked(std::mem::take(&mut schemas.diagnostics)).map(|_| schemas)
    }

    pub async fn validate_config(&self, config: &Value) -> Result<(), CallError> {
        let question = wire::ProviderConfig { config: encoded(config) };
        let answer: wire::Answer = self.call(wire::VALIDATE_PROVIDER, question).await?;
        checked(answer.diagnostics).map(drop)
    }

    pub async fn configure(&self, config: &Value) -> Result<(), CallError> {
        let question =
            wire::Configure { client_version: CLIENT_VERSION.to_owned(), config: encoded(config) };
        checked(self.call::<_, wire::Diagnostics>(wire::CONFIGURE, question).await?.all).map(drop)
    }

    /// Asks the provider to give up all the calls that it is working on.
    pub async fn stop(&self) {
        let _ = self.call::<_, wire::Empty>(wire::STOP, wire::Empty {}).await;
    }

    pub fn of<'a>(&'a self, name: &'a str, schema: &'a Schema) -> TypeClient<'a> {
        TypeClient { plugin: self, name, schema, warnings: Mutex::default() }
    }
}

/// Makes the calls for one resource type or data source, and collects their warnings.
pub struct TypeClient<'a> {
    plugin: &'a Plugin,
    pub name: &'a str,
    pub schema: &'a Schema,
    warnings: Mutex<Vec<Problem>>,
}

impl TypeClient<'_> {
    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.lock().drain(..).map(|it| describe(&[it])).collect()
    }

    fn check(&self, diagnostics: Vec<wire::Diagnostic>) -> Result<(), CallError> {
        self.warnings.lock().extend(checked(diagnostics)?);
        Ok(())
    }

    fn decoded(&self, encoded: Option<wire::Encoded>) -> Result<Value, CallError> {
        let Some(encoded) = encoded.filter(|it| !it.msgpack.is_empty()) else {
            return Ok(Value::Null);
        };
        let mut value = Value::unpack(&encoded.msgpack, &self.schema.of).ok_or_else(|| {
            CallError::Lost(format!(
                "the provider's answer does not fit its schema of {}",
                self.name
            ))
        })?;
        self.schema.block.fill_blocks(&mut value);
        Ok(value)
    }

    fn config(&self, config: &Value) -> wire::TypeConfig {
        wire::TypeConfig {
            type_name: self.name.to_owned(),
            config: encoded(config),
            capabilities: None,
        }
    }

    pub async fn validate(&self, config: &Value, is_data_source: bool) -> Result<(), CallError> {
        let capabilities =
            (!is_data_source).then_some(wire::ClientCapabilities { write_only_attributes: true });
        let method = if is_data_source { wire::VALIDATE_DATA } else { wire::VALIDATE };
        let question = wire::TypeConfig { capabilities, ..self.config(config) };
        self.check(self.plugin.call::<_, wire::Diagnostics>(method, question).await?.all)
    }

    /// Converts a state that was stored as JSON with the schema of `version`.
    pub async fn upgrade(&self, version: i64, json: Vec<u8>) -> Result<Value, CallError> {
        let (type_name, state) = (self.name.to_owned(), Some(wire::RawState { json }));
        let answer: wire::Answer =
            self.plugin.call(wire::UPGRADE, wire::Upgrade { type_name, version, state }).await?;
        self.check(answer.diagnostics)?;
        match self.decoded(answer.value)? {
            // Null would say that the resource does not exist.
            Value::Null => {
                Err(CallError::Lost("the provider could not read the stored state".to_owned()))
            }
            value => Ok(value),
        }
    }

    pub async fn read(&self, state: &State) -> Result<State, CallError> {
        let question = wire::Read {
            type_name: self.name.to_owned(),
            state: encoded(&state.value),
            private: state.private.clone(),
        };
        let answer: wire::ReadAnswer = self.plugin.call(wire::READ, question).await?;
        self.check(answer.diagnostics)?;
        Ok(State { value: self.decoded(answer.state)?, private: answer.private })
    }

    pub async fn read_data(&self, config: &Value) -> Result<Value, CallError> {
        let answer: wire::Answer = self.plugin.call(wire::READ_DATA, self.config(config)).await?;
        self.check(answer.diagnostics)?;
        self.decoded(answer.value)
    }

    /// Returns what the provider has for `id`, before any read.
    pub async fn import(&self, id: &str) -> Result<State, CallError> {
        let question = wire::Import { type_name: self.name.to_owned(), id: id.to_owned() };
        let answer: wire::ImportAnswer = self.plugin.call(wire::IMPORT, question).await?;
        self.check(answer.diagnostics)?;
        let own =
            answer.resources.into_iter().find(|it| it.type_name == self.name).unwrap_or_default();
        Ok(State { value: self.decoded(own.state)?, private: own.private })
    }

    fn change(&self, prior: &Value, next: &Value, config: &Value, private: &[u8]) -> wire::Change {
        wire::Change {
            type_name: self.name.to_owned(),
            prior: encoded(prior),
            next: encoded(next),
            config: encoded(config),
            private: private.to_owned(),
        }
    }

    pub async fn plan(
        &self,
        prior: &State,
        proposed: &Value,
        config: &Value,
    ) -> Result<Planned, CallError> {
        let question = self.change(&prior.value, proposed, config, &prior.private);
        let answer: wire::PlanAnswer = self.plugin.call(wire::PLAN, question).await?;
        self.check(answer.diagnostics)?;
        Ok(Planned {
            state: State { value: self.decoded(answer.state)?, private: answer.private },
            requires_replace: answer.requires_replace.into_iter().map(wire::Path::keys).collect(),
            is_legacy: answer.is_legacy,
        })
    }

    /// Returns the resource as the provider left it, with the errors that it met on the way.
    pub async fn apply(
        &self,
        prior: &Value,
        planned: &State,
        config: &Value,
    ) -> Result<(State, Vec<Problem>), CallError> {
        let question = self.change(prior, &planned.value, config, &planned.private);
        let answer: wire::ApplyAnswer = self.plugin.call(wire::APPLY, question).await?;
        let [errors, warnings] = sorted(answer.diagnostics);
        self.warnings.lock().extend(warnings);
        Ok((State { value: self.decoded(answer.state)?, private: answer.private }, errors))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_protocols_5_and_6_over_grpc_are_accepted() {
        assert_eq!(
            handshake("1|6|unix|/tmp/p|grpc|"),
            Ok((Protocol::Six, "unix:///tmp/p".to_owned()))
        );
        assert_eq!(
            handshake("1|5|tcp|127.0.0.1:1|grpc"),
            Ok((Protocol::Five, "http://127.0.0.1:1".to_owned()))
        );
        assert!(handshake("1|4|unix|/tmp/p|netrpc").unwrap_err().contains("speaks protocol 4"));
        assert!(handshake("usage: ls").unwrap_err().contains("not a provider"));
    }
}
