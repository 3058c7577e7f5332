//! The shape of a Pod, learnt once by watching what `k8s-openapi` asks of a deserializer.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

#[derive(Debug, Default, PartialEq)]
pub(super) enum Shape {
    #[default]
    Any,
    Bool,
    Int32,
    Int64,
    String,
    IntOrString,
    Quantity,
    Time,
    List(Box<Shape>),
    Map(Box<Shape>),
    Struct(&'static str, BTreeMap<&'static str, Shape>),
}

pub(super) static POD: LazyLock<Shape> = LazyLock::new(|| {
    let mut shape = Shape::Any;
    // The pod that comes out is of no use. A test holds that the probe reaches every field.
    let _ = k8s_openapi::api::core::v1::Pod::deserialize(Probe { shape: &mut shape, text: "" });
    shape
});

/// Notes in `shape` what it is asked for, and answers with a stand-in.
struct Probe<'a> {
    shape: &'a mut Shape,
    /// The string that the type being read will accept.
    text: &'static str,
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = Shape::IntOrString;
        visitor.visit_str(self.text)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = Shape::Bool;
        visitor.visit_bool(false)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = Shape::Int32;
        visitor.visit_i32(0)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = Shape::Int64;
        visitor.visit_i64(0)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = Shape::String;
        visitor.visit_str(self.text)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Error> {
        *self.shape = match name {
            "Quantity" => Shape::Quantity,
            "Time" => Shape::Time,
            _ => Shape::Any,
        };
        visitor.visit_newtype_struct(StrDeserializer::new("2000-01-01T00:00:00Z"))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut members = Members::new(&[""]);
        let value = visitor.visit_seq(&mut members);
        *self.shape = Shape::List(members.only());
        value
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut members = Members::new(&[""]);
        let value = visitor.visit_map(&mut members);
        *self.shape = Shape::Map(members.only());
        value
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut members = Members::new(fields);
        let value = visitor.visit_map(&mut members);
        *self.shape = Shape::Struct(name, members.shapes);
        value
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct
        enum identifier ignored_any
    }
}

/// Offers each name once. A list or a map has one nameless member.
struct Members {
    names: std::slice::Iter<'static, &'static str>,
    current: &'static str,
    shapes: BTreeMap<&'static str, Shape>,
}

impl Members {
    fn new(names: &'static [&'static str]) -> Self {
        Self { names: names.iter(), current: "", shapes: BTreeMap::new() }
    }

    fn only(mut self) -> Box<Shape> {
        Box::new(self.shapes.remove("").unwrap_or_default())
    }
}

impl<'de> MapAccess<'de> for Members {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        let Some(name) = self.names.next() else { return Ok(None) };
        self.current = name;
        seed.deserialize(StrDeserializer::new(name)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let text = if self.current == "kind" { "Pod" } else { "v1" };
        seed.deserialize(Probe { shape: self.shapes.entry(self.current).or_default(), text })
    }
}

impl<'de> SeqAccess<'de> for Members {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        self.names.next().map(|_| self.next_value_seed(seed)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_reaches_every_field_of_a_pod() {
        let mut shape = Shape::Any;
        k8s_openapi::api::core::v1::Pod::deserialize(Probe { shape: &mut shape, text: "" }).unwrap();
        let Shape::Struct("Pod", pod) = &shape else { panic!("{shape:?}") };
        let Shape::Struct("PodSpec", spec) = &pod["spec"] else { panic!("{pod:?}") };
        assert_eq!(spec["hostPID"], Shape::Bool);
        assert_eq!(spec["overhead"], Shape::Map(Box::new(Shape::Quantity)));
    }
}
