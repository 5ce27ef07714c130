//! Guesses from a command's arguments which port it listens on.

use std::num::NonZeroU16;

/// Arguments that are usually followed by a port, or by an address that ends in one.
const PORT_FLAGS: [&str; 13] = [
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

/// Finds the port in commands such as `rails server -p 3000`, `gunicorn -b :8000` and `PORT=3000
/// node app.js`.
pub fn listening_port(command: &str) -> Option<u16> {
    let spaced = command.trim_end_matches([';', ' ', '\n']).replace(';', " ; ");
    let words = spaced.split([' ', '\t', '\n', '=']).map(|word| word.trim_matches(['"', '\'']));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    // Use only the last command: earlier ones, such as `wait-for-it -p 5432 --`, name other ports.
    let last = words.rsplit(|word| ["&&", "||", "&", ";", "--"].contains(word)).next()?;
    let flagged = last.windows(2).filter(|pair| PORT_FLAGS.contains(&pair[0]));
    let flagged = flagged.chain(words.windows(2).filter(|pair| pair[0] == "PORT"));
    let given = flagged.map(|pair| pair[1].rsplit(':').next().unwrap_or_default());
    let mut given = given.chain(last.iter().filter_map(|word| word.strip_prefix("-p")));
    given.find_map(|port| port.parse::<NonZeroU16>().ok()).map(NonZeroU16::get)
}

#[cfg(test)]
mod tests {
    #[test]
    fn port_is_taken_only_from_the_servers_own_arguments() {
        for (command, port) in [
            ("rails s -p 3000;", Some(3000)),
            ("mkdir -p 2024 && npm start -- -p 3000 2>&1 | tee log", Some(3000)),
            ("export PORT=3000; node app.js", Some(3000)),
            ("./wait-for-it.sh -h db -p 5432 -- node app.js", None),
            ("ssh -p 2222 -N db & node app.js", None),
        ] {
            assert_eq!(super::listening_port(command), port, "{command}");
        }
    }
}
