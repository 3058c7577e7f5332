//! Each replica's copy of the feeds.
//!
//! A [`Store`] is read by passes. Its objects and indexes are in a [`table`], which the [`updater`] keeps in
//! step with the feed. The [`Registry`] has all the caches of one replica, each as an [`AnyCache`].

mod any;
mod feed_set;
mod registry;
mod standalone;
mod store;
mod table;
mod updater;

pub(crate) use any::{AnyCache, Cached};
pub use feed_set::FeedSet;
pub(crate) use feed_set::UNUSED_FOR;
pub(crate) use registry::Registry;
pub use standalone::StandaloneStore;
pub use store::Store;
pub(crate) use store::{Correction, View};
pub(crate) use table::Shape;
pub use updater::Data;
pub(crate) use updater::decoded;
