//! The first document of a YAML file, read as the kubelet reads it and within bounds.
//!
//! This builds values from the parser's events. `serde_saphyr`'s own reader merges keys and reads scalars in
//! other ways than the kubelet, which would change hashes, and its errors quote the file.

use std::collections::HashMap;

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::budget::{MAX_DEPTH, Size};
use super::dialect::{self, Strictness};
use super::text::{self, Text};
use super::{Error, scalar};

/// The kubelet reads whole blocks of this size, so a bad byte just after the first document breaks the file,
/// and one further on does not.
const BLOCK: usize = 512;
/// Each respelling means parsing the text again. This bounds the bytes parsed.
const MAX_REREAD: usize = 2 << 20;

pub(super) struct Document {
    pub value: Value,
    /// Something other than comments and empty documents follows.
    pub extra_documents: bool,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Document, Error> {
    let Text { mut valid, fault } = text::decode(bytes);
    let mut reread = 0;
    loop {
        let mut reader = Reader::new(&valid);
        let value = reader.first_document();
        reread += valid.len();
        if let Some(respelt) = reader.respelt.take().filter(|_| reread < MAX_REREAD) {
            valid = respelt;
            continue;
        }
        let read = (reader.strictness.offset() + "\n---".len()).next_multiple_of(BLOCK);
        if let Some(fault) = fault.filter(|_| value.is_err() || valid.len() <= read) {
            return Err(invalid_at(&valid, valid.len(), fault));
        }
        let value = value.map_err(|error| with_hint(error, &valid));
        return Ok(Document { value: value?, extra_documents: fault.is_some() || reader.has_more() });
    }
}

/// Text copied from a web page often has no-break spaces, which look right in an editor.
fn with_hint(error: Error, text: &str) -> Error {
    let suspect =
        |line: &str| line.contains(":\u{a0}") || line.trim_start_matches([' ', '-']).starts_with('\u{a0}');
    match (error, text.lines().position(suspect)) {
        (Error::Yaml { line, cause }, Some(at)) => {
            Error::Yaml { line, cause: format!("{cause}; line {} has a no-break space", at + 1) }
        }
        (error, _) => error,
    }
}

fn invalid_at(text: &str, offset: usize, cause: &str) -> Error {
    let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    Error::Yaml { line, cause: cause.into() }
}

#[derive(Clone)]
struct Node {
    value: Value,
    size: Size,
    height: usize,
}

impl Node {
    fn adopt(&mut self, child: Self) -> Result<Value, Error> {
        self.size.grow(child.size)?;
        self.height = self.height.max(child.height + 1);
        Ok(child.value)
    }
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    /// The document so far, with aliases expanded.
    size: Size,
    /// The part of `size.values` that came from aliases.
    aliased: usize,
    /// The copies in `anchors`.
    anchored: Size,
    line: usize,
    strictness: Strictness,
    /// After an error, the same text in a spelling that our parser accepts.
    respelt: Option<String>,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        options.bom_inside_document_as_content = true;
        options.block_scalar_eof_without_line_feed = true;
        options.block_scalar_indent_at_least_one = true;
        Self {
            text,
            parser: Parser::new_from_str_with_options(text, options),
            anchors: HashMap::new(),
            size: Size::default(),
            aliased: 0,
            anchored: Size::default(),
            line: 1,
            strictness: Strictness::default(),
            respelt: None,
        }
    }

    fn first_document(&mut self) -> Result<Value, Error> {
        loop {
            match self.next()? {
                Event::StreamStart { .. } | Event::DocumentStart { .. } => {}
                Event::StreamEnd { .. } => return Ok(Value::Null),
                event => {
                    let value = self.node(event, 0)?.value;
                    // A mistake in the first key reads as one long string, and the error comes after it.
                    if value.is_string() {
                        self.next()?;
                    }
                    return Ok(value);
                }
            }
        }
    }

    fn has_more(&mut self) -> bool {
        self.parser.any(|next| match next {
            Ok((Event::Scalar { value, .. }, _)) => !matches!(&*value, "" | "~"),
            Ok((event, _)) => event.is_node(),
            Err(_) => true,
        })
    }

