//! An object's JSON, rewritten as MessagePack in one pass, with no tree in between.
//!
//! Fields are sorted by name. So an object has the same bytes whether it was listed or watched, and a listing
//! can tell which objects the stream already has.

use std::{fmt, ops::Range};

use kubebus_protocol::secret::COPIES;
use rmp::encode;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// What is changed on the way, beside the removal of `managedFields`.
#[derive(Clone, Copy)]
pub(crate) struct Edits<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    /// Whether to remove the annotations in which tools keep a copy of the object.
    pub without_copies: bool,
}

/// An object in MessagePack.
pub(crate) struct Packed {
    pub whole: Vec<u8>,
    /// Its `metadata` alone, which is quicker to read. It is empty if there is none.
    pub metadata: Vec<u8>,
}

pub(crate) fn pack(json: &str, edits: Edits<'_>) -> serde_json::Result<Packed> {
    let mut packer = Packer {
        edits,
        out: Vec::with_capacity(json.len()),
        metadata: Vec::new(),
        fields: Vec::new(),
        scratch: Vec::new(),
    };
    let reader = &mut serde_json::Deserializer::from_str(json);
    de::Deserializer::deserialize_map(reader, Next { packer: &mut packer, place: Place::Root })?;
    packer.out.shrink_to_fit();
    Ok(Packed { whole: packer.out, metadata: packer.metadata })
}

struct Packer<'a> {
    edits: Edits<'a>,
    out: Vec<u8>,
    metadata: Vec<u8>,
    /// The fields of every map that is open, innermost last.
    fields: Vec<Field>,
    scratch: Vec<u8>,
}

/// Where a field is in the output.
struct Field {
    /// The text of its name.
    name: Range<usize>,
    /// Its encoded name and value.
    whole: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    Metadata,
    Annotations,
    Elsewhere,
}

impl Packer<'_> {
    /// The place of a field's value, or `None` if the field is left out.
    fn place_of(&self, name: &[u8], within: Place) -> Option<Place> {
        match (within, name) {
            (Place::Root, b"metadata") => Some(Place::Metadata),
            (Place::Metadata, b"managedFields") => None,
            (Place::Metadata, b"annotations") if self.edits.without_copies => Some(Place::Annotations),
            (Place::Annotations, _) if COPIES.iter().any(|copy| copy.as_bytes() == name) => None,
            _ => Some(Place::Elsewhere),
        }
    }

    /// Gives where the text is.
    fn write_text<E: de::Error>(&mut self, text: &str) -> Result<Range<usize>, E> {
        encode::write_str(&mut self.out, text).map_err(E::custom)?;
        Ok(self.out.len() - text.len()..self.out.len())
    }

    fn add_field<E: de::Error>(&mut self, name: &str, value: &str) -> Result<(), E> {
        let start = self.out.len();
        let name = self.write_text(name)?;
        self.write_text(value)?;
        self.fields.push(Field { name, whole: start..self.out.len() });
        Ok(())
    }

    /// Makes a map of the output from `start` on, which has the fields from `first` on.
    fn close_map<E: de::Error>(&mut self, start: usize, first: usize) -> Result<(), E> {
        let Self { out, fields, scratch, .. } = self;
        let name = |field: &Field| &out[field.name.clone()];
        let own = &mut fields[first..];
        own.sort_by_key(name);
        // Of two fields with one name, the later counts.
        let kept = || own.chunk_by(|a, b| name(a) == name(b)).filter_map(<[Field]>::last);
        scratch.clear();
        encode::write_map_len(scratch, kept().count() as u32).map_err(E::custom)?;
        kept().for_each(|field| scratch.extend_from_slice(&out[field.whole.clone()]));
        out.truncate(start);
        out.extend_from_slice(scratch);
        fields.truncate(first);
        Ok(())
    }
}

/// Writes the next value, and gives where its text is if it is a string.
struct Next<'p, 'a> {
    packer: &'p mut Packer<'a>,
    place: Place,
}

impl<'de> DeserializeSeed<'de> for Next<'_, '_> {
    type Value = Range<usize>;

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<Self::Value, D::Error> {
        reader.deserialize_any(self)
    }
}

fn no_text<T, E: de::Error>(written: Result<T, impl fmt::Display>) -> Result<Range<usize>, E> {
    written.map(|_| 0..0).map_err(E::custom)
}

