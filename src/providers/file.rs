//! `[file.NAME]`: a file with given content, and perhaps a given mode.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    kind::{self, Claim, EXTERNAL, Kind, Outputs},
    schema::{ANY_TEXT, FILLED, Field, Problem, Shape, optional, required},
};
use crate::{
    engine::{Applied, Call, Editor, Fault, Method, Provider},
    model::{
        Address, Difference, Entry, Fields, Hash, Observation, Place, fields, place::ON,
        quoting::Syntax, text::root_cause,
    },
    os::{self, Folder, files},
};

/// Of a file that has grown, this much more is read than it should hold.
const EXCESS_READ: usize = 64 << 10;
const LARGEST_EXTERNAL: u64 = 64 << 20;

pub const KIND: &str = "file";

const FIELDS: &[Field] = &[
    required("path", FILLED),
    optional("content", ANY_TEXT),
    optional(
        "mode",
        Shape::Custom(|value| match value.as_str().and_then(parse_mode) {
            Some(mode) => Ok(format!("{mode:04o}").into()),
            None => Err(format!("must be octal digits in quotes, like \"0640\", not {value}")),
        }),
    ),
    EXTERNAL,
    kind::ON_HOSTS,
];

fn parse_mode(text: &str) -> Option<u32> {
    let digits = (3..=4).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
    u32::from_str_radix(text, 8).ok().filter(|_| digits)
}

#[derive(Deserialize)]
struct Inputs {
    path: PathBuf,
    #[serde(default)]
    content: String,
    mode: Option<String>,
}

pub struct File {
    pub folder: Folder,
    /// Then only a step or a read can tell under which folder a relative path is.
    pub shared: bool,
}

impl File {
    /// The inputs, with the path made absolute.
    fn located(&self, inputs: &Fields) -> Result<Inputs, String> {
        let inputs: Inputs = fields::parse(inputs)?;
        Ok(Inputs { path: self.folder.root().join(inputs.path), ..inputs })
    }

    fn tidied(&self, inputs: &Fields) -> PathBuf {
        files::tidy(
            &self
                .folder
                .root()
                .join(inputs.get("path").and_then(Value::as_str).unwrap_or_default()),
        )
    }

    /// Relative where it can be, so that it holds when the folder is moved.
    fn named(&self, path: &Path) -> String {
        path.strip_prefix(self.folder.root()).unwrap_or(path).to_string_lossy().into_owned()
    }

    async fn write(&self, new: &Entry, overwrite: bool, call: &Call<'_>) -> Result<Applied, Fault> {
        let file = self.located(&new.inputs)?;
        let (name, default_mode) = (self.named(&file.path), call.has_secrets.then_some(0o600));
        os::blocking(move || {
            let failed = |error| cannot("write", &file.path, &error);
            let found = if overwrite { None } else { differences(&file).map_err(failed)? };
            if let Some(other) = found.iter().flatten().find(|found| found.field != "mode") {
                let what = match other.to.as_ref().filter(|_| other.field == "type") {
                    Some(kind) => format!("is a {}", fields::show(kind)),
                    None => "exists with other content".to_owned(),
                };
                let advice = "move it away, or say `adopt = true` to overwrite it";
                return Err(format!("{name} {what}; {advice}"));
            }
            let mode = file.mode.as_deref().and_then(parse_mode).or(default_mode);
            files::write_durably(&file.path, file.content.as_bytes(), mode).map_err(failed)
        })
        .await?;
        Ok(Applied { outputs: self.whereabouts(&new.inputs), ..Applied::default() })
    }

    /// What only the machine that has the file can tell. Each host has a folder of its own, so a
    /// path on hosts stays as relative as it was written.
    fn whereabouts(&self, inputs: &Fields) -> Fields {
        let path = match inputs.get("path").and_then(Value::as_str) {
            Some(path) if inputs.contains_key(ON) => path.into(),
            _ => self.tidied(inputs),
        };
        fields::of(&json!({ "path": path.to_string_lossy() }))
    }
}

fn cannot(verb: &str, path: &Path, error: &io::Error) -> String {
    format!("cannot {verb} {}: {}", path.display(), root_cause(error))
}

fn checksum(content: &[u8]) -> Fields {
    fields::of(&json!({ "sha256": Hash::of_bytes(content) }))
}

fn unless_missing(found: io::Result<fs::Metadata>) -> io::Result<Option<fs::Metadata>> {
    match found {
        Err(error) if files::is_missing(&error) => Ok(None),
        found => found.map(Some),
    }
}

/// How the real file differs from the wanted one; `None` where there is none.
fn differences(file: &Inputs) -> io::Result<Option<Vec<Difference>>> {
    let Some(meta) = unless_missing(fs::symlink_metadata(&file.path))? else { return Ok(None) };
    let differs = |field: &str, from: &str, to: &str| Difference {
        field: field.to_owned(),
        from: Some(from.into()),
        to: Some(to.into()),
    };
    if !meta.is_file() {
        let found = if meta.is_dir() {
            "folder"
        } else if meta.is_symlink() {
            "link"
        } else {
            "special file"
        };
        return Ok(Some(vec![differs("type", "file", found)]));
    }
    let (mut found, mut content) = (Vec::new(), Vec::new());
    let enough = file.content.len() + EXCESS_READ;
    fs::File::open(&file.path)?.take(enough as u64).read_to_end(&mut content)?;
    if content != file.content.as_bytes() {
        found.push(differs("content", &file.content, &String::from_utf8_lossy(&content)));
    }
    let mode = format!("{:04o}", files::mode_of(&meta));
    found.extend(
        file.mode
            .iter()
            .filter(|&wanted| *wanted != mode)
            .map(|wanted| differs("mode", wanted, &mode)),
    );
    Ok(Some(found))
}

