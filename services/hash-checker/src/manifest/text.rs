//! From the bytes of a YAML file to text.

/// The text up to the first thing that YAML forbids.
pub(super) struct Text {
    pub valid: String,
    /// What comes after `valid`, if the file does not end there.
    pub fault: Option<&'static str>,
}

/// Decodes UTF-8, or UTF-16 that has a byte order mark, and drops the mark.
pub(super) fn decode(bytes: &[u8]) -> Text {
    let mut text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => utf8(rest),
    };
    if let Some((at, found)) = text.valid.char_indices().find(|(_, c)| !is_printable(*c)) {
        text.valid.truncate(at);
        text.fault = Some(match found {
            '\0' => "a NUL byte (a binary file, UTF-32, or UTF-16 without a byte order mark)",
            _ => "a control character",
        });
    }
    text
}

fn utf8(bytes: &[u8]) -> Text {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    Text { valid: valid.to_owned(), fault: (valid.len() < bytes.len()).then_some("bytes that are not UTF-8") }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Text {
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    let valid: String = char::decode_utf16(units).map_while(Result::ok).collect();
    let fault = (valid.encode_utf16().count() * 2 < bytes.len()).then_some("bytes that are not UTF-16");
    Text { valid, fault }
}

fn is_printable(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='~' | '\u{85}' | '\u{A0}'..='\u{FFFD}' | '\u{10000}'..)
}
