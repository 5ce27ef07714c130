//! A record in the operator's editor, and the choice where another has changed the same field.
//! What was typed is kept until it is committed or dropped.

use super::{Done, change};
use crate::{
    console::{
        commands::Arguments,
        effects::{Edited, Effect},
        state::{Conflict, Console, Editing},
    },
    manifest::table,
    model::{Address, Fields, fields, text},
    ops::{Draft, Edit, Tone},
};

impl Editing {
    fn new(address: &Address, base: &Fields, mine: &Fields) -> Self {
        let text = table::write(address, mine);
        Self { base: table::writable(base), text, complaints: Vec::new(), repeated: false }
    }
}

impl Console {
    pub fn edit(&mut self, arguments: &mut Arguments) -> Done {
        let address = self.subject(arguments)?.root();
        let record = self.store.records.get(&address);
        let spec = &record.ok_or_else(|| format!("{address} has no record"))?.spec;
        self.edits.entry(address.clone()).or_insert_with(|| Editing::new(&address, spec, spec));
        self.open_editor(&address);
        Ok(())
    }

    pub fn edit_manifest(&mut self) -> Done {
        self.away = true;
        self.send(Effect::EditManifest)
    }

    fn open_editor(&mut self, address: &Address) {
        if let Some(editing) = self.edits.get(address).filter(|_| !self.away) {
            self.away = true;
            self.effects.push(Effect::Edit(address.clone(), editing.clone()));
        }
    }

    pub fn drop_edit(&mut self, address: &Address) {
        self.edits.remove(address);
        self.effects.push(Effect::DropDraft(address.clone()));
    }

    pub fn keep_edit(&mut self, address: &Address, why: &str) {
        let key = self.key_for("edit");
        self.notify(
            Tone::Warning,
            format!("{why}. Your edit of {address} is kept, and {key} reopens it"),
        );
    }

    pub fn edited(&mut self, address: &Address, edited: Edited) {
        let Some(editing) = self.edits.get_mut(address) else { return };
        let (text, parsed) = match edited {
            Edited::Saved { text, parsed } => (text, parsed),
            Edited::Emptied => {
                self.drop_edit(address);
                return self.notify(Tone::Plain, format!("the edit of {address} is dropped"));
            }
            Edited::Left { text, why } => {
                editing.text = text.unwrap_or_else(|| editing.text.clone());
                let record = self.store.records.get(address).map(|record| &record.value.spec);
                let untouched = |spec: &Fields| table::write(address, spec) == editing.text;
                if !untouched(&editing.base) && !record.is_some_and(untouched) {
                    return self.keep_edit(address, &why.unwrap_or("nothing was saved".to_owned()));
                }
                self.drop_edit(address);
                return match why {
                    Some(why) => self.notify(Tone::Warning, why),
                    None => self.notify(Tone::Plain, format!("{address} is unchanged")),
                };
            }
        };
        editing.repeated = editing.text == text && !editing.complaints.is_empty();
        (editing.text, editing.complaints) = (text, Vec::new());
        match parsed.map(|mine| Draft { base: editing.base.clone(), mine }) {
            Ok(draft) => self.submit(address, draft, true),
            Err(complaints) => self.refuse_edit(address, complaints),
        }
    }

    fn submit(&mut self, address: &Address, draft: Draft, edited: bool) {
        if draft.base == draft.mine {
            if edited {
                self.drop_edit(address);
            }
            return self.notify(Tone::Plain, format!("{address} is unchanged"));
        }
        let job = self.perform(change(address, Edit::Merge(draft)), false);
        self.jobs.entry(job).and_modify(|job| job.edited = edited.then(|| address.clone()));
    }

    pub fn refuse_edit(&mut self, address: &Address, complaints: Vec<(Option<usize>, String)>) {
        let is_busy = self.away || self.prompt.is_some() || !self.dialogs.is_empty();
        let Some(editing) = self.edits.get_mut(address) else { return };
        let why = text::listed(complaints.iter().map(|(_, why)| why));
        editing.complaints = complaints;
        if editing.repeated || is_busy {
            self.keep_edit(address, &why);
        } else {
            self.open_editor(address);
        }
    }

    /// Once a side is chosen for every clash.
    pub fn settle_conflict(&mut self, conflict: &Conflict) {
        let draft = conflict.collision.settled(conflict.values());
        self.submit(&conflict.collision.theirs.address, draft, conflict.edited);
    }

    /// The operator's values, on top of all else that the other has changed.
    pub fn edit_conflict(&mut self, Conflict { collision, .. }: &Conflict) {
        let Draft { base, mine } =
            collision.settled(collision.clashes.iter().map(|it| it.mine.clone()));
        let address = &collision.theirs.address;
        let complaints = collision.clashes.iter().map(|clash| {
            let theirs = clash.theirs.as_ref().map_or("nothing".to_owned(), fields::show);
            let (who, field) = (&collision.theirs.changed_by, clash.path.join("."));
            (None, format!("{who} has set {field} to {theirs}; what you save replaces that"))
        });
        let editing =
            Editing { complaints: complaints.collect(), ..Editing::new(address, &base, &mine) };
        self.edits.insert(address.clone(), editing);
        self.open_editor(address);
    }
}
