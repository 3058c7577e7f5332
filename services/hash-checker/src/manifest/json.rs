//! Strict JSON, read within bounds. As in the kubelet, and unlike in `serde_json`, a repeated key merges two
//! objects.

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::Error;
use super::budget::{MAX_DEPTH, Size};

/// Whether the kubelet reads these bytes as JSON. A byte order mark makes them YAML.
pub(super) fn opens_with_brace(bytes: &[u8]) -> bool {
    bytes.utf8_chunks().next().is_some_and(|chunk| chunk.valid().trim_start().starts_with('{'))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Value, Error> {
    let text = String::from_utf8_lossy(bytes);
    let mut reader = Reader::default();
    let mut parser = serde_json::Deserializer::from_str(&text);
    reader
        .deserialize(&mut parser)
        .and_then(|value| parser.end().map(|()| value))
        .map_err(|error| reader.exceeded.unwrap_or_else(|| Error::Json(error.to_string())))
}

#[derive(Default)]
struct Reader {
    size: Size,
    depth: usize,
    /// The bound that stopped the parser, which serde can only carry as text.
    exceeded: Option<Error>,
}

impl<'de> DeserializeSeed<'de> for &mut Reader {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        let within = if self.depth > MAX_DEPTH { Err(Error::TooDeep) } else { self.size.grow(Size::one(0)) };
        if let Err(error) = within {
            self.exceeded = Some(error);
            return Err(de::Error::custom("out of bounds"));
        }
        self.depth += 1;
        let value = parser.deserialize_any(&mut *self)?;
        self.depth -= 1;
        Ok(value)
    }
}

impl<'de> Visitor<'de> for &mut Reader {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = access.next_key()? {
            merge(&mut fields, key, access.next_value_seed(&mut *self)?);
        }
        Ok(fields.into())
    }
}

fn merge(fields: &mut Map<String, Value>, key: String, value: Value) {
    match (fields.entry(key).or_insert(Value::Null), value) {
        (Value::Object(first), Value::Object(second)) => {
            second.into_iter().for_each(|(key, value)| merge(first, key, value));
        }
        (slot, value) => *slot = value,
    }
}