impl<'de> Visitor<'de> for Next<'_, '_> {
    type Value = Range<usize>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        no_text(encode::write_nil(&mut self.packer.out))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        no_text(encode::write_bool(&mut self.packer.out, value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        no_text(encode::write_uint(&mut self.packer.out, value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        no_text(encode::write_sint(&mut self.packer.out, value))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        no_text(encode::write_f64(&mut self.packer.out, value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        self.packer.write_text(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let packer = self.packer;
        let start = packer.out.len();
        let mut count = 0;
        while items.next_element_seed(Next { packer, place: Place::Elsewhere })?.is_some() {
            count += 1;
        }
        // The length comes first, and is only known now.
        let end = packer.out.len();
        let written = encode::write_array_len(&mut packer.out, count);
        let header = packer.out.len() - end;
        packer.out[start..].rotate_right(header);
        no_text(written)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Self { packer, place } = self;
        let (start, first) = (packer.out.len(), packer.fields.len());
        let mut field_start = start;
        while let Some(name) = map.next_key_seed(Next { packer, place: Place::Elsewhere })? {
            if let Some(place) = packer.place_of(&packer.out[name.clone()], place) {
                map.next_value_seed(Next { packer, place })?;
                packer.fields.push(Field { name, whole: field_start..packer.out.len() });
            } else {
                map.next_value::<IgnoredAny>()?;
            }
            field_start = packer.out.len();
        }
        if place == Place::Root {
            packer.add_field("apiVersion", packer.edits.api_version)?;
            packer.add_field("kind", packer.edits.kind)?;
        }
        packer.close_map(start, first)?;
        if place == Place::Metadata {
            packer.metadata = packer.out[start..].to_vec();
        }
        Ok(0..0)
    }
}

#[cfg(test)]
mod tests {
    use kubebus_protocol::codec;
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::Value;

    use super::*;

    /// JSON text whose fields are in any order, and may repeat.
    fn object(value: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
        let names = vec!["metadata", "managedFields", "annotations", "kind", COPIES[0], "", r"\u006bind"];
        let name = prop_oneof![prop::sample::select(names).prop_map(String::from), "[a-cé]{1,3}"];
        prop::collection::vec((name, value), 0..24).prop_map(|fields| {
            let fields = Vec::from_iter(fields.iter().map(|(name, value)| format!(r#""{name}": {value}"#)));
            format!("{{{}}}", fields.join(", "))
        })
    }

    fn value() -> impl Strategy<Value = String> {
        let leaf = prop_oneof![
            any::<Option<bool>>().prop_map(Value::from),
            (any::<i64>(), 0..64).prop_map(|(number, shift)| Value::from(number >> shift)),
            any::<u64>().prop_map(Value::from),
            any::<f32>().prop_map(Value::from),
            "(?s).{0,70}".prop_map(Value::from),
        ];
        leaf.prop_map(|leaf| leaf.to_string()).prop_recursive(3, 400, 8, |inner| {
            let list = prop::collection::vec(inner.clone(), 0..20);
            prop_oneof![list.prop_map(|items| format!("[{}]", items.join(","))), object(inner)]
        })
    }

    fn remove(from: &mut Value, pointer: &str, name: &str) {
        from.pointer_mut(pointer).and_then(Value::as_object_mut).map(|fields| fields.remove(name));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_bytes_are_those_of_the_edited_tree(
            rest in object(value()), metadata in object(value()), annotations in object(value()), without_copies: bool,
        ) {
            let with = |object: &str, name: &str, value: &str| {
                let comma = if object == "{}" { "" } else { "," };
                format!(r#"{}{comma} "{name}": {value}}}"#, &object[..object.len() - 1])
            };
            let json = with(&rest, "metadata", &with(&metadata, "annotations", &annotations));
            let mut tree: Value = serde_json::from_str(&json).unwrap();
            tree["apiVersion"] = "g/v1".into();
            tree["kind"] = "Thing".into();
            remove(&mut tree, "/metadata", "managedFields");
            for copy in COPIES.iter().filter(|_| without_copies) {
                remove(&mut tree, "/metadata/annotations", copy);
            }
            let packed = pack(&json, Edits { api_version: "g/v1", kind: "Thing", without_copies }).unwrap();
            prop_assert_eq!(packed.whole, codec::encode(&tree).unwrap());
            prop_assert_eq!(packed.metadata, codec::encode(&tree["metadata"]).unwrap());
        }
    }
}
