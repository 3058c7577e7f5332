//! From the bytes of a YAML file to text.

use encoding_rs::{DecoderResult, Encoding, UTF_8};

/// The text up to the first thing that YAML forbids.
pub(super) struct Text {
    pub valid: String,
    /// What comes after `valid`, if the file does not end there.
    pub fault: Option<&'static str>,
}

/// Decodes UTF-8, or UTF-16 that has a byte order mark, and drops the mark.
pub(super) fn decode(bytes: &[u8]) -> Text {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or_default();
    let mut valid = String::with_capacity(room);
    let (end, _) = decoder.decode_to_string_without_replacement(&bytes[mark..], &mut valid, true);
    let mut fault = match end {
        DecoderResult::InputEmpty => None,
        _ if encoding == UTF_8 => Some("bytes that are not UTF-8"),
        _ => Some("bytes that are not UTF-16"),
    };
    if let Some((at, found)) = valid.char_indices().find(|(_, c)| !is_printable(*c)) {
        valid.truncate(at);
        fault = Some(match found {
            '\0' => "a NUL byte (a binary file, UTF-32, or UTF-16 without a byte order mark)",
            _ => "a control character",
        });
    }
    Text { valid, fault }
}

fn is_printable(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='~' | '\u{85}' | '\u{A0}'..='\u{FFFD}' | '\u{10000}'..)
}
