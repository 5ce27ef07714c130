//! Normalises request paths, and lists the ways in which an instance may resolve them.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Decodes escaped letters, digits and `-._~`, and upper-cases the other escapes. RFC 3986 treats
/// the result as the same path.
pub fn normalised(path: &str) -> Cow<'_, str> {
    let mut pieces = path.split('%');
    let mut plain = Cow::Borrowed(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2).unwrap_or(("", piece));
        let is_code = code.bytes().all(|byte| byte.is_ascii_hexdigit());
        match u8::from_str_radix(code, 16).ok().filter(|_| is_code).map(char::from) {
            Some(c) if c.is_ascii_alphanumeric() || "-._~".contains(c) => {
                plain.to_mut().extend([c].into_iter().chain(rest.chars()));
            }
            Some(_) => plain.to_mut().extend(["%", &code.to_uppercase(), rest]),
            None => plain.to_mut().extend(["%", piece]),
        }
    }
    plain
}

/// Returns the length of as many leading segments of `path` as `prefix` has. The two may be spelled
/// differently.
pub fn length_of_start(path: &str, prefix: &str) -> usize {
    let mut slashes = path.match_indices('/').map(|(at, _)| at);
    slashes.nth(prefix.matches('/').count()).unwrap_or(path.len())
}

fn resolved<'a>(segments: impl Iterator<Item = &'a str>) -> String {
    let mut kept = Vec::new();
    for segment in segments.skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/"))
}

/// Returns every path that a normalised path may resolve to through `.` and `..`, or nothing if it
/// has neither. Servers differ: some first decode `%2F`, treat `\` as `/`, merge slashes, or drop
/// `;parameters`.
pub fn resolutions(path: &str) -> Vec<String> {
    let may_have_dots = path.contains("/.") || path.contains(['%', '\\']);
    let decoded = may_have_dots.then(|| percent_decode_str(path).decode_utf8_lossy());
    let bare = |segment| str::split(segment, ';').next().unwrap_or_default();
    let decoded = decoded.unwrap_or_default();
    if !decoded.split(['/', '\\']).map(bare).any(|segment| segment == "." || segment == "..") {
        return Vec::new();
    }
    let splits: [Vec<&str>; 3] = [
        path.split('/').collect(),
        decoded.split('/').collect(),
        decoded.split(['/', '\\']).collect(),
    ];
    let mut all = Vec::new();
    for split in splits {
        for segments in [split.iter().copied().map(bare).collect(), split] {
            let joined =
                [""].into_iter().chain(segments.iter().copied().filter(|it| !it.is_empty()));
            all.extend([resolved(joined), resolved(segments.iter().copied())]);
        }
    }
    all
}
