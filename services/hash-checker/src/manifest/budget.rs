//! The bounds on what one file may become in memory.

use super::Error;

/// Nesting, counted after aliases are expanded. The deepest field of a Pod is at about 12.
pub(super) const MAX_DEPTH: usize = 100;
/// Keys, scalars and collections. The manifest of an API server has about 250.
pub(super) const MAX_VALUES: usize = 100_000;
/// Above the largest file, so only anchors and aliases can reach it.
const MAX_TEXT: usize = 32 << 20;

/// How much a value, or all that was read so far, holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub values: usize,
    pub text: usize,
}

impl Size {
    /// One value with `text` bytes of its own.
    pub fn one(text: usize) -> Self {
        Self { values: 1, text }
    }

    /// Adds `more`, and fails once the sum is out of bounds.
    pub fn grow(&mut self, more: Self) -> Result<(), Error> {
        self.values += more.values;
        self.text += more.text;
        if self.values > MAX_VALUES || self.text > MAX_TEXT { Err(Error::TooManyValues) } else { Ok(()) }
    }
}
