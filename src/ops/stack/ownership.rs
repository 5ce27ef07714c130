//! Stops a folder from changing a stack that is not its own: the original of a copied folder,
//! another environment, or another manifest's stack under the same etcd prefix.

use std::path::Path;

use super::{
    Stack,
    error::{Error, Result},
    source::{Location, Source, state_write_error},
};
use crate::{
    kinds::{balancer, cluster, file, http, resource, script},
    manifest::Manifest,
    model::{Address, Fields, Id, Verb, text},
    os::paths,
    store::{self, State, keys},
};

/// The name under which the folder remembers the mark of the stack that it applied.
const REMEMBERED_STACK: &str = "stack";
/// The name under which a copy remembers, by its state folder's inode, that it shares nothing with
/// the original.
const INDEPENDENT_COPY: &str = "on-its-own";

impl Source {
    /// Returns a warning if the embedded store was copied from a folder that still has its own.
    pub fn copy_warning(&self) -> Option<String> {
        let original =
            self.folder.original().filter(|_| self.locate().is_ok_and(|it| !it.is_shared()))?;
        Some(format!("the state here is a copy of the state in {}", original.display()))
    }
}

impl Stack {
    /// Refuses to change a copied state that manages anything outside its folder. Any other copy
    /// becomes an independent stack.
    pub async fn refuse_if_copy(&self) -> Result<()> {
        let Some(original) = self.folder.original().filter(|_| !self.here.shared) else {
            return Ok(());
        };
        let inode = self.folder.fingerprint().map_err(state_write_error)?.1.to_string();
        if self.folder.recall(INDEPENDENT_COPY).as_ref() == Some(&inode) {
            return Ok(());
        }
        let state = self.load().await?;
        let records = state.records.values().filter(|it| !it.is_external());
        let records = records.map(|it| (&it.address, &it.spec, None));
        let entries =
            state.entries.values().filter(|it| !it.external && it.address.part().is_none());
        let entries = entries.map(|it| (&it.address, &it.inputs, it.owns.as_deref()));
        let mut shared: Vec<_> = (records.chain(entries))
            .filter(|&(address, fields, owns)| self.reaches_outside(address, fields, owns))
            .map(|(address, ..)| address)
            .collect();
        shared.sort();
        shared.dedup();
        if shared.is_empty() {
            return self.folder.remember(INDEPENDENT_COPY, &inode).map_err(state_write_error);
        }
        Err(Error::Invalid(format!(
            "the state here is a copy of the state in {}, to which {} belong{}; nothing was changed. Run `rm -r {state}` to start again, or `rm {state}/origin` if this folder replaces that one",
            original.display(),
            text::listed(&shared),
            if shared.len() == 1 { "s" } else { "" },
            state = self.folder.state_name(),
        )))
    }

    /// Points the agent at the release folder that this command is for. A console may have been
    /// open since before its symlink was repointed.
    pub fn follow_link(&self, verb: Verb) -> Result<()> {
        let repointed = self.folder.repointed();
        if let Some(now) = repointed.as_ref().filter(|_| verb == Verb::Apply) {
            return Err(Error::Invalid(format!(
                "the project is now in {}; open the console again to apply its manifest",
                now.root().display()
            )));
        }
        let folder = repointed.as_ref().unwrap_or(&self.folder);
        folder.inherit_state().map_err(state_write_error)?;
        if folder.state().exists() {
            folder.make_current().map_err(state_write_error)
        } else {
            Ok(())
        }
    }

    fn reaches_outside(&self, address: &Address, fields: &Fields, owns: Option<&str>) -> bool {
        let root = self.folder.root();
        let is_outside = |path: &str| !paths::tidy(&root.join(Path::new(path))).starts_with(root);
        match address.kind() {
            file::KIND => owns.or(fields["path"].as_str()).is_some_and(is_outside),
            balancer::KIND => !balancer::is_builtin(fields),
            kind => [http::KIND, script::KIND, cluster::KIND, resource::KIND].contains(&kind),
        }
    }

    pub fn is_unnamed(&self) -> bool {
        matches!(&self.location, Location::Etcd(access) if access.is_unnamed)
    }

    fn has_applied(&self, mark: Option<Id>) -> bool {
        mark.is_some() && self.folder.recall(REMEMBERED_STACK) == mark.map(String::from)
    }

    async fn mark(&self) -> Result<Option<Id>> {
        Ok(store::read(&*self.store, keys::MARK).await?.map(|mark| mark.value))
    }

    pub async fn remember_as_own(&self) -> Result<()> {
        if self.is_unnamed()
            && let Some(mark) = self.mark().await?
        {
            self.folder.remember(REMEMBERED_STACK, &mark.to_string()).map_err(state_write_error)?;
        }
        Ok(())
    }

    /// Refuses if the prefix holds another manifest's stack. All unnamed manifests share one
    /// prefix, which may be used by folders that applied the stack there, and by folders whose
    /// manifest matches the applied one.
    pub async fn refuse_if_other_stack(&self) -> Result<()> {
        let own = State::load(&*self.store, &keys::under(&[keys::NAME, keys::ENVIRONMENT])).await?;
        self.refuse_if_other_environment(&own)?;
        if !self.is_unnamed() || self.has_applied(self.mark().await?) {
            return Ok(());
        }
        let (state, manifest) =
            (self.load().await?, Manifest::load(&self.folder, &self.kinds).ok());
        self.refuse_if_other_stack_in(&state, manifest.as_ref())
    }

    fn refuse_if_other_environment(&self, state: &State) -> Result<()> {
        let (ours, theirs) = (self.folder.environment(), state.environment.as_deref());
        if state.name.is_none() || ours == theirs {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} holds {}, and this command is for {}",
            self.location,
            text::environment(theirs),
            text::environment(ours)
        )))
    }

    pub fn refuse_if_other_stack_in(
        &self,
        state: &State,
        manifest: Option<&Manifest>,
    ) -> Result<()> {
        self.refuse_if_other_environment(state)?;
        if !self.is_unnamed() || self.has_applied(state.mark) {
            return Ok(());
        }
        let mut homes = (state.records.values().map(|it| &it.home))
            .chain(state.entries.values().map(|it| &it.home));
        let is_as_applied = |manifest: &Manifest| {
            manifest.specs.keys().eq(state.records.keys())
                && (manifest.specs.values().zip(state.records.values()))
                    .all(|(checked, record)| record.is_written_as(&checked.written()))
        };
        if state.roots().is_empty()
            || homes.any(|home| home.is_some() && *home == self.here.machine)
            || manifest.is_some_and(is_as_applied)
        {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} holds the stack `{}`, which another manifest with no name has applied. Give this manifest a `name` or, if it is for that same stack, write out the prefix: store = \"{0}\"",
            self.location,
            state.name.as_deref().unwrap_or_default(),
        )))
    }
}
