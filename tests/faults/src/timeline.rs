//! What happened when, for the account of a failed run.

use std::fmt::{self, Display};

use parking_lot::Mutex;

/// Its lines carry the time of day, as the services' logs do.
pub(crate) struct Timeline {
    seed: u64,
    lines: Mutex<Vec<String>>,
}

impl Timeline {
    pub fn new(seed: u64) -> Self {
        Self { seed, lines: Mutex::default() }
    }

    pub fn note(&self, what: impl Display) {
        let line = format!("{} {what}", jiff::Timestamp::now().strftime("%H:%M:%S%.3f"));
        eprintln!("[seed {}] {line}", self.seed);
        self.lines.lock().push(line);
    }
}

impl Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the timeline of seed {}:", self.seed)?;
        self.lines.lock().iter().try_for_each(|line| writeln!(f, "  {line}"))
    }
}
