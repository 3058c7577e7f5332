//! Output in which text from objects cannot drive a terminal, nor pass for a line of ours.

use std::{
    fmt::{Display, Write as _},
    io::{self, Write},
};

use comfy_table::{Table, presets::NOTHING};
use kubebus_protocol::Diff;
use serde::Serialize;

/// Control characters, and those that reorder or break a line.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with every active character written as JSON would escape it. So JSON stays the same JSON.
pub fn safe(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        match c {
            '\n' => safe.push_str("\\n"),
            _ if is_active(c) => _ = write!(safe, "\\u{:04x}", u32::from(c)),
            _ => safe.push(c),
        }
        safe
    })
}

/// Writes to standard output at once.
pub fn write(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush())
}

/// Writes a line that is not part of the result to standard error.
pub fn remark(line: impl Display) {
    _ = writeln!(io::stderr(), "{}", safe(&line.to_string()));
}

pub fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// A span of time in its largest fitting unit, as kubectl's AGE is.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// A line for each field of a diff.
pub fn fields(diff: &Diff) -> Vec<String> {
    let lines = diff.fields.iter().map(|field| match diff.before_unknown {
        true => format!("{}: ? -> {}", field.path, field.shown()[1]),
        false => field.to_string(),
    });
    lines.chain((diff.omitted > 0).then(|| format!("and {} more", diff.omitted))).collect()
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "wide")]
    Text,
    Json,
    Yaml,
}

impl Format {
    /// Prints a command's whole result.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> Page) -> io::Result<()> {
        match self {
            Self::Text => text(),
            Self::Json => Page::json(value)?,
            Self::Yaml => Page::yaml(value)?,
        }
        .print()
    }

    /// Prints one of a stream of results: a line of JSON, or a YAML document.
    pub fn print_one(self, value: &impl Serialize, text: impl FnOnce() -> Page) -> io::Result<()> {
        match self {
            Self::Text => text(),
            Self::Json => Page::json_line(value)?,
            Self::Yaml => Page(format!("---\n{}", Page::yaml(value)?.0)),
        }
        .print()
    }
}

/// Lines that are safe to print.
#[derive(Default)]
pub struct Page(String);

impl Page {
    /// An indented JSON document.
    pub fn json(value: &impl Serialize) -> io::Result<Self> {
        let mut page = Self::default();
        serde_json::to_string_pretty(value)?.lines().for_each(|line| page.line(line));
        Ok(page)
    }

    /// A YAML document. One that would have an active character is written as JSON, which is YAML too, since an
    /// escape means something only in some styles of YAML.
    pub fn yaml(value: &impl Serialize) -> io::Result<Self> {
        let text = serde_saphyr::to_string(&serde_json::to_value(value)?).map_err(io::Error::other)?;
        if text.contains(|c| c != '\n' && is_active(c)) { Self::json(value) } else { Ok(Self(text)) }
    }

    /// JSON on one line, for a stream of values.
    pub fn json_line(value: &impl Serialize) -> io::Result<Self> {
        Ok(Self(safe(&serde_json::to_string(value)?) + "\n"))
    }

    pub fn line(&mut self, line: impl Display) {
        self.0 += safe(&line.to_string()).trim_end_matches(' ');
        self.0.push('\n');
    }

    /// Begins a new paragraph, unless the page is empty.
    pub fn gap(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }

    /// A paragraph of aligned columns, unless there are no rows. An empty cell is a dash.
    pub fn table<const N: usize>(&mut self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let cell = |text: String| if text.is_empty() { "-".into() } else { safe(&text) };
        let mut table = Table::new();
        table.load_style(NOTHING).set_header(header).add_rows(rows.into_iter().map(|row| row.map(cell)));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        if !table.is_empty() {
            self.gap();
            table.lines().for_each(|line| self.line(line));
        }
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn print(&self) -> io::Result<()> {
        write(self.text().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const HOSTILE: &str = "a\x1b[2J\u{9b}31m\x7f\r\nb\u{202e}é";

    #[test]
    fn text_from_objects_is_printed_as_text() {
        let mut page = Page::default();
        page.line(HOSTILE);
        assert_eq!(page.text(), "a\\u001b[2J\\u009b31m\\u007f\\u000d\\nb\\u202eé\n");
        page.table(["A", "B"], [[HOSTILE.into(), String::new()]]);
        assert_eq!(page.text().lines().count(), 4);
        assert!(!page.text().chars().any(|c| c != '\n' && is_active(c)));
    }

    #[test]
    fn yaml_has_no_active_characters_and_reads_back_the_same() {
        for text in
            [HOSTILE, "a\u{202e}b", "two\n  lines \n\n", "no", "010", "", "a: b #c", &"long text ".repeat(30)]
        {
            let page = Page::yaml(&json!({"k": [text]})).unwrap();
            assert!(!page.text().chars().any(|c| c != '\n' && is_active(c)));
            assert_eq!(serde_saphyr::from_str::<Value>(page.text()).unwrap(), json!({"k": [text]}));
        }
    }

    #[test]
    fn json_has_no_active_characters_and_reads_back_the_same() {
        let value = json!({HOSTILE: [HOSTILE, "ends in \\"]});
        for page in [Page::json(&value).unwrap(), Page::json_line(&value).unwrap()] {
            assert!(!page.text().chars().any(|c| c != '\n' && is_active(c)));
            assert_eq!(serde_json::from_str::<Value>(page.text()).unwrap(), value);
        }
    }
}
