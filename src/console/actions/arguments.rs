//! Parses the arguments typed after a command's name in the palette. A command run by a key has
//! none.

pub struct Arguments {
    usage: String,
    words: Vec<String>,
}

impl Arguments {
    pub fn new(usage: String, words: Vec<String>) -> Self {
        Self { usage, words }
    }

    /// Returns the usage message for invalid arguments.
    pub fn usage_error(&self) -> String {
        format!("usage is :{}", self.usage.trim_end())
    }

    pub fn flag(&mut self, name: &str) -> bool {
        let before = self.words.len();
        self.words.retain(|word| word != name);
        self.words.len() < before
    }

    /// Removes each `--name VALUE` or `--name=VALUE` and returns the values.
    pub fn values(&mut self, name: &str) -> Result<Vec<String>, String> {
        let (mut words, mut values) = (std::mem::take(&mut self.words).into_iter(), Vec::new());
        while let Some(word) = words.next() {
            match word.strip_prefix(name).map(|rest| (rest, rest.strip_prefix('='))) {
                Some(("", _)) => values.push(words.next().ok_or_else(|| self.usage_error())?),
                Some((_, Some(value))) => values.push(value.to_owned()),
                _ => self.words.push(word),
            }
        }
        Ok(values)
    }

    /// Returns the words left after the known flags were removed. Fails on an unknown flag or too
    /// many words.
    pub fn at_most(&self, most: usize) -> Result<&[String], String> {
        match self.words.iter().find(|word| word.starts_with("--")) {
            Some(flag) => Err(format!("unexpected option `{flag}`; {}", self.usage_error())),
            None if self.words.len() > most => Err(self.usage_error()),
            None => Ok(&self.words),
        }
    }

    pub fn all(&self) -> Result<&[String], String> {
        self.at_most(usize::MAX)
    }

    pub fn optional(&self) -> Result<Option<&str>, String> {
        Ok(self.at_most(1)?.first().map(String::as_str))
    }

    /// Returns all words, including any that look like flags.
    pub fn text(&self) -> &[String] {
        &self.words
    }
}
