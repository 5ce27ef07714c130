//! Reads text files as editors save them: with a byte order mark, in UTF-16, or with CRLF.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::model::text::size;

/// Reads a regular file of at most `largest` bytes, removing any byte order mark and converting
/// line endings to LF.
pub fn read(path: &Path, largest: u64) -> io::Result<String> {
    read_stream(open(path, largest)?, largest)
}

/// Like [`read`], for a stream.
pub fn read_stream(stream: impl Read, largest: u64) -> io::Result<String> {
    Ok(whole(as_utf8(stream), largest)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a file byte for byte, for text that will be written out again.
pub fn read_exactly(path: &Path, largest: u64) -> io::Result<String> {
    whole(open(path, largest)?, largest)
}

/// Reads a file that may be binary.
pub fn read_bytes(path: &Path, largest: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path, largest)?.take(largest).read_to_end(&mut bytes)?;
    Ok(bytes)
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
        let line = memchr::memchr_iter(b'\n', valid).count() + 1;
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("line {line} is not UTF-8; save the file as UTF-8"),
        )
    })
}

fn too_large(largest: u64) -> io::Error {
    io::Error::other(format!("it is above the limit of {}", size(largest).replace(".0 ", " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(bytes: &[u8]) -> Result<String, String> {
        read_stream(bytes, 1024).map_err(|error| error.to_string())
    }

    #[test]
    fn every_saved_form_gives_the_same_text() {
        let saved = "\u{feff}a\r\nb\ré";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect();
        for form in [saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] as [Vec<u8>; 3]
        {
            assert_eq!(taken(&form).unwrap(), "a\nb\né");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(taken(b"a\ncaf\xe9").unwrap_err().starts_with("line 2 is not UTF-8"));
    }

    #[test]
    fn an_endless_stream_is_cut_off() {
        let error = read_stream(io::repeat(b'a'), 1024).unwrap_err();
        assert_eq!(error.to_string(), "it is above the limit of 1 KiB");
    }
}
