//! Scenarios that share a rig: a sandbox and the services on it.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;

use futures::future::{LocalBoxFuture, join_all};
use kubebus_sandbox::Sandbox;

use super::Job;
use super::attempt::{Outcome, attempt};

type Shared<R> = Box<dyn for<'a> FnOnce(&'a R) -> LocalBoxFuture<'a, ()> + Send>;
type Exclusive<R> = Box<dyn for<'a> FnOnce(&'a mut R) -> LocalBoxFuture<'a, ()> + Send>;

enum Body<R> {
    Shared(Shared<R>),
    Exclusive(Exclusive<R>),
}

/// Scenarios that run on one rig, in the order in which they are added. Each is a test, named after its
/// function.
///
/// The rig starts only if a scenario is selected, and stops after the last one. After a failure, the
/// scenarios that have not begun get a new rig.
#[must_use = "nothing runs until it is given to the suite"]
pub struct Group<R> {
    start: Box<dyn Fn() -> LocalBoxFuture<'static, R> + Send>,
    /// Finds the logs to print when a scenario fails.
    sandbox: Option<fn(&R) -> &Sandbox>,
    scenarios: Vec<(String, Body<R>)>,
    ignored: bool,
}

/// Where the outcome of a selected scenario goes.
struct Report {
    name: String,
    to: Sender<Outcome>,
}

/// A function's path, without the name of the crate.
fn name_of<F>(function: &F) -> String {
    let path = std::any::type_name_of_val(function);
    path.split_once("::").map_or(path, |(_, name)| name).into()
}

impl Group<()> {
    /// For tests that start their own sandboxes, but must not run at the same time.
    pub fn without_rig() -> Self {
        Self::starting(async || ())
    }

    /// Adds a test that runs after those before it.
    pub fn then(self, test: impl AsyncFnOnce() + Send + 'static) -> Self {
        self.add(name_of(&test), Body::Exclusive(Box::new(|()| Box::pin(async { test().await }))))
    }
}

impl<R: 'static> Group<R> {
    /// `start` makes the rig, and `sandbox` picks its sandbox out of it.
    pub fn new(start: impl AsyncFn() -> R + Copy + Send + 'static, sandbox: fn(&R) -> &Sandbox) -> Self {
        Self { sandbox: Some(sandbox), ..Self::starting(start) }
    }

    pub(super) fn starting(start: impl AsyncFn() -> R + Copy + Send + 'static) -> Self {
        let start =
            Box::new(move || -> LocalBoxFuture<'static, R> { Box::pin(async move { start().await }) });
        Self { start, sandbox: None, scenarios: Vec::new(), ignored: false }
    }

    /// Adds a scenario that runs at the same time as the shared ones next to it.
    pub fn shared(self, scenario: impl AsyncFnOnce(&R) + Send + 'static) -> Self {
        self.add(name_of(&scenario), Body::Shared(Box::new(|rig| Box::pin(async { scenario(rig).await }))))
    }

    /// Adds a shared scenario that takes a case from a table. `label` ends the test's name.
    pub fn shared_case<T: Send + 'static>(
        self,
        scenario: impl AsyncFnOnce(&R, T) + Send + 'static,
        label: &str,
        case: T,
    ) -> Self {
        let name = format!("{}::{label}", name_of(&scenario));
        self.add(name, Body::Shared(Box::new(|rig| Box::pin(async { scenario(rig, case).await }))))
    }

    /// Adds a scenario that has the rig to itself. It must leave the rig fit for those that follow.
    pub fn exclusive(self, scenario: impl AsyncFnOnce(&mut R) + Send + 'static) -> Self {
        self.add(name_of(&scenario), Body::Exclusive(Box::new(|rig| Box::pin(async { scenario(rig).await }))))
    }

    /// Ends the name of each scenario so far with `label`, for functions that run in several groups.
    pub fn labelled(mut self, label: &str) -> Self {
        self.scenarios.iter_mut().for_each(|(name, _)| *name += &format!("::{label}"));
        self
    }

    /// Makes every scenario count as ignored, unless `--include-ignored` forces it to run.
    pub fn ignored_if(self, ignored: bool) -> Self {
        Self { ignored, ..self }
    }

    fn add(mut self, name: String, body: Body<R>) -> Self {
        self.scenarios.push((name, body));
        self
    }

    pub(super) fn is_ignored(&self) -> bool {
        self.ignored
    }

    /// The job that runs each scenario for which `choose` gives a place to send its outcome.
    pub(super) fn select(mut self, mut choose: impl FnMut(&str) -> Option<Sender<Outcome>>) -> Option<Job> {
        let scenarios = std::mem::take(&mut self.scenarios).into_iter();
        let selected = VecDeque::from_iter(
            scenarios.filter_map(|(name, body)| Some((Report { to: choose(&name)?, name }, body))),
        );
        if selected.is_empty() {
            return None;
        }
        Some(Box::new(move || self.run(selected)))
    }

    fn run(&self, mut waiting: VecDeque<(Report, Body<R>)>) {
        while !waiting.is_empty() {
            // A runtime for each rig, so that no task outlives the servers that it talks to.
            tokio::runtime::Runtime::new().unwrap().block_on(async {
                match attempt((self.start)()).await {
                    Ok(mut rig) => while !waiting.is_empty() && self.step(&mut rig, &mut waiting).await {},
                    Err(cause) => waiting.drain(..).for_each(|(report, _)| {
                        _ = report.to.send(Err(format!("its rig did not start: {cause}")));
                    }),
                }
            });
        }
    }

    /// Runs the next exclusive scenario, or the next shared ones together, and says whether all passed.
    async fn step(&self, rig: &mut R, waiting: &mut VecDeque<(Report, Body<R>)>) -> bool {
        let mut together = Vec::new();
        while let Some((report, body)) = waiting.pop_front() {
            match body {
                Body::Shared(scenario) => together.push((report, scenario)),
                Body::Exclusive(scenario) if together.is_empty() => {
                    let outcome = attempt(scenario(rig)).await;
                    return self.conclude(rig, report, outcome);
                }
                Body::Exclusive(_) => {
                    waiting.push_front((report, body));
                    break;
                }
            }
        }
        let rig = &*rig;
        let running = together.into_iter().map(|(report, scenario)| async move {
            self.conclude(rig, report, attempt(scenario(rig)).await)
        });
        !join_all(running).await.contains(&false)
    }

    fn conclude(&self, rig: &R, report: Report, outcome: Outcome) -> bool {
        let passed = outcome.is_ok();
        if !passed && let Some(sandbox) = self.sandbox {
            eprintln!("===== the logs when {} failed =====", report.name);
            sandbox(rig).print_log_tails();
        }
        _ = report.to.send(outcome);
        passed
    }
}
