//! The differences between the kubelet's YAML parser and ours, which follows YAML 1.2.
//!
//! Our parser has no option for any of these. So where it is stricter, the text is respelt and parsed again,
//! and where it is more lenient, [`Strictness`] refuses the file.

use serde_saphyr::granit_parser::{ErrorKind, Event, ScalarStyle, ScanError, Span, StructureStyle};

/// Respells the one thing at which our parser stopped, if the kubelet accepts it.
pub(super) fn respell(text: &str, error: &ScanError) -> Option<String> {
    let (before, rest) = text.split_at_checked(error.marker().byte_offset()?)?;
    Some(match error.kind() {
        // `"value"# comment`
        ErrorKind::CommentNotSeparated => format!("{before} {rest}"),
        // `[cat, -]`
        ErrorKind::PlainScalarStartsWithDashFlowIndicator => {
            format!("{before}'-'{}", rest.strip_prefix('-')?)
        }
        // `"it\'s"`. The mark is at the opening quote.
        ErrorKind::UnknownQuotedScalarEscape => {
            let (at, _) = escapes(rest).find(|(_, escaped)| escaped.starts_with('\''))?;
            format!("{before}{}{}", &rest[..at], &rest[at + 1..])
        }
        _ => return None,
    })
}

/// Turns into spaces the tabs that indent the line at which our parser stopped. The kubelet accepts those
/// between brackets, so this is only for an error there.
pub(super) fn untab(text: &str, error: &ScanError) -> Option<String> {
    let start = text.get(..error.marker().byte_offset()?)?.rfind(['\n', '\r'])? + 1;
    let rest = text[start..].trim_start_matches([' ', '\t']);
    let indent = &text[start..text.len() - rest.len()];
    (matches!(error.kind(), ErrorKind::TabInBlockIndentation) && indent.contains('\t'))
        .then(|| format!("{}{}{rest}", &text[..start], indent.replace('\t', " ")))
}

/// Each backslash that begins an escape, with what follows it.
fn escapes(quoted: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut chars = quoted.char_indices();
    std::iter::from_fn(move || {
        let (at, _) = chars.find(|(_, c)| *c == '\\')?;
        chars.next();
        Some((at, &quoted[at + 1..]))
    })
}

/// Watches the events of a document for what our parser accepts and the kubelet does not.
#[derive(Default)]
pub(super) struct Strictness {
    /// For each open collection, the column of a block one.
    open: Vec<Option<usize>>,
    /// How far the text has been looked at.
    offset: usize,
    /// The last token was a scalar without quotes, which swallows the white space after it.
    after_plain: bool,
}

impl Strictness {
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn is_in_brackets(&self) -> bool {
        self.open.last() == Some(&None)
    }

    /// An error is an offset in `text` and a cause.
    pub fn check(&mut self, text: &str, event: &Event<'_>, span: &Span) -> Result<(), (usize, &'static str)> {
        let range = span.byte_range().unwrap_or(self.offset..self.offset);
        if range.start > self.offset {
            if !self.is_in_brackets() {
                self.check_tabs(text, range.start)?;
            }
            self.offset = range.start;
            self.after_plain = false;
        }
        let written = text.get(range.clone()).unwrap_or_default();
        let refuse = |cause| Err((range.start, cause));
        match event {
            Event::DocumentStart { version: Some(version), .. }
                if (version.major, version.minor) != (1, 1) =>
            {
                return refuse("a YAML version other than 1.1");
            }
            Event::SequenceStart { style, .. } | Event::MappingStart { style, .. } => {
                let block = *style == StructureStyle::Block && !self.is_in_brackets();
                self.open.push(block.then_some(span.start.col()));
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => _ = self.open.pop(),
            Event::Scalar { value, style: ScalarStyle::Plain { implicit: false, .. }, .. } => {
                if self.is_in_brackets() && (value.contains('?') || value.starts_with(':')) {
                    return refuse("between brackets, a value with ? or a leading : needs quotes");
                }
                self.offset = range.end;
                self.after_plain = true;
            }
            Event::Scalar { style: ScalarStyle::Plain { .. }, .. } => {}
            Event::Scalar { style, .. } => {
                let surrogate =
                    |hex: &str| u16::from_str_radix(hex, 16).is_ok_and(|unit| unit >> 11 == 0b11011);
                let json_only = |escaped: &str| {
                    escaped.starts_with('/')
                        || (escaped.starts_with('u') && escaped.get(1..5).is_some_and(surrogate))
                };
                if matches!(style, ScalarStyle::DoubleQuoted { .. })
                    && escapes(written).any(|(_, rest)| json_only(rest))
                {
                    return refuse(
                        "an escape that only JSON has (JSON after a byte order mark is read as YAML)",
                    );
                }
                self.offset = range.end;
                self.after_plain = false;
            }
            _ => {}
        }
        Ok(())
    }

    /// Refuses a tab that has only spaces and dashes before it on its line, even if nothing follows it.
    fn check_tabs(&self, text: &str, until: usize) -> Result<(), (usize, &'static str)> {
        let gap = text.get(self.offset..until).unwrap_or_default();
        let swallowed = if self.after_plain { gap.len() - gap.trim_start().len() } else { 0 };
        for (at, _) in gap.match_indices('\t') {
            let lead = text[..self.offset + at].bytes().rev().take_while(|byte| b" -".contains(byte)).count();
            let first_on_line =
                text[..self.offset + at - lead].chars().next_back().is_none_or(|c| "\n\r".contains(c));
            let deep_enough = self.open.last().copied().flatten().is_some_and(|column| lead > column);
            if first_on_line && !(at < swallowed && deep_enough) {
                return Err((self.offset + at, "a tab where only spaces may indent"));
            }
        }
        Ok(())
    }
}
