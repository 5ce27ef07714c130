//! Which port a command listens on, as far as its words say.

use std::num::NonZeroU16;

/// The words after which servers take a port, or an address that ends in one.
const BEFORE_A_PORT: [&str; 13] = [
    "-p",
    "--port",
    "PORT",
    "-b",
    "--bind",
    "-l",
    "--listen",
    "--addr",
    "--http",
    "-S",
    "--server.port",
    "runserver",
    "http.server",
];

/// As in `rails server -p 3000`, `gunicorn -b :8000` and `PORT=3000 node app.js`.
pub fn listening_port(command: &str) -> Option<u16> {
    let words = command.split([' ', '\t', '=']).map(|word| word.trim_matches(['"', '\'', ';']));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let flagged = words.windows(2).filter(|pair| BEFORE_A_PORT.contains(&pair[0]));
    let given = flagged.map(|pair| pair[1].rsplit(':').next().unwrap_or_default());
    let mut given = given.chain(words.iter().filter_map(|word| word.strip_prefix("-p")));
    given.find_map(|port| port.parse::<NonZeroU16>().ok()).map(NonZeroU16::get)
}
