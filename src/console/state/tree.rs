//! Lays out records as a tree, each under a record that it depends on.

use std::collections::HashMap;

use crate::model::Address;

/// The maximum indentation depth.
const MAX_DEPTH: u8 = 8;

/// A list row and its position in the tree.
#[derive(Clone, Debug)]
pub struct TreeRow {
    pub address: Address,
    depth: u8,
    /// Bit `n` is set if a later sibling follows at depth `n + 1`, so a vertical line is drawn
    /// there.
    rails: u8,
}

impl TreeRow {
    fn top(address: Address) -> Self {
        Self { address, depth: 0, rails: 0 }
    }

    fn child(&self, address: Address, is_last: bool) -> Self {
        let depth = (self.depth + 1).min(MAX_DEPTH);
        let rail = 1 << (depth - 1);
        Self { address, depth, rails: if is_last { self.rails & !rail } else { self.rails | rail } }
    }

    /// Returns the row's label. An instance omits the kind, because it is listed under its service.
    pub fn label(&self) -> &str {
        &self.address.as_str()[self.address.part().map_or(0, |_| self.address.kind().len() + 1)..]
    }

    pub fn width(&self) -> usize {
        2 * usize::from(self.depth) + self.label().len()
    }

    /// Returns the tree lines drawn before the address.
    pub fn branches(&self) -> String {
        let piece = |level: u8| match (level + 1 == self.depth, self.rails & (1 << level) != 0) {
            (true, true) => "├ ",
            (true, false) => "└ ",
            (false, true) => "│ ",
            (false, false) => "  ",
        };
        (0..self.depth).map(piece).collect()
    }
}

/// Returns one row for each address in `listed`, keeping their order among siblings, each followed
/// by its `parts`. `parent` must return only listed addresses.
pub fn lay_out<'a, 'b>(
    listed: impl DoubleEndedIterator<Item = &'b Address>,
    parent: impl Fn(&Address) -> Option<&'a Address>,
    parts: impl Fn(&Address) -> Vec<Address>,
) -> Vec<TreeRow> {
    let (mut pending, mut children) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for address in listed.rev() {
        match parent(address) {
            Some(parent) => children.entry(parent.clone()).or_default().push(address.clone()),
            None => pending.push(TreeRow::top(address.clone())),
        }
    }
    let mut rows = Vec::with_capacity(pending.len());
    while let Some(row) = pending.pop() {
        let dependents = if children.is_empty() { None } else { children.remove(&row.address) };
        let last_first =
            dependents.into_iter().flatten().chain(parts(&row.address).into_iter().rev());
        pending.extend(last_first.enumerate().map(|(at, address)| row.child(address, at == 0)));
        rows.push(row);
    }
    rows
}
