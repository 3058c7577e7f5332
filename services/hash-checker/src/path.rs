//! The path of a field, written as in the API server's messages.
//!
//! `FieldPath`'s builders would quote a key such as `a.io/b`. Findings do not, and their paths must match those
//! in the API server's warnings.

use std::fmt;

/// Keys come from outside, and paths go into findings.
const MAX_KEY: usize = 120;

/// A path that costs nothing until it is printed.
#[derive(Clone, Copy)]
pub(crate) enum Path<'a> {
    Root,
    Field(&'a Path<'a>, &'a str),
    Item(&'a Path<'a>, usize),
}

impl<'a> Path<'a> {
    pub fn field(&'a self, name: &'a str) -> Self {
        Self::Field(self, name)
    }

    pub fn item(&'a self, at: usize) -> Self {
        Self::Item(self, at)
    }

    /// The name of the field that this is, or is an item of.
    pub fn last_field(&self) -> &str {
        match self {
            Self::Root => "",
            Self::Field(_, name) => name,
            Self::Item(list, _) => list.last_field(),
        }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Field(Self::Root, name) => write!(f, "{name:.MAX_KEY$}"),
            Self::Field(parent, name) => write!(f, "{parent}.{name:.MAX_KEY$}"),
            Self::Item(parent, at) => write!(f, "{parent}[{at}]"),
        }
    }
}
