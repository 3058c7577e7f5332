//! The path of a field within an object.

use derive_more::{Display, From};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A path such as `status.conditions[type=Ready].status`, `spec.args[0]` or `metadata.labels["a.io/b"]`.
/// The default is the whole object.
///
/// Paths are stored in audit records and sent between replicas as text. Only this type knows how that
/// text is put together, so build and compare paths with its methods.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Display, From, Serialize, Deserialize)]
pub struct FieldPath(String);

impl FieldPath {
    /// The entry `name` of the map at this path.
    pub fn field(&self, name: &str) -> Self {
        let plain = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        Self(match (plain, self.as_str()) {
            (true, "") => name.into(),
            (true, _) => format!("{self}.{name}"),
            (false, _) => format!("{self}[{}]", Value::from(name)),
        })
    }

    /// An item of the list at this path, by its position, or `*` for all.
    pub fn index(&self, position: impl std::fmt::Display) -> Self {
        Self(format!("{self}[{position}]"))
    }

    /// The item of the list at this path whose field `key` is `value`.
    pub fn item(&self, key: &str, value: &str) -> Self {
        Self(format!("{self}[{key}={value}]"))
    }

    /// Whether this is the field `outer`, or lies within it.
    pub fn is_within(&self, outer: &Self) -> bool {
        self.0.strip_prefix(&outer.0).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }

    /// Whether this is an item of the list at `list`, or lies within one.
    pub fn is_in_list(&self, list: &Self) -> bool {
        self.0.strip_prefix(&list.0).is_some_and(|rest| rest.starts_with('[') && !rest.starts_with("[\""))
    }

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec;

    #[test]
    fn a_path_lies_within_its_parents_and_not_within_a_shorter_name() {
        let list = FieldPath::default().field("a").field("b");
        let inner = list.item("type", "c").field("d.io/e");
        assert_eq!(inner.as_str(), r#"a.b[type=c]["d.io/e"]"#);
        assert!(inner.is_within(&list) && list.is_within(&list) && !list.is_within(&inner));
        assert!(!FieldPath::default().field("a").field("bc").is_within(&list));
        assert!(inner.is_in_list(&list) && !list.field("x.y").is_in_list(&list));
    }

    #[test]
    fn a_path_is_sent_as_its_text() {
        assert_eq!(codec::encode(&FieldPath::default().field("a")).unwrap(), codec::encode(&"a").unwrap());
    }
}
