//! TODO

use super::Shape;
use crate::os::http_client::{header_name, header_value};

/// A table of request headers.
pub const HEADERS: Shape = Shape::Map(
    |name| header_name(name).map(drop),
    &Shape::Text(|text| header_value(text).map(drop)),
);
