//! Reads text files as editors save them: with a byte order mark, in UTF-16, or with CRLF.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::model::text::size;

/// Reads a regular file of at most `largest` bytes, removing any byte order mark and converting
/// CRLF to LF.
pub fn read(path: &Path, largest: u64) -> io::Result<String> {
    read_stream(open(path, largest)?, largest)
}

/// Like [`read`], for a stream.
pub fn read_stream(stream: impl Read, largest: u64) -> io::Result<String> {
    let mut stream = BufReader::new(stream);
    let is_utf16 = matches!(stream.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    let mut text = whole(as_utf8(stream), largest)?;
    if let Some(at) = is_utf16.then(|| text.find(char::REPLACEMENT_CHARACTER)).flatten() {
        return Err(wrong(&text.as_bytes()[..at], "is broken UTF-16; save the file as UTF-8"));
    }
    // Concatenating or converting files can leave several byte order marks.
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
    }
    match memchr::memchr2(b'\r', b'\0', text.as_bytes()) {
        None => Ok(text),
        Some(at) if text[at..].starts_with('\r') => Err(wrong(
            &text.as_bytes()[..at],
            "has a carriage return by itself; save the file with LF or CRLF line ends",
        )),
        Some(at) => Err(wrong(&text.as_bytes()[..at], "has a NUL byte; save the file as UTF-8")),
    }
}

/// Reads a file byte for byte, for text that will be written out again.
pub fn read_exactly(path: &Path, largest: u64) -> io::Result<String> {
    whole(open(path, largest)?, largest)
}

/// Decodes according to the byte order mark, and removes the mark.
pub fn as_utf8(stream: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream)
}

/// Opens only a regular file, because opening a pipe would wait for its writer.
fn open(path: &Path, largest: u64) -> io::Result<File> {
    match fs::metadata(path)? {
        meta if !meta.is_file() => Err(io::Error::other("not a regular file")),
        meta if meta.len() > largest => Err(too_large(largest)),
        _ => File::open(path),
    }
}

fn whole(stream: impl Read, largest: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if stream.take(largest + 1).read_to_end(&mut bytes)? as u64 > largest {
        return Err(too_large(largest));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        wrong(valid, "is not UTF-8; save the file as UTF-8")
    })
}

fn too_large(largest: u64) -> io::Error {
    io::Error::other(format!("it is above the limit of {}", size(largest).replace(".0 ", " ")))
}

fn wrong(before: &[u8], why: &str) -> io::Error {
    io::Error::other(format!("line {} {why}", memchr::memchr_iter(b'\n', before).count() + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(bytes: &[u8]) -> Result<String, String> {
        read_stream(bytes, 1024).map_err(|error| error.to_string())
    }

    #[test]
    fn every_saved_form_gives_the_same_text() {
        let saved = "\u{feff}\u{feff}a\r\né";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect();
        for form in [saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] as [Vec<u8>; 3]
        {
            assert_eq!(taken(&form).unwrap(), "a\né");
        }
    }

    #[test]
    fn what_would_be_a_guess_is_refused_with_its_line() {
        assert!(taken(b"a\ncaf\xe9").unwrap_err().starts_with("line 2 is not UTF-8"));
        assert!(taken(b"\xff\xfea\0b").unwrap_err().starts_with("line 1 is broken UTF-16"));
        assert!(taken(b"a\0=\0").unwrap_err().starts_with("line 1 has a NUL byte"));
        assert!(taken(b"a\r\nb\rc").unwrap_err().starts_with("line 2 has a carriage return"));
    }

    #[test]
    fn an_endless_stream_is_cut_off() {
        let error = read_stream(io::repeat(b'a'), 1024).unwrap_err();
        assert_eq!(error.to_string(), "it is above the limit of 1 KiB");
    }
}
