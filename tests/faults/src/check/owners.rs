//! That each key has one owner, by the replicas' logs. The API server cannot tell which replica asked for a write.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use crate::rig::Rig;

/// Where each replica's log ended at some moment when no fault was in force.
pub(crate) struct Owners(Vec<(&'static str, PathBuf, usize)>);

impl Owners {
    pub async fn from_now(rig: &Rig) -> Self {
        let mut logs = Vec::new();
        for replica in &rig.replicas {
            let path = replica.process.lock().await.log_path().to_owned();
            let length = fs::metadata(&path).map_or(0, |found| found.len() as usize);
            logs.push((replica.service, path, length));
        }
        Self(logs)
    }

    /// The keys that both replicas of a worker have run since.
    pub fn shared_keys(&self) -> Vec<String> {
        let since = |(_, path, length): &(_, PathBuf, usize)| {
            String::from_utf8_lossy(&fs::read(path).expect("read a log")[*length..]).into_owned()
        };
        let shared = |pair: &[(&'static str, PathBuf, usize)]| {
            let service = pair[0].0;
            let keys = run_by_both(&since(&pair[0]), &since(&pair[1]));
            Vec::from_iter(keys.iter().map(|key| format!("both replicas of {service} ran the key {key}")))
        };
        self.0.chunks(2).flat_map(shared).collect()
    }
}

/// A key may pass from one replica to the other, so logs in which shards moved show nothing.
fn run_by_both(first: &str, second: &str) -> Vec<String> {
    let keys = |log: &str| {
        let keys = log.lines().filter_map(|line| line.split_once(" key=")?.1.split(' ').next());
        BTreeSet::from_iter(keys.map(String::from))
    };
    let moved = [first, second].iter().any(|log| log.contains(" shards"));
    if moved { Vec::new() } else { keys(first).intersection(&keys(second)).cloned().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_both_logs_has_two_owners_unless_shards_moved() {
        let first = "sent patch of Pod a key=ns/a\nsent patch of Pod b key=ns/b\n";
        let second = "reconcile failed: conflict worker=w key=ns/b attempt=1\n";
        assert_eq!(run_by_both(first, second), ["ns/b"]);
        assert!(run_by_both(first, &format!("owning 64 shards\n{second}")).is_empty());
    }
}
