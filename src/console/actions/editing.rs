//! Edits a record in the operator's editor, and resolves conflicts when someone else changed the
//! same field. The edited text is kept until it is stored or discarded.

use super::{Arguments, Done, change};
use crate::{
    console::state::{Conflict, Console, EditErrors, Edited, Editing, Effect},
    model::{Address, fields, text},
    ops::{Draft, Edit},
    render::{Severity, diff},
};

impl Console {
    pub fn edit(&mut self, arguments: &mut Arguments) -> Done {
        let address = self.subject(arguments)?.root();
        let record = self.store.records.get(&address);
        let spec = &record.ok_or_else(|| format!("{address} has no record"))?.spec;
        let editing =
            self.edits.remove(&address).unwrap_or_else(|| Editing::new(address, spec, spec));
        self.open_editor(editing);
        Ok(())
    }

    pub fn edit_manifest(&mut self) -> Done {
        self.away = true;
        self.send(Effect::EditManifest)
    }

    fn open_editor(&mut self, editing: Editing) {
        self.away = true;
        self.effects.push(Effect::Edit(editing));
    }

    pub fn drop_edit(&mut self, editing: Option<Editing>) {
        self.effects.extend(editing.and_then(|editing| editing.file).map(Effect::DropDraft));
    }

    pub fn keep_edit(&mut self, editing: Editing, why: &str) {
        let address = editing.address.clone();
        let can_reopen =
            self.store.records.contains_key(&address) && !self.edits.contains_key(&address);
        let place = match &editing.file {
            Some(file) if !can_reopen => format!(" in {}", file.display()),
            _ => format!("; press {} to reopen it", self.key_for("edit")),
        };
        self.notify(Severity::Warning, format!("{why}. Your edit of {address} is kept{place}"));
        self.edits.entry(address).or_insert(editing);
    }

    pub fn edited(&mut self, editing: Editing, edited: Edited) {
        let address = editing.address.clone();
        let (severity, message) = match edited {
            Edited::Saved(Ok(mine)) => {
                let draft = Draft { base: editing.base.clone(), mine };
                return self.submit(&address, draft, Some(editing));
            }
            Edited::Saved(Err(errors)) => return self.refuse_edit(editing, errors),
            Edited::Left(why) if !editing.is_untouched() => {
                return self.keep_edit(editing, why.as_deref().unwrap_or("nothing was saved"));
            }
            Edited::Left(Some(why)) => (Severity::Warning, why),
            Edited::Left(None) => (Severity::Plain, format!("{address} is unchanged")),
            Edited::Emptied => (Severity::Plain, format!("discarded the edit of {address}")),
        };
        self.drop_edit(Some(editing));
        self.notify(severity, message);
    }

    fn submit(&mut self, address: &Address, draft: Draft, editing: Option<Editing>) {
        if draft.base == draft.mine {
            self.drop_edit(editing);
            return self.notify(Severity::Plain, format!("{address} is unchanged"));
        }
        let job = self.perform(change(address, Edit::Merge(draft)), false);
        let editing = editing.map(|editing| Editing { errors: Vec::new(), ..editing });
        self.jobs.entry(job).and_modify(|job| job.editing = editing);
    }

    pub fn refuse_edit(&mut self, editing: Editing, errors: EditErrors) {
        let is_busy = self.away || self.prompt.is_some() || !self.dialogs.is_empty();
        let why = text::listed(errors.iter().map(|(_, why)| why));
        let editing = Editing { errors, ..editing };
        if editing.repeated || is_busy {
            self.keep_edit(editing, &why);
        } else {
            self.open_editor(editing);
        }
    }

    /// Submits the merged edit. Call this once a side is chosen for every conflicting field.
    pub fn resolve_conflict(&mut self, conflict: &mut Conflict) {
        let draft = conflict.collision.settled(conflict.values());
        self.submit(&conflict.collision.theirs.address, draft, conflict.editing.take());
    }

    /// Reopens the editor with the operator's values on top of the other person's non-conflicting
    /// changes.
    pub fn edit_conflict(&mut self, Conflict { collision, editing, .. }: &mut Conflict) {
        let Draft { base, mine } =
            collision.settled(collision.clashes.iter().map(|it| it.mine.clone()));
        let errors = collision.clashes.iter().flat_map(|clash| {
            let (who, field) = (&collision.theirs.changed_by, clash.path.join("."));
            let lines = diff::changed_lines(clash.base.as_ref(), clash.theirs.as_ref());
            let how = match &clash.theirs {
                _ if !lines.is_empty() => "as follows".to_owned(),
                Some(theirs) => format!("to {}", fields::show(theirs)),
                None => "by removing it".to_owned(),
            };
            let head = format!("{who} changed {field} {how}; saving will overwrite their change");
            [head]
                .into_iter()
                .chain(lines.into_iter().map(|(_, line)| line))
                .map(|line| (None, line))
        });
        let (file, errors) = (editing.take().and_then(|it| it.file), errors.collect());
        let merged = Editing::new(collision.theirs.address.clone(), &base, &mine);
        self.open_editor(Editing { file, errors, ..merged });
    }
}
