//! Whether a process's memory is flat.

/// What allocators and caches may add without there being a leak.
const TOLERANCE: f64 = 0.1;
const TOLERANCE_BYTES: f64 = 2e6;

/// One process's median resident memory in the second and the last quarter of a run. The first is its warm-up.
#[derive(Clone, Debug)]
pub struct Growth {
    /// The process.
    pub name: String,
    /// Bytes, in the second quarter.
    pub early: u64,
    /// Bytes, in the last quarter.
    pub late: u64,
}

impl Growth {
    /// Gives `None` for too few samples.
    pub(crate) fn of(name: &str, samples: &[u64]) -> Option<Self> {
        let median = |quarter: usize| {
            let mut part = samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4].to_vec();
            part.sort_unstable();
            part.get(part.len() / 2).copied()
        };
        Some(Self { name: name.into(), early: median(1)?, late: median(3)? })
    }

    /// Whether it grew by no more than a tenth, or 2 MB.
    pub fn is_flat(&self) -> bool {
        self.late as f64 <= self.early as f64 + (self.early as f64 * TOLERANCE).max(TOLERANCE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warm_up_or_a_spike_is_flat_and_a_leak_is_not() {
        let flat =
            |megabytes: [u64; 12]| Growth::of("", &megabytes.map(|mb| mb * 1_000_000)).unwrap().is_flat();
        assert!(flat([5, 9, 20, 20, 20, 20, 20, 21, 21, 21, 90, 21]));
        assert!(!flat([20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31]));
    }
}
