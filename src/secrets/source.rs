//! Gets the secrets of the manifest's `[secrets]`: decrypts the file, or runs the command.

use std::{process::Stdio, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    process::Command,
    time::{Instant, timeout},
};

use super::{
    Used, Vault,
    applied::Versions,
    dotenv::{self, Variables},
    encrypted,
};
use crate::{
    model::{
        SecretSource, Span,
        text::{root_cause, shorten},
    },
    os::{ENVIRONMENT_VARIABLE, Folder, exit, text_file},
};

/// A password manager may ask for a passphrase or a touch first.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);
/// How long a result is reused, so that an operation with many steps runs the command once.
const REUSED_FOR: Duration = Duration::from_secs(30);

/// What a source gave.
#[derive(Clone)]
pub struct Provided {
    pub source: SecretSource,
    pub values: Variables,
    /// Why the source could not be read. `values` then has only those that were saved here.
    pub error: Option<String>,
}

impl Provided {
    /// Reads the source as it is now.
    pub async fn fresh(folder: &Folder, source: &SecretSource) -> Self {
        let read = match source {
            SecretSource::File { encrypted: None, .. } => Ok(Variables::new()),
            SecretSource::File { name, encrypted: Some(text) } => {
                encrypted::decrypt(folder, name, text)
            }
            SecretSource::Command { argv } => run(folder, argv).await,
        };
        Self {
            source: source.clone(),
            error: read.as_ref().err().cloned(),
            values: read.unwrap_or_default(),
        }
    }

    /// Returns the values of the last apply that are saved in this folder.
    pub fn saved(folder: &Folder, source: &SecretSource, used: &Used) -> Self {
        let values = used.iter().filter_map(|(name, fingerprints)| {
            Versions::of_secret(folder, name).recall(fingerprints.first()?)?.remove_entry(name)
        });
        Self { source: source.clone(), values: values.collect(), error: None }
    }

    /// Returns the values of the last apply. The source is read only if this folder lacks one.
    pub async fn applied(folder: &Folder, source: &SecretSource, used: &Used) -> Self {
        static LAST: Mutex<Option<(Instant, Used, Provided)>> = Mutex::new(None);
        let saved = Self::saved(folder, source, used);
        let local = dotenv::read(folder).unwrap_or_default();
        if used.keys().all(|name| saved.values.contains_key(name) || local.contains_key(name)) {
            return saved;
        }
        let last = LAST.lock().clone();
        let last = last.filter(|(at, then, it)| {
            at.elapsed() < REUSED_FOR && then == used && it.source == *source
        });
        let mut provided = if let Some((.., provided)) = last {
            provided
        } else {
            let provided = Self::fresh(folder, source).await;
            *LAST.lock() =
                provided.error.is_none().then(|| (Instant::now(), used.clone(), provided.clone()));
            provided
        };
        provided.values.extend(saved.values);
        provided
    }

    /// Returns the source's name, for a sentence.
    pub fn name(&self) -> &str {
        match &self.source {
            SecretSource::File { name, .. } => name,
            SecretSource::Command { .. } => "the output of the secrets command",
        }
    }
}

/// Runs the command with this process's variables and those of `.env`, which can hold its token.
async fn run(folder: &Folder, argv: &[String]) -> Result<Variables, String> {
    let (program, arguments) = argv.split_first().ok_or("the secrets command is empty")?;
    let mut command = Command::new(program);
    let variables = dotenv::read(folder)?;
    command.args(arguments).current_dir(folder.root()).envs(&variables);
    command.env(ENVIRONMENT_VARIABLE, folder.environment().unwrap_or_default());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let ran = async {
        let (mut child, mut output, mut errors) = (command.spawn()?, Vec::new(), Vec::new());
        let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) else {
            return Err(std::io::ErrorKind::BrokenPipe.into());
        };
        let (mut stdout, mut stderr) =
            (stdout.take(dotenv::LARGEST + 1), stderr.take(dotenv::LARGEST));
        // A helper that the command has started, such as gpg-agent, may keep its stderr open.
        let rest = async {
            let _ = stderr.read_to_end(&mut errors).await;
            std::future::pending().await
        };
        let all = async {
            stdout.read_to_end(&mut output).await?;
            let text = text_file::read_stream(&*output, dotenv::LARGEST)?;
            std::io::Result::Ok((child.wait().await?, text))
        };
        let (status, text) = tokio::select! { biased; never = rest => never, all = all => all }?;
        Ok((status, text, errors))
    };
    let (status, text, errors) = timeout(COMMAND_TIMEOUT, ran)
        .await
        .map_err(|_| {
            format!("the secrets command did not finish within {}", Span(COMMAND_TIMEOUT))
        })?
        .map_err(|error: std::io::Error| {
            format!("cannot run the secrets command: {}", root_cause(&error))
        })?;
    if !status.success() {
        let vault = Vault::default();
        let (mask, printed) =
            (vault.mask(Vec::new()), text.lines().filter_map(|it| dotenv::parse(it).ok()));
        for (name, value) in printed.flatten().chain(variables) {
            mask.learn(&name, &value);
        }
        let errors = mask.text(&String::from_utf8_lossy(&errors));
        // With `set -x`, a shell repeats the values that it handles.
        let last = errors.lines().rfind(|it| !it.trim().is_empty() && !it.starts_with('+'));
        let said = last.map(|line| format!(": {}", shorten(line, 200))).unwrap_or_default();
        return Err(format!("the secrets command {}{said}", exit::describe(status)));
    }
    dotenv::parse(&text)
        .map_err(|mistake| format!("the output of the secrets command, line {mistake}"))
}
