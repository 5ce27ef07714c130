//! The shape of a table of HTTP headers, for documents and health checks.

use super::Shape;
use crate::os::http_client::{header_name, header_value};

/// A table of request headers.
pub fn header_table() -> Shape {
    Shape::map(|name| header_name(name).map(drop), Shape::text(|text| header_value(text).map(drop)))
}
