//! The rows and selection of pane 1. A store update costs time proportional to the records that it
//! touches, unless it reorders rows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{Filter, TreeRow, tree};
use crate::{
    kinds::Kinds,
    model::{Address, Revision, Timestamp},
    ops::{self, Condition},
    render::Severity,
    store::State,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    /// With a filter, the best matches come first.
    #[default]
    Kind,
    Name,
    /// Worst state first.
    State,
    /// Most recently changed first.
    Changed,
}

impl Sort {
    pub const ALL: [Self; 4] = [Self::Kind, Self::Name, Self::State, Self::Changed];
    pub const NAMES: [&str; 4] = ["kind", "name", "state", "changed"];
}

/// The list's display options.
#[derive(Default)]
pub struct Shape {
    pub filter: Filter,
    pub sort: Sort,
    pub reversed: bool,
    pub problems_only: bool,
    pub tree: bool,
    /// The services whose instances are listed.
    pub unfolded: BTreeSet<Address>,
}

struct RowStatus {
    condition: Condition,
    revision: Revision,
    /// The dependency that this record appears under in the tree.
    parent: Option<Address>,
    /// The sort key, or `None` if the record is filtered out.
    weight: Option<u64>,
}

pub struct Listing {
    kinds: Arc<Kinds>,
    shape: Shape,
    all: BTreeMap<Address, RowStatus>,
    order: Vec<(u64, Address)>,
    rows: Vec<TreeRow>,
    /// The selected address. It stays listed while it exists, even if it stops matching the filter.
    /// It stays selected after it is deleted, so that a key meant for it cannot act on another row.
    selected: Option<Address>,
    /// The row of the selected address, or its last row if it was deleted.
    cursor: usize,
    /// The width of the longest address, including its tree prefix.
    pub widest: usize,
    /// Route drift found by a check. Check results are not in the store.
    pub checked: BTreeMap<Address, String>,
    /// The time of the latest update.
    pub now: Timestamp,
    /// How many records there are in each condition.
    pub tally: BTreeMap<(Severity, &'static str), usize>,
    pub interrupted: BTreeSet<Address>,
}

impl Listing {
    pub fn new(kinds: Arc<Kinds>) -> Self {
        Self {
            kinds,
            shape: Shape::default(),
            all: BTreeMap::new(),
            order: Vec::new(),
            rows: Vec::new(),
            selected: None,
            cursor: 0,
            widest: 0,
            checked: BTreeMap::new(),
            now: Timestamp::default(),
            tally: BTreeMap::new(),
            interrupted: BTreeSet::new(),
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn rows(&self) -> &[TreeRow] {
        &self.rows
    }

    pub fn cursor(&self) -> usize {
        self.cursor
    }

    pub fn selected(&self) -> Option<&Address> {
        self.selected.as_ref()
    }

    pub fn has_lost_selection(&self) -> bool {
        self.rows.get(self.cursor).map(|row| &row.address) != self.selected.as_ref()
    }

    /// Returns the selected address, unless its row was deleted.
    pub fn under_cursor(&self) -> Option<&Address> {
        self.selected().filter(|_| !self.has_lost_selection())
    }

    /// Returns the number of records, including those that are filtered out.
    pub fn total(&self) -> usize {
        self.all.len()
    }

    pub fn listed(&self) -> usize {
        self.order.len()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.all.keys()
    }

    pub fn condition(&self, address: &Address) -> Option<&Condition> {
        Some(&self.all.get(address)?.condition)
    }

    pub fn is_listed(&self, address: &Address) -> bool {
        self.all.get(&address.root()).is_some_and(|status| status.weight.is_some())
    }

    pub fn has_problems(&self) -> bool {
        self.tally.keys().any(|(severity, _)| *severity >= Severity::Warning)
    }

    pub fn is_narrowed(&self) -> bool {
        self.shape.problems_only || !self.shape.filter.text.is_empty()
    }

    fn sort_key(
        &self,
        address: &Address,
        RowStatus { condition, revision, .. }: &RowStatus,
    ) -> Option<u64> {
        let Shape { filter, sort, problems_only, .. } = &self.shape;
        let is_selected = self.selected.as_ref().is_some_and(|it| it.is_within(address));
        let fits = !problems_only || condition.severity() >= Severity::Warning;
        let found = filter.score(address, condition.word());
        let closeness = found.or(is_selected.then_some(0)).filter(|_| fits || is_selected)?;
        let rank = self.kinds.rank(address) as u64;
        Some(match sort {
            Sort::Kind => (u64::from(u16::MAX - closeness) << 8) + rank,
            Sort::Name => 0,
            Sort::State => ((Severity::Bad as u64 - condition.severity() as u64) << 8) + rank,
            Sort::Changed => u64::MAX - revision.0,
        })
    }

    /// Updates these records' rows from the store.
    pub fn revise(&mut self, store: &State, touched: impl IntoIterator<Item = Address>) {
        let (mut moved, mut needs_layout) = (false, false);
        for address in touched {
            let old = self.all.remove(&address);
            if let Some(RowStatus { condition, .. }) = &old {
                self.tally
                    .entry((condition.severity(), condition.word()))
                    .and_modify(|count| *count -= 1);
                self.interrupted.remove(&address);
            }
            let new = self.status(store, &address);
            let [was, is] =
                [&old, &new].map(|it| it.as_ref().map(|it| (it.weight, &it.parent)).unzip());
            moved |= was.0.flatten() != is.0.flatten();
            needs_layout |=
                (self.shape.tree && was.1 != is.1) || self.shape.unfolded.contains(&address);
            let Some(new) = new else { continue };
            *self.tally.entry((new.condition.severity(), new.condition.word())).or_default() += 1;
            if matches!(new.condition, Condition::Interrupted | Condition::Undecided(_)) {
                self.interrupted.insert(address.clone());
            }
            self.all.insert(address, new);
        }
        self.tally.retain(|_, count| *count > 0);
        if moved {
            self.sort();
        }
        if moved || needs_layout {
            self.lay_out(store);
        }
    }

    fn status(&self, store: &State, address: &Address) -> Option<RowStatus> {
        let record = store.records.get(address);
        if record.is_none() {
            store.family(address).next()?;
        }
        let condition = match (
            Condition::watched(&self.kinds, store, address, self.now),
            self.checked.get(address),
        ) {
            (Condition::InSync, Some(found)) => Condition::Drifted(found.clone()),
            (condition, _) => condition,
        };
        let needs = record.into_iter().flat_map(|record| &record.value.dependencies);
        let parent = needs.min_by_key(|need| self.kinds.rank(need)).cloned();
        let revision = record.map(|record| record.revision).unwrap_or_default();
        let status = RowStatus { condition, revision, parent, weight: None };
        Some(RowStatus { weight: self.sort_key(address, &status), ..status })
    }

    /// Sorts the rows. The sort is stable, so ties stay in address order.
    fn sort(&mut self) {
        let listed =
            self.all.iter().filter_map(|(address, it)| Some((it.weight?, address.clone())));
        self.order = listed.collect();
        if self.shape.sort == Sort::Name {
            self.order.sort_by(|(_, a), (_, b)| a.name().cmp(b.name()));
        } else {
            self.order.sort_by_key(|(weight, _)| *weight);
        }
    }

    fn lay_out(&mut self, store: &State) {
        let mut listed: Vec<_> = self.order.iter().map(|(_, address)| address).collect();
        if self.shape.reversed {
            listed.reverse();
        }
        let hanging = self.shape.tree.then_some(&self.all).into_iter().flatten();
        let hanging = hanging.filter_map(|(address, it)| Some((address, it.parent.as_ref()?)));
        let parents: HashMap<_, _> = hanging.filter(|(_, parent)| self.is_listed(parent)).collect();
        let parent = |address: &Address| parents.get(address).copied();
        let parts = |address: &Address| {
            let instances =
                self.shape.unfolded.contains(address).then(|| ops::instances(store, address));
            let mut parts: Vec<_> =
                instances.iter().flatten().map(|it| address.with_part(it.index)).collect();
            parts.dedup();
            parts
        };
        self.rows = tree::lay_out(listed.into_iter(), parent, parts);
        self.widest = self.rows.iter().map(TreeRow::width).max().unwrap_or(0);
        let found = self.rows.iter().position(|row| Some(&row.address) == self.selected.as_ref());
        self.cursor = found.unwrap_or(self.cursor).min(self.rows.len().saturating_sub(1));
        if self.selected.is_none() {
            self.cursor = 0;
            self.selected = self.rows.first().map(|row| row.address.clone());
        }
    }

    /// Changes the display options. If `select_first` is set, selects the first row.
    pub fn reshape(&mut self, store: &State, select_first: bool, change: impl FnOnce(&mut Shape)) {
        change(&mut self.shape);
        let shape = &self.shape;
        let is_folded = |it: &Address| !shape.unfolded.contains(&it.root());
        self.selected = (self.selected.take().filter(|_| !select_first))
            .map(|selected| if is_folded(&selected) { selected.root() } else { selected });
        let mut all = std::mem::take(&mut self.all);
        for (address, status) in &mut all {
            status.weight = self.sort_key(address, status);
        }
        self.all = all;
        self.sort();
        self.lay_out(store);
    }

    /// Selects an address, listing it if needed. Hides the previous selection if it was listed only
    /// because it was selected.
    pub fn select(&mut self, store: &State, address: Address) {
        let root = address.root();
        if address != root && self.shape.unfolded.insert(root.clone()) {
            self.lay_out(store);
        }
        let near = self.cursor.saturating_sub(1);
        let mut rows = self.rows.iter().enumerate().skip(near).chain(self.rows.iter().enumerate());
        self.cursor =
            rows.find(|(_, row)| row.address == address).map_or(self.cursor, |(at, _)| at);
        let former = self.selected.replace(address);
        if self.is_narrowed() {
            self.revise(
                store,
                former
                    .map(|former| former.root())
                    .into_iter()
                    .chain([root])
                    .collect::<BTreeSet<_>>(),
            );
        }
    }
}
