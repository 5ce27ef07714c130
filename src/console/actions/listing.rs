//! Commands that arrange the record list: filter, sort, tree view, instances and marks.

use tui_input::Input;

use super::{Arguments, Done};
use crate::{
    console::state::{Console, Filter, Pane, Prompt, Purpose, Sort, is_kind_row},
    kinds::service,
    model::Address,
};

#[expect(clippy::unnecessary_wraps, reason = "every handler has the same type")]
impl Console {
    pub fn filter(&mut self, arguments: &mut Arguments) -> Done {
        match arguments.text() {
            [] => {
                let input = Input::new(self.listing.shape().filter.text.clone());
                self.prompt = Some(Prompt { purpose: Purpose::Filter, input });
            }
            words => self.set_filter(&words.join(" ")),
        }
        self.focus_on(Pane::Desired)
    }

    /// Sets the filter and selects the best match. Clearing the filter keeps the selection.
    pub fn set_filter(&mut self, text: &str) {
        if text.trim() != self.listing.shape().filter.text {
            let select_first = !text.trim().is_empty();
            self.listing
                .reshape(&self.store, select_first, |shape| shape.filter = Filter::new(text));
            self.on_selection();
        }
    }

    pub(super) fn show_all(&mut self) {
        self.listing.reshape(&self.store, false, |shape| {
            (shape.filter, shape.problems_only) = (Filter::default(), false);
        });
    }

    pub fn problems(&mut self) -> Done {
        let on = !self.listing.shape().problems_only;
        self.listing.reshape(&self.store, on, |shape| shape.problems_only = on);
        self.on_selection();
        self.focus_on(Pane::Desired)
    }

    pub fn sort(&mut self, arguments: &mut Arguments) -> Done {
        let at = match arguments.optional()? {
            None => (self.listing.shape().sort as usize + 1) % Sort::ALL.len(),
            Some(word) => (Sort::NAMES.iter().position(|name| name.starts_with(word)))
                .ok_or_else(|| format!("sort by one of: {}", Sort::NAMES.join(", ")))?,
        };
        self.listing.reshape(&self.store, false, |shape| shape.sort = Sort::ALL[at]);
        self.inform(format!(
            "sorted by {}",
            ["kind", "name", "state, worst first", "last change"][at]
        ))
    }

    pub fn reverse(&mut self) -> Done {
        self.listing.reshape(&self.store, false, |shape| shape.reversed = !shape.reversed);
        Ok(())
    }

    pub fn tree(&mut self) -> Done {
        self.listing.reshape(&self.store, false, |shape| shape.tree = !shape.tree);
        Ok(())
    }

    pub fn instances(&mut self) -> Done {
        self.unfold(None)
    }

    /// Returns the selected row if it stands for a whole kind.
    pub fn selected_kind(&self) -> Option<&Address> {
        self.listing.under_cursor().filter(|address| is_kind_row(address))
    }

    /// Shows or hides the selected service's instances, or the selected kind's records. `None`
    /// toggles.
    pub(super) fn unfold(&mut self, open: Option<bool>) -> Done {
        if let Some(kind) = self.selected_kind().cloned() {
            self.listing.reshape(&self.store, false, |shape| {
                let was_open = shape.open_kinds.remove(&kind);
                shape.open_kinds.extend(open.unwrap_or(!was_open).then_some(kind));
            });
            return Ok(());
        }
        let address = self.selection()?.root();
        if address.kind() != service::KIND {
            return Err(format!("{address} is not a service, so it has no instances"));
        }
        self.listing.reshape(&self.store, false, |shape| {
            let was_open = shape.unfolded.remove(&address);
            shape.unfolded.extend(open.unwrap_or(!was_open).then_some(address));
        });
        Ok(())
    }

    pub fn all_instances(&mut self) -> Done {
        let services = self.store.records_of(service::KIND).map(|record| record.address.clone());
        self.listing.reshape(&self.store, false, |shape| {
            if std::mem::take(&mut shape.unfolded).is_empty() {
                shape.unfolded.extend(services);
            }
        });
        Ok(())
    }

    pub fn mark(&mut self) -> Done {
        let address = self.selection()?;
        if !self.marks.remove(&address) {
            self.marks.insert(address);
        }
        Ok(())
    }

    /// Marks all listed records, or clears the marks if all are already marked.
    pub fn mark_all(&mut self) -> Done {
        let before = self.marks.len();
        self.marks.extend(self.listing.matching().cloned());
        if self.marks.len() == before {
            self.marks.clear();
        }
        Ok(())
    }

    pub fn goto(&mut self, arguments: &mut Arguments) -> Done {
        let name = arguments.optional()?.ok_or_else(|| arguments.usage_error())?;
        self.go_to(name)?;
        self.focus_on(Pane::Desired)
    }

    pub(super) fn go_to(&mut self, name: &str) -> Done {
        let address = self.find(name)?;
        if address.part().is_some() && self.store.entry(&address).is_none() {
            return Err(format!("{address} does not exist"));
        }
        self.listing.select(&self.store, address);
        self.on_selection();
        Ok(())
    }
}
