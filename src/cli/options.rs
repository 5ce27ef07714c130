//! The options that every command accepts.

use crate::model::Span;
use clap::Args;
use clap::Parser;
use std::path::PathBuf;

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct Options {
    /// The project folder [default: the nearest folder with a trueup.toml, searching upwards]
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub folder: Option<PathBuf>,
    /// The state store: etcd://HOST:PORT,…/PREFIX, etcds:// for TLS, or `embedded` [default: the
    /// manifest's `store`]
    #[arg(long, value_name = "URL", global = true)]
    pub store: Option<String>,
    /// Print JSON: one document, or for operations one event per line
    #[arg(long, global = true)]
    pub json: bool,
    /// Answer yes to every prompt
    #[arg(short, long, global = true)]
    pub yes: bool,
    /// With --yes, also allow deletes: records removed from the manifest, and resources that must
    /// be recreated
    #[arg(long, global = true)]
    pub prune: bool,
    /// How many steps or reads run at once [default: 32, or 256 when writing project files]
    #[arg(long, value_name = "N", global = true, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub parallel: Option<u16>,
    /// Timeout for each step, read or target, such as 500ms or 2m
    #[arg(long, value_name = "DURATION", global = true, value_parser = timeout)]
    pub timeout: Option<Span>,
}

pub fn timeout(text: &str) -> Result<Span, String> {
    Some(text.parse::<Span>()?)
        .filter(|span| !span.0.is_zero())
        .ok_or_else(|| "the timeout must be greater than zero".to_owned())
}