    fn next(&mut self) -> Result<Event<'a>, Error> {
        let (event, span) = match self.parser.next() {
            Some(Ok(next)) => next,
            Some(Err(error)) => {
                let untabbed = || dialect::untab(self.text, &error).filter(|_| self.in_brackets(&error));
                self.respelt = dialect::respell(self.text, &error).or_else(untabbed);
                return Err(syntax(&error));
            }
            None => return Err(self.invalid("an unexpected end")),
        };
        self.line = span.start.line();
        self.strictness
            .check(self.text, &event, &span)
            .map_err(|(at, cause)| invalid_at(self.text, at, cause))?;
        Ok(event)
    }

    /// Whether an error lies between brackets. The scanner runs ahead of the events, by up to a line.
    fn in_brackets(&self, error: &ScanError) -> bool {
        let ahead = self.text.get(self.strictness.offset()..error.marker().byte_offset().unwrap_or(0));
        let count = |brackets: [char; 2]| ahead.unwrap_or_default().matches(brackets).count();
        self.strictness.is_in_brackets() || count(['[', '{']) > count([']', '}'])
    }

    fn invalid(&self, cause: &str) -> Error {
        Error::Yaml { line: self.line, cause: cause.into() }
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<Node, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        if let Some(anchor) = event.alias_id() {
            return self.alias(anchor, depth);
        }
        let size = Size::one(event.scalar().map_or(0, |(text, _)| text.len()));
        self.size.grow(size)?;
        let mut node = Node { value: Value::Null, size, height: 0 };
        node.value = match &event {
            Event::Scalar { value, style, tag, .. } => {
                resolve(value, *style, tag.as_deref()).map_err(|cause| self.invalid(cause))?
            }
            Event::SequenceStart { .. } => self.sequence(&mut node, depth + 1)?,
            Event::MappingStart { .. } => self.mapping(&mut node, depth + 1)?,
            _ => return Err(self.invalid("no value where one belongs")),
        };
        if let Some(anchor) = event.anchor_id() {
            self.anchored.grow(node.size)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Node, Error> {
        let Some(node) = self.anchors.get(&anchor) else {
            return Err(self.invalid("an alias inside its own anchor"));
        };
        if depth + node.height > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        self.size.grow(node.size).map_err(|_| Error::AliasExpansion)?;
        self.aliased += node.size.values;
        // The kubelet's own limit: beyond 1,000 values, aliases may supply at most 99 %.
        if self.size.values > 1000 && self.aliased * 100 > self.size.values * 99 {
            return Err(Error::AliasExpansion);
        }
        Ok(node.clone())
    }

    fn sequence(&mut self, parent: &mut Node, depth: usize) -> Result<Value, Error> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(parent.adopt(self.node(event, depth)?)?),
            }
        }
    }

    fn mapping(&mut self, parent: &mut Node, depth: usize) -> Result<Value, Error> {
        let mut fields = Map::new();
        loop {
            let event = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(fields.into());
            }
            let merges = is_merge_key(&event);
            let key = match parent.adopt(self.node(event, depth)?)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(self.invalid("a key that is null, a list or a mapping")),
            };
            let event = self.next()?;
            let value = parent.adopt(self.node(event, depth)?)?;
            if merges {
                self.merge(&mut fields, value)?;
            } else {
                fields.insert(key, value);
            }
        }
    }

    /// Unlike in the YAML specification, `<<` replaces keys that stand before it.
    fn merge(&self, fields: &mut Map<String, Value>, value: Value) -> Result<(), Error> {
        let sources = if let Value::Array(sources) = value { sources } else { vec![value] };
        for source in sources.into_iter().rev() {
            let Value::Object(source) = source else { return Err(self.invalid("`<<` without a mapping")) };
            fields.extend(source);
        }
        Ok(())
    }
}

fn standard_name(tag: &Tag) -> Option<String> {
    tag.suffix_in_namespace("tag:yaml.org,2002:").map(String::from)
}

fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, &'static str> {
    match tag {
        Some(tag) => scalar::tagged(&standard_name(tag).unwrap_or_default(), text),
        None if matches!(style, ScalarStyle::Plain { .. }) => scalar::plain(text),
        None => Ok(text.into()),
    }
}

fn is_merge_key(event: &Event<'_>) -> bool {
    match (event.scalar(), event.tag()) {
        (Some(("<<", style)), None) => matches!(style, ScalarStyle::Plain { .. }),
        (Some(("<<", _)), Some(tag)) => standard_name(tag).as_deref() == Some("merge"),
        _ => false,
    }
}

fn syntax(error: &ScanError) -> Error {
    let cause = match error.kind() {
        ErrorKind::RecursionLimitExceeded => return Error::TooDeep,
        // The parser's own message would quote the file.
        ErrorKind::UnexpectedCharacter { .. } => {
            "a character that cannot start a value, such as ` @ or %".into()
        }
        _ => error.info(),
    };
    Error::Yaml { line: error.marker().line(), cause }
}
