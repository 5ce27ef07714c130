//! Draws a value with the part that differs from another value highlighted and scrolled into view.

use serde_json::Value;
use std::ops::Range;

use super::row::Row;
use crate::{
    console::settings::Role,
    engine::HIDDEN,
    model::{fields, secret_ref, text},
    render::diff,
};

/// The most bytes of a value to draw. No pane is wide enough for more.
const MAX_LENGTH: usize = 400;

pub fn shown(value: Option<&Value>) -> Option<String> {
    value.map(|value| secret_ref::bare(&fields::show(value)))
}

/// Appends `own`, highlighting where it differs from `other`.
pub fn value(row: Row, role: impl Into<Role>, own: &str, other: Option<&str>) -> Row {
    let Some(other) = other.filter(|&other| other != own && other != HIDDEN && own != HIDDEN)
    else {
        return row.text(role, own);
    };
    let Range { start, end } = diff::changed_words(own, other);
    let is_long = [own, other].iter().any(|text| text.len() > row.left());
    let skip = if is_long { text::diff_offset(own, other, row.left()) } else { 0 };
    let from = own.char_indices().nth(skip).map_or(own.len(), |(at, _)| at);
    let (role, part) = (role.into(), &own[from..own.floor_char_boundary(from + MAX_LENGTH)]);
    let hit = start.saturating_sub(from)..end.saturating_sub(from);
    row.text(role, if from > 0 { "…" } else { "" }).marked(role, part, &[hit])
}
