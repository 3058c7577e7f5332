//! Runs the tests in place of Rust's own harness, so that scenarios can share a rig and still be tests of
//! their own. libtest-mimic reads the command line and prints the results.

mod attempt;
mod group;
pub mod tests;

use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::thread;

use libtest_mimic::{Arguments, Trial};
use parking_lot::Mutex;

pub use self::group::Group;

/// A debug build keeps a scenario's large future on the stack.
const STACK_SIZE: usize = 16 << 20;

/// Runs the selected scenarios of one group.
type Job = Box<dyn FnOnce() + Send>;

/// Every test, and the work that the selected ones need.
pub struct Suite {
    arguments: Arguments,
    /// Each only waits for the outcome that a job sends.
    trials: Vec<Trial>,
    jobs: Vec<Job>,
}

impl Suite {
    pub fn from_command_line() -> Self {
        Self { arguments: Arguments::from_args(), trials: Vec::new(), jobs: Vec::new() }
    }

    /// Adds a test that starts whatever it needs by itself.
    pub fn test(&mut self, test: impl AsyncFnOnce() + Send + 'static) {
        self.group(Group::without_rig().then(test));
    }

    /// Adds each scenario of a group as a test.
    pub fn group<R: 'static>(&mut self, group: Group<R>) {
        let ignored = group.is_ignored();
        let job = group.select(|name| {
            let (report, outcome) = mpsc::channel::<attempt::Outcome>();
            let trial = Trial::test(name, move || Ok(outcome.recv()??)).with_ignored_flag(ignored);
            let selected = !self.arguments.is_filtered_out(&trial) && !self.arguments.is_ignored(&trial);
            self.trials.push(trial);
            (selected && !self.arguments.list).then_some(report)
        });
        self.jobs.extend(job);
    }

    /// Runs the groups in the order in which they were added, `--test-threads` of them at a time.
    pub fn run(mut self) -> ExitCode {
        attempt::record_panics(self.arguments.nocapture);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let lanes = start_lanes(self.arguments.test_threads.unwrap_or(cores).max(1), self.jobs);
        // With a thread for each trial, an outcome is printed as soon as it is known.
        self.arguments.test_threads = Some(self.trials.len());
        let conclusion = libtest_mimic::run(&self.arguments, self.trials);
        for lane in lanes {
            lane.join().expect("a rig could not be torn down");
        }
        conclusion.exit_code()
    }
}

/// Starts threads that each take one job after another.
fn start_lanes(count: usize, jobs: Vec<Job>) -> Vec<thread::JoinHandle<()>> {
    let jobs = Arc::new(Mutex::new(jobs.into_iter()));
    let start = |_| {
        let jobs = jobs.clone();
        let work = move || std::iter::from_fn(|| jobs.lock().next()).for_each(|job| job());
        thread::Builder::new().name("e2e".into()).stack_size(STACK_SIZE).spawn(work).unwrap()
    };
    (0..count).map(start).collect()
}
