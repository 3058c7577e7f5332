//! Decoding by the Pod schema: wrong types fail, and unknown fields and plain zero values vanish.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::schema::{POD, Shape};
use super::{Error, quantity};
use crate::path::Path;

const MAX_UNKNOWN: usize = 50;

/// The scalar fields in which a zero differs from no value. The published schema does not mark them.
const OPTIONAL: &[&str] = &[
    "activeDeadlineSeconds",
    "allowPrivilegeEscalation",
    "automountServiceAccountToken",
    "defaultMode",
    "enableServiceLinks",
    "fsGroup",
    "hostProcess",
    "hostUsers",
    "lun",
    "minDomains",
    "mode",
    "optional",
    "priority",
    "privileged",
    "readOnlyRootFilesystem",
    "runAsGroup",
    "runAsNonRoot",
    "runAsUser",
    "setHostnameAsFQDN",
    "shareProcessNamespace",
    "terminationGracePeriodSeconds",
    "tolerationSeconds",
];
/// The same, by type and field, where other types have a field of that name in which it does not.
const OPTIONAL_IN: &[(&str, &str)] = &[("PodDNSConfigOption", "value"), ("AzureDiskVolumeSource", "fsType")];

/// What becomes of quantities.
#[derive(Clone, Copy)]
pub(super) enum Quantities {
    AsWritten,
    /// One spelling for each value, for hashing and comparing.
    ByValue,
}

pub(super) struct Cleaned {
    pub pod: Value,
    /// The paths of the first fields that were dropped as unknown.
    pub unknown: Vec<String>,
}

/// Cleans `pod`, calling `complete` on each struct in it, innermost first, with the name of its type.
pub(super) fn clean(
    pod: &Value,
    quantities: Quantities,
    complete: fn(&str, &mut Map<String, Value>),
) -> Result<Cleaned, Error> {
    let mut cleaner = Cleaner { quantities, complete, unknown: Vec::new() };
    let pod = cleaner.value(pod, &POD, &Path::Root)?;
    Ok(Cleaned { pod, unknown: cleaner.unknown })
}

struct Cleaner {
    quantities: Quantities,
    complete: fn(&str, &mut Map<String, Value>),
    unknown: Vec<String>,
}

impl Cleaner {
    fn value(&mut self, value: &Value, shape: &Shape, path: &Path<'_>) -> Result<Value, Error> {
        let int32 = value.as_i64().is_some_and(|number| i32::try_from(number).is_ok());
        Ok(match (shape, value) {
            (Shape::Any, _) | (Shape::Bool, Value::Bool(_)) => value.clone(),
            (Shape::String | Shape::IntOrString, Value::String(_)) => value.clone(),
            (Shape::Int32 | Shape::IntOrString, _) if int32 => value.clone(),
            (Shape::Int64, _) if value.is_i64() => value.clone(),
            (Shape::Time, Value::String(text)) if text.parse::<jiff::Timestamp>().is_ok() => value.clone(),
            (Shape::Quantity, _) => self.quantity(value, quantity::nanos, path)?,
            (Shape::List(shape), Value::Array(items)) => {
                let items = items.iter().enumerate();
                items.map(|(at, item)| self.value(item, shape, &path.item(at))).collect::<Result<_, _>>()?
            }
            (Shape::Map(shape), Value::Object(entries)) => self.map(entries, shape, path)?,
            (Shape::Struct(name, shapes), Value::Object(fields)) => {
                self.fields(name, shapes, fields, path)?
            }
            // Null as an item of a list or a map is its type's zero value.
            (Shape::Struct(name, shapes), Value::Null) => self.fields(name, shapes, &Map::new(), path)?,
            (Shape::String, Value::Null) => "".into(),
            (Shape::Int32 | Shape::Int64, Value::Null) => 0.into(),
            _ => return Err(mismatch(shape, value, path)),
        })
    }

    fn map(&mut self, entries: &Map<String, Value>, shape: &Shape, path: &Path<'_>) -> Result<Value, Error> {
        let entries = entries.iter().map(|(key, value)| {
            let value = match shape {
                Shape::Quantity => self.quantity(value, quantity::resource_nanos, &path.field(key)),
                _ => self.value(value, shape, &path.field(key)),
            };
            Ok((key.clone(), value?))
        });
        entries.collect()
    }

    fn fields(
        &mut self,
        name: &str,
        shapes: &BTreeMap<String, Shape>,
        fields: &Map<String, Value>,
        path: &Path<'_>,
    ) -> Result<Value, Error> {
        let mut kept = Map::new();
        for (field, value) in fields {
            let path = path.field(field);
            match shapes.get(field) {
                None if self.unknown.len() < MAX_UNKNOWN => self.unknown.push(path.to_string()),
                Some(shape) if !value.is_null() => {
                    let value = self.value(value, shape, &path)?;
                    let optional =
                        || OPTIONAL.contains(&field.as_str()) || OPTIONAL_IN.contains(&(name, field));
                    if !is_zero(&value, shape) || optional() {
                        kept.insert(field.clone(), value);
                    }
                }
                _ => {}
            }
        }
        (self.complete)(name, &mut kept);
        Ok(kept.into())
    }

    fn quantity(
        &self,
        value: &Value,
        nanos: fn(&str) -> Option<i128>,
        path: &Path<'_>,
    ) -> Result<Value, Error> {
        let text = match value {
            Value::Null => "0".to_owned(),
            Value::Number(number) => number.to_string(),
            Value::String(text) => text.trim().to_owned(),
            _ => String::new(),
        };
        let nanos = nanos(&text).ok_or_else(|| mismatch(&Shape::Quantity, value, path))?;
        Ok(match self.quantities {
            Quantities::AsWritten => text.into(),
            Quantities::ByValue => format!("{nanos}n").into(),
        })
    }
}

fn is_zero(value: &Value, shape: &Shape) -> bool {
    match (shape, value) {
        (Shape::Bool, _) => value == false,
        (Shape::Int32 | Shape::Int64, _) => value == 0,
        (Shape::String, _) => value == "",
        (Shape::List(_), Value::Array(items)) => items.is_empty(),
        (Shape::Map(_), Value::Object(entries)) => entries.is_empty(),
        _ => false,
    }
}

fn mismatch(shape: &Shape, value: &Value, path: &Path<'_>) -> Error {
    let wanted = match shape {
        Shape::Int32 | Shape::Int64 if value.is_string() => "an integer, without quotes",
        Shape::Int32 | Shape::Int64 if value.is_f64() => "an integer, without a decimal point",
        Shape::Bool => "true or false",
        Shape::Int32 => "a 32-bit integer",
        Shape::Int64 => "a 64-bit integer",
        Shape::String if value.is_number() || value.is_boolean() => "a string (put it in quotes)",
        Shape::String => "a string",
        Shape::IntOrString => "an integer or a string",
        Shape::Quantity => "a quantity such as 100m or 64Mi",
        Shape::Time => "an RFC 3339 time",
        Shape::List(_) => "a list",
        Shape::Any | Shape::Map(_) | Shape::Struct(..) => "a mapping",
    };
    Error::invalid(path, format!("must be {wanted}"))
}
