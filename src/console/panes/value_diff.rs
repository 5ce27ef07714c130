//! Draws a value with the part that differs from another value highlighted and scrolled into view.

use serde_json::Value;

use super::row::Row;
use crate::{
    console::settings::Ink,
    engine::HIDDEN,
    model::{fields, secret_ref, text},
};

/// The most bytes of a value to draw. No pane is wide enough for more.
const MAX_LENGTH: usize = 400;

pub fn shown(value: Option<&Value>) -> Option<String> {
    value.map(|value| secret_ref::bare(&fields::show(value)))
}

/// Appends `own`, highlighting where it differs from `other`. Whole words are highlighted, because
/// a single changed letter is easy to miss.
pub fn value(row: Row, ink: impl Into<Ink>, own: &str, other: Option<&str>) -> Row {
    let Some(other) = other.filter(|&other| other != own && other != HIDDEN && own != HIDDEN)
    else {
        return row.text(ink, own);
    };
    let is_word = |c: char| c.is_alphanumeric();
    let same = |pairs: &mut dyn Iterator<Item = (char, char)>| -> usize {
        pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
    };
    let start = own[..same(&mut own.chars().zip(other.chars()))].trim_end_matches(is_word).len();
    let tail = same(&mut own[start..].chars().rev().zip(other[start..].chars().rev()));
    let end = own.len() - own[own.len() - tail..].trim_start_matches(is_word).len();
    let is_long = [own, other].iter().any(|text| text.len() > row.left());
    let skip = if is_long { text::diff_offset(own, other, row.left()) } else { 0 };
    let from = own.char_indices().nth(skip).map_or(own.len(), |(at, _)| at);
    let (ink, part) = (ink.into(), &own[from..own.floor_char_boundary(from + MAX_LENGTH)]);
    let hit = start.saturating_sub(from)..end.saturating_sub(from);
    row.text(ink, if from > 0 { "…" } else { "" }).marked(ink, part, &[hit])
}
