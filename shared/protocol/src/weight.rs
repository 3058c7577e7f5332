//! What a message would take in memory once decoded, found without decoding it.
//!
//! One byte of MessagePack can be an empty value, which takes 32 as part of a tree, and a map with one
//! entry takes over 600. So a limit on bytes alone does not bound a reader's memory.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::codec;

/// The most that a request may weigh. The largest CRDs, 1.5 MB of schema, weigh about a third of it.
pub const MAX_WEIGHT: usize = 64 << 20;

const VALUE: usize = 32;
/// A map is stored in nodes, each with room for eleven entries and at least about half full.
const NODE: usize = 640;
const ENTRIES_IN_NODE: usize = 6;

/// An estimate of the bytes that a message takes as a JSON tree.
pub fn of(message: &[u8]) -> Result<usize, codec::Error> {
    codec::decode(message).map(|Weight(bytes)| bytes)
}

struct Weight(usize);

impl<'de> Deserialize<'de> for Weight {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Scale).map(|held| Self(VALUE + held))
    }
}

/// Gives what a value holds outside itself.
struct Scale;

impl<'de> Visitor<'de> for Scale {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_bool<E>(self, _: bool) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_i64<E>(self, _: i64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_u64<E>(self, _: u64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_f64<E>(self, _: f64) -> Result<usize, E> {
        Ok(0)
    }

    fn visit_str<E>(self, text: &str) -> Result<usize, E> {
        Ok(text.len())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<usize, E> {
        Ok(bytes.len())
    }

    /// An extension type, which an unknown field may hold.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<usize, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<usize, A::Error> {
        let mut total = 0;
        while let Some(Weight(item)) = items.next_element()? {
            total += item;
        }
        Ok(total)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<usize, A::Error> {
        let mut total = 0;
        let mut count = 0_usize;
        while let Some((Weight(key), Weight(value))) = entries.next_entry()? {
            total += key + value - 2 * VALUE;
            count += 1;
        }
        Ok(total + count.div_ceil(ENTRIES_IN_NODE) * NODE)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn weigh(value: &Value) -> usize {
        of(&codec::encode(value).unwrap()).unwrap()
    }

    #[test]
    fn text_weighs_its_length_and_structure_far_more() {
        assert_eq!(weigh(&json!("x".repeat(3 << 20))), (3 << 20) + VALUE);
        assert_eq!(weigh(&json!([null, true, -1, 0.5])), 5 * VALUE);
        assert_eq!(weigh(&json!({"a": "bc"})), VALUE + NODE + 3);
        assert!(weigh(&json!(vec![json!({"": 0}); 100_000])) > MAX_WEIGHT, "from 300 kB");
    }

    #[test]
    fn a_schema_as_large_as_etcd_stores_is_well_within_the_limit() {
        let property = json!({"description": "d".repeat(20), "type": "string"});
        let schema = Value::Object((0..23_000).map(|n| (format!("field{n}"), property.clone())).collect());
        assert!(schema.to_string().len() > 1_500_000);
        assert!((MAX_WEIGHT / 4..MAX_WEIGHT * 2 / 5).contains(&weigh(&schema)));
    }

    #[test]
    fn an_extension_type_is_weighed_like_any_other() {
        assert!(of(&[0xd4, 1, 2]).is_ok());
    }
}
