//! How long a pool is without a leader after a signal, beside kube-scheduler at the same timeouts.
//!
//! Both are timed alike: from the signal to the standby's line that says it leads. Ours is printed by the
//! command itself.

use std::num::NonZeroUsize;
use std::time::Duration;

use kubebus_sandbox::{Builder, PATIENCE, Sandbox, Service};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep};

const AFTER_SIGTERM: Duration = Duration::from_millis(250);
const PAST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// How many failovers for each signal.
    #[arg(long, default_value = "10")]
    runs: NonZeroUsize,
    /// The candidates' timeouts, and the scheduler's Lease durations.
    #[arg(long, default_value = "2500ms,3s,15s", value_delimiter = ',', value_parser = humantime::parse_duration)]
    timeouts: Vec<Duration>,
    /// Leave out kube-scheduler. It is always left out of a timeout that is not whole seconds.
    #[arg(long)]
    without_scheduler: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Kubebus,
    Scheduler,
}

impl Contender {
    fn start(self, sandbox: &Sandbox, pool: &str, timeout: Duration) -> Service {
        let flag = |name: &str, time: Duration| format!("--{name}={}ms", time.as_millis());
        match self {
            Self::Kubebus => {
                let script = "echo now leading; exec sleep 3600";
                sandbox.kubebus(["lead", pool, &flag("timeout", timeout), "--", "sh", "-c", script]).spawn()
            }
            // Its defaults are 15, 10 and 2 s; other durations keep those proportions.
            Self::Scheduler => sandbox
                .command("kube-scheduler", ["--secure-port=0"])
                .arg(format!("--kubeconfig={}", sandbox.kubeconfig().display()))
                .arg(format!("--leader-elect-resource-name={pool}"))
                .arg(flag("leader-elect-lease-duration", timeout))
                .arg(flag("leader-elect-renew-deadline", timeout * 10 / 15))
                .arg(flag("leader-elect-retry-period", timeout * 2 / 15))
                .spawn(),
        }
    }

    /// Its name, and its lines for standing by and for leading.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Kubebus => ["kubebus lead", "standing by", "now leading"],
            Self::Scheduler => {
                ["kube-scheduler", "ttempting to acquire leader lease", "uccessfully acquired lease"]
            }
        }
    }
}

pub async fn run(sandbox: Builder, Args { runs, timeouts, without_scheduler }: Args) -> bool {
    let sandbox = sandbox.start().await;
    let _services = sandbox.start_services(["watcher", "writer", "leader-pool", "leader-pool"]).await;
    println!(
        "{:<15} {:>8} {:<8} {:>9} {:>9} {:>9}",
        "leader", "timeout", "signal", "least", "median", "most"
    );
    let mut passed = true;
    for timeout in timeouts {
        let compared = !without_scheduler && timeout.subsec_nanos() == 0;
        for contender in [Contender::Kubebus].into_iter().chain(compared.then_some(Contender::Scheduler)) {
            for (signal, limit) in
                [(Signal::SIGKILL, timeout + PAST_TIMEOUT), (Signal::SIGTERM, AFTER_SIGTERM)]
            {
                let times = measure(&sandbox, contender, timeout, signal, runs.get()).await;
                let median = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2;
                let [least, median, most] = [times[0], median, times[times.len() - 1]];
                let late = contender == Contender::Kubebus && most > limit;
                passed &= !late;
                let [least, median, most] =
                    [least, median, most].map(|time| format!("{:.3} s", time.as_secs_f64()));
                let (name, verdict) = (contender.words()[0], if late { "  too slow" } else { "" });
                println!(
                    "{name:<15} {timeout:>8.1?} {:<8} {least:>9} {median:>9} {most:>9}{verdict}",
                    signal.as_str()
                );
            }
        }
    }
    passed
}

/// The times, sorted. Each run's standby is the next run's leader.
async fn measure(
    sandbox: &Sandbox,
    contender: Contender,
    timeout: Duration,
    signal: Signal,
    runs: usize,
) -> Vec<Duration> {
    let [_, standing_by, leading] = contender.words();
    let pool = format!("{}-{}-{}", contender as u8, timeout.as_millis(), signal as i32);
    let mut leader = contender.start(sandbox, &pool, timeout);
    leader.logged(leading).await;
    let mut times = Vec::new();
    for run in 0..runs {
        let standby = contender.start(sandbox, &pool, timeout);
        standby.logged(standing_by).await;
        // Spreads the signals evenly over the time between two renewals.
        sleep(Duration::from_millis(500) + (timeout / 5).mul_f64(run as f64 / runs as f64)).await;
        assert!(!standby.log().contains(leading), "the standby leads before the signal");
        let signalled = Instant::now();
        leader.signal(signal);
        while !standby.log().contains(leading) {
            assert!(signalled.elapsed() < timeout + PATIENCE, "the standby never led");
            sleep(Duration::from_millis(2)).await;
        }
        times.push(signalled.elapsed());
        leader = standby;
    }
    times.sort();
    times
}