fn read_external(path: &Path) -> io::Result<Observation> {
    Ok(match unless_missing(fs::metadata(path))? {
        None => Observation::Absent,
        Some(meta) if !meta.is_file() || meta.len() > LARGEST_EXTERNAL => Observation::unknown(
            format!("{} is not a regular file of at most 64 MiB", path.display()),
        ),
        Some(_) => Observation::present(Vec::new(), checksum(&fs::read(path)?)),
    })
}

#[async_trait]
impl Provider for File {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    fn syntax(&self, field: &str) -> Syntax {
        if field == "path" { Syntax::Path } else { Syntax::Plain }
    }

    async fn read(&self, entry: &Entry, _: &Call) -> Observation {
        let file = match self.located(&entry.inputs) {
            Ok(file) => file,
            Err(cause) => return Observation::unknown(cause),
        };
        let external = entry.external;
        let mut seen = os::blocking(move || {
            let seen = if external {
                read_external(&file.path)
            } else {
                differences(&file).map(|found| {
                    found.map_or(Observation::Absent, |drift| {
                        Observation::present(drift, Fields::new())
                    })
                })
            };
            seen.unwrap_or_else(|error| Observation::unknown(cannot("read", &file.path, &error)))
        })
        .await;
        if let Observation::Present { outputs, .. } = &mut seen
            && (external || self.shared)
        {
            outputs.extend(self.whereabouts(&entry.inputs));
        }
        seen
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for File {
    fn identity(&self, inputs: &Fields) -> Option<String> {
        let hosts: BTreeSet<_> = Place::named_in(inputs).iter().map(Place::to_string).collect();
        let path = self.named(&self.tidied(inputs));
        Some(if hosts.is_empty() {
            path
        } else {
            format!("{path} on {}", Vec::from_iter(hosts).join(", "))
        })
    }

    fn found_at(&self, outputs: &Fields) -> Option<Fields> {
        outputs.contains_key(ON).then(|| outputs.clone())
    }

    async fn locate(&self, inputs: &Fields) -> Option<String> {
        if !Place::named_in(inputs).is_empty() {
            return self.identity(inputs);
        }
        let path = self.located(inputs).map_or_else(|_| self.tidied(inputs), |file| file.path);
        Some(self.named(&os::blocking(move || files::behind_links(&path)).await))
    }

    fn method(&self, from: &Fields, to: &Fields) -> Method {
        match (self.tidied(from), self.tidied(to)) {
            (from, to) if from == to => Method::Update,
            // The old file is where the new one needs a folder.
            (from, to) if to.starts_with(&from) => Method::DeleteFirst,
            _ => Method::CreateFirst,
        }
    }

    fn payload(&self) -> &'static [&'static str] {
        &["content"]
    }

    fn predict(&self, inputs: &Fields, kept: &Fields) -> Fields {
        let content = inputs.get("content").and_then(Value::as_str).unwrap_or_default();
        let mut outputs = checksum(content.as_bytes());
        if inputs.contains_key(ON) || kept.contains_key(ON) {
            outputs.insert(ON.to_owned(), json!(Place::named_in(inputs)));
        }
        if !self.shared || inputs.contains_key(ON) {
            outputs.extend(self.whereabouts(inputs));
        } else if Place::named_in(kept).is_empty() {
            outputs.extend(kept.get("path").map(|path| ("path".to_owned(), path.clone())));
        }
        outputs
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.write(new, call.overwrite, call).await
    }

    async fn update(&self, _: &Entry, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.write(new, true, call).await
    }

    async fn delete(&self, entry: &Entry, _: &Call) -> Result<(), Fault> {
        let path = self.located(&entry.inputs)?.path;
        Ok(os::blocking(move || {
            files::remove_durably(&path).map_err(|error| cannot("remove", &path, &error))
        })
        .await?)
    }

    async fn abandon(&self, entry: &Entry) {
        if let Ok(Inputs { path, .. }) = self.located(&entry.inputs) {
            let _ = os::blocking(move || files::clear_staging(&path)).await;
        }
    }
}

impl Kind for File {
    fn name(&self) -> &'static str {
        KIND
    }

    fn fields(&self) -> &'static [Field] {
        FIELDS
    }

    fn rules(&self, spec: &Fields) -> Vec<Problem> {
        let path = self.tidied(spec);
        let problem = if kind::is_external(spec) {
            let written = ["content", "mode"].into_iter().find(|&field| spec.contains_key(field));
            written.map(|field| {
                Problem::at(field, "has no use on an external file, which is only read")
            })
        } else if !spec.contains_key("content") {
            Some(Problem::at("content", "is required, or else `source`"))
        } else if path.starts_with(self.folder.state()) || path == self.folder.manifest() {
            Some(Problem::at("path", "is one of trueup's own files"))
        } else {
            self.folder
                .root()
                .starts_with(path)
                .then(|| Problem::at("path", "is a folder, and must name a file"))
        };
        problem.into_iter().collect()
    }

    fn outputs(&self, _: &Fields) -> Outputs {
        Outputs::Named(&["path", "sha256"])
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<Claim> {
        (!kind::is_external(spec))
            .then(|| ("path", format!("the file {}", self.named(&self.tidied(spec)))))
            .into_iter()
            .collect()
    }
}
