//! The real planner, executor and store, against a world that lives in memory.

mod planning;
mod refreshing;
mod simulation;
mod steps;
mod world;
