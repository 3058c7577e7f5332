//! A bounded memory of what happened lately.

use std::{hash::Hash, time::Duration};

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A set whose entries expire. When it is full, the entry that was used longest ago makes room.
pub struct Recent<K> {
    entries: Mutex<LruCache<K, Instant>>,
    kept_for: Duration,
}

impl<K: Eq + Hash> Recent<K> {
    /// An empty set of at most `capacity` entries.
    pub fn new(capacity: usize, kept_for: Duration) -> Self {
        Self { entries: Mutex::new(LruCache::new(capacity)), kept_for }
    }

    /// Whether `key` was inserted, and has not expired.
    pub fn contains(&self, key: &K) -> bool {
        self.entries.lock().get(key).is_some_and(|at| at.elapsed() < self.kept_for)
    }

    /// Forgets `key`.
    pub fn remove(&self, key: &K) {
        self.entries.lock().remove(key);
    }

    /// Remembers `key` from now on, and says whether it is new.
    pub fn insert(&self, key: K) -> bool {
        self.entries.lock().insert(key, Instant::now()).is_none_or(|at| at.elapsed() >= self.kept_for)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_entry_goes_when_it_expires_or_is_the_least_used_of_too_many() {
        let recent = Recent::new(2, Duration::from_secs(1));
        assert_eq!(["a", "b", "a", "c"].map(|key| recent.insert(key)), [true, true, false, true]);
        assert_eq!(["a", "b", "c"].map(|key| recent.contains(&key)), [true, false, true]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(!recent.contains(&"a") && recent.insert("c"));
    }
}
