//! Wire types, subjects and names.
