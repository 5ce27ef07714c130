#![allow(dead_code, unused_imports)]
mod model;
mod os;
mod store;
fn main() {}
