//! `[link.NAME]`: a symbolic link. This is the example in `docs/adding-a-kind.md`, and is compiled
//! only for tests.

use std::{fs, io, os::unix::fs::symlink, path::PathBuf, sync::LazyLock};

use async_trait::async_trait;
use serde_json::json;

use super::kind::{self, Claim, Kind, Outputs};
use crate::{
    engine::{Applied, Call, Editor, Fault, Provider},
    model::{Address, Entry, Fields, Observation, fields, text::root_cause},
    os::{self, Folder, files, paths},
    schema::{Schema, non_empty, required},
};

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    kind::schema([
        required("path", "The path of the link.", non_empty()),
        required("target", "The path that the link points to.", non_empty()),
    ])
});

pub struct Link(pub Folder);

fn text(inputs: &Fields, field: &str) -> String {
    inputs.get(field).map(fields::show).unwrap_or_default()
}

impl Link {
    fn path(&self, inputs: &Fields) -> PathBuf {
        paths::tidy(&self.0.root().join(text(inputs, "path")))
    }

    /// Creates or replaces the link. After a crash halfway through, a read finds no link and the
    /// next apply creates it.
    async fn write(&self, new: &Entry, overwrite: bool) -> Result<Applied, Fault> {
        let (path, target) = (self.path(&new.inputs), PathBuf::from(text(&new.inputs, "target")));
        let written = os::blocking(move || {
            if overwrite && path.is_symlink() {
                fs::remove_file(&path)?;
            }
            let found = fs::read_link(&path).is_ok_and(|found| found == target);
            if !found {
                symlink(target, &path)?;
            }
            path.parent().map_or(Ok(()), files::sync_folder).map(|()| found)
        });
        written
            .await
            .map(|found| Applied { found, ..Applied::default() })
            .map_err(|error| failed(&error))
    }
}

fn failed(error: &io::Error) -> Fault {
    Fault::Failed(root_cause(error))
}

impl Kind for Link {
    fn name(&self) -> &'static str {
        "link"
    }

    fn schema(&self) -> &Schema {
        &SCHEMA
    }

    fn outputs(&self, _: &Fields) -> Outputs {
        Outputs::named(&["path"])
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<Claim> {
        self.identity(spec).map(|thing| ("path".to_owned(), thing)).into_iter().collect()
    }
}

#[async_trait]
impl Provider for Link {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    async fn read(&self, entry: &Entry, _: &Call) -> Observation {
        let (path, wanted) = (self.path(&entry.inputs), json!(text(&entry.inputs, "target")));
        match os::blocking(move || fs::read_link(path)).await {
            Ok(found) => {
                let drift = fields::drift("target", &wanted, Some(&json!(found.to_string_lossy())));
                Observation::present(drift, Fields::new())
            }
            Err(error) if files::is_missing(&error) => Observation::Absent,
            Err(error) => Observation::unknown(root_cause(&error)),
        }
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Link {
    fn identity(&self, inputs: &Fields) -> Option<String> {
        Some(format!("the link {}", self.path(inputs).display()))
    }

    fn predict(&self, inputs: &Fields, _: &Fields) -> Fields {
        fields::of(&json!({ "path": self.path(inputs).to_string_lossy() }))
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.write(new, call.overwrite).await
    }

    async fn update(&self, _: &Entry, new: &Entry, _: &Call) -> Result<Applied, Fault> {
        self.write(new, true).await
    }

    /// Removes the path only if it is still a symlink. Anything else there is not managed by
    /// trueup.
    async fn delete(&self, entry: &Entry, _: &Call) -> Result<(), Fault> {
        let path = self.path(&entry.inputs);
        let removed = os::blocking(move || path.is_symlink().then(|| files::remove_durably(&path)));
        removed.await.transpose().map(drop).map_err(|error| failed(&error))
    }
}

#[tokio::test]
async fn an_equal_link_is_adopted_and_a_different_one_needs_overwrite() {
    let temporary = tempfile::tempdir().unwrap();
    let link = Link(Folder::at(temporary.path()).unwrap());
    let entry = |target| {
        let inputs = fields::of(&json!({ "path": "current", "target": target }));
        Entry::new("link.a".parse().unwrap(), 1, inputs)
    };
    for (target, overwrite, succeeds, then) in [
        ("v1", false, true, "v1"),
        ("v1", false, true, "v1"),
        ("v2", false, false, "v1"),
        ("v2", true, true, "v2"),
    ] {
        assert_eq!(link.write(&entry(target), overwrite).await.is_ok(), succeeds);
        assert_eq!(fs::read_link(temporary.path().join("current")).unwrap(), PathBuf::from(then));
    }
}
