//! Command mode, and sharing a Lease with others.

use std::os::unix::fs::PermissionsExt;

use kubebus_runtime::{Candidate, Pool, telemetry::Health};
use kubebus_sandbox::{PATIENCE, consistently, eventually_eq};
use nix::sys::signal::Signal;

use super::*;

/// Ignores SIGTERM, as does its child, whose id it prints.
const STUBBORN: &str = "trap '' TERM; sleep 600 & echo \"child $!\"; wait";

fn shell(sb: &Sandbox, args: &[&str], script: &str) -> Service {
    lead(sb, &[args, &["--", "sh", "-c", script]].concat()).spawn()
}

async fn child_of(candidate: &Service) -> String {
    candidate.logged("child ").await.split_whitespace().last().unwrap().to_owned()
}

fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub async fn signals_and_the_exit_status_are_passed_on(Rig { sb, .. }: &Rig) {
    let script = "trap 'echo got HUP' HUP; trap 'echo got INT' INT; trap 'exit 7' TERM; \
                  echo \"env $KUBEBUS_POOL $KUBEBUS_POOL_VERSION $KUBEBUS_TERM $KUBEBUS_CANDIDATE\"; \
                  while :; do sleep 1; done";
    let args = ["signals", "--version=v2.5.1", NEVER];
    let first = shell(sb, &args, script);
    let (term, id) = leads(&first, 0).await;
    first.logged(&format!("env signals 2.5 {term} {id}")).await;
    let annotated = lease(sb, "kubebus-signals-2.5", "/metadata/annotations/kubebus.io~1term").await;
    assert_eq!(annotated, term.to_string());
    let [second, third] = [script, "exit 3"].map(|script| shell(sb, &args, script));
    for standby in [&second, &third] {
        standby.logged("standing by").await;
    }
    assert!(second.terminate().await.success() && !second.log().contains("env "));

    for (signal, line) in [(Signal::SIGHUP, "got HUP"), (Signal::SIGINT, "got INT")] {
        first.signal(signal);
        first.logged(line).await;
    }
    assert_eq!(first.terminate().await.code(), Some(7));
    assert_eq!(third.exited().await.code(), Some(3));
    assert!(leads(&third, 0).await.0 > term);
    eventually_eq("the release", "", async || holder(sb, "kubebus-signals-2.5").await).await;
    assert_eq!(lease(sb, "kubebus-signals-2.5", "/spec/leaseTransitions").await, 1);
}

pub async fn the_process_group_dies_with_a_killed_or_paused_lead(Rig { sb, .. }: &Rig) {
    let killed = shell(sb, &["group", SHORT], STUBBORN);
    let orphan = child_of(&killed).await;
    let paused = shell(sb, &["group", SHORT], STUBBORN);
    paused.logged("standing by").await;
    killed.kill();
    let child = child_of(&paused).await;
    assert!(!is_alive(&orphan));

    paused.pause();
    let last = shell(sb, &["group", NEVER], "exec sleep 600");
    let (term, _) = leads(&last, 0).await;
    assert!(!is_alive(&child), "the guard stops the command of a paused lead");
    paused.resume();
    paused.logged("standing again").await;
    assert_eq!(last.terminate().await.code(), Some(143));
    assert!(leads(&paused, 1).await.0 > term);
}

pub async fn a_real_scheduler_shares_the_lease_in_both_directions(Rig { sb, .. }: &Rig) {
    const ACQUIRED: &str = "uccessfully acquired lease";
    let scheduler = || {
        let timings = ["lease-duration=6s", "renew-deadline=5s", "retry-period=500ms"];
        sb.command("kube-scheduler", timings.map(|timing| format!("--leader-elect-{timing}")))
            .arg("--secure-port=0")
            .arg(format!("--kubeconfig={}", sb.kubeconfig().display()))
            .spawn()
    };
    let args = ["scheduler", "--lease-name=kube-scheduler", "--lease-namespace=kube-system", SHORT];
    let outlasting = Duration::from_secs(8);

    let theirs = scheduler();
    theirs.logged(ACQUIRED).await;
    let ours = shell(sb, &args, STUBBORN);
    ours.logged("standing by").await;
    consistently("the scheduler leads alone", outlasting, async || !has_led(&ours) && theirs.is_running())
        .await;
    theirs.terminate().await;
    let child = child_of(&ours).await;

    let theirs = scheduler();
    theirs.logged("ttempting to acquire leader lease").await;
    consistently("we lead alone", outlasting, async || !theirs.log().contains(ACQUIRED) && is_alive(&child))
        .await;
    ours.pause();
    theirs.logged(ACQUIRED).await;
    assert!(!is_alive(&child));
    ours.kill();

    let ours = shell(sb, &args, "exec sleep 600");
    ours.logged("standing by").await;
    theirs.kill();
    leads(&ours, 0).await;
    let theirs = scheduler();
    ours.terminate().await;
    theirs.logged(ACQUIRED).await;
    assert_eq!(lease(sb, "kube-scheduler", "/spec/leaseTransitions").await, 4);
}

pub async fn bad_input_is_refused_and_leaves_nothing_held(Rig { sb, .. }: &Rig) {
    let refused: [(&[&str], &str); 8] = [
        (&["Bad_Name"], "invalid pool name \"Bad_Name\""),
        (&["bad", "--version=latest"], "invalid version \"latest\""),
        (&["bad", "--timeout=soon"], "write it as 15s or 10m"),
        (&["bad", "--timeout=1ms"], "between 500ms and 5m"),
        (&["bad", "--lease-name=a/b"], "invalid Lease name"),
        (&["bad", "--lease-namespace=A"], "invalid Lease namespace"),
        (&["bad", "--apply=/no/such/folder"], "cannot read the folder /no/such/folder"),
        (&["bad", "--", "no-such-program"], "cannot start \"no-such-program\""),
    ];
    for (args, expected) in refused {
        let output = lead(sb, args).output().await;
        assert!(output.code.is_some_and(|code| code != 0) && output.stderr.contains(expected), "{output:?}");
    }
    assert_eq!(lease(sb, "kubebus-bad", "").await, Value::Null);

    // Only starting this shows that it cannot start.
    let script = sb.write_file("script", "#!/no/such/interpreter\n");
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
    let output = lead(sb, &["bad", NEVER, "--"]).arg(&script).output().await;
    assert!(output.code == Some(1) && output.stderr.contains("cannot start"), "{output:?}");
    eventually_eq("the release", "", async || holder(sb, "kubebus-bad").await).await;

    let dir = folder(sb, "ungranted");
    write_config_map(&dir, "a.json", "ungranted", json!({}));
    let ungranted = lead(sb, &["ungranted", "--apply"]).arg(&dir).spawn();
    ungranted.logged("--allow-worker pool-ungranted").await;
    assert_eq!(config_map(sb, "ungranted", "").await, Value::Null);

    let early = lead(sb, &["early", "--lease-namespace=later"]).spawn();
    early.logged("cannot create the Lease later/kubebus-early").await;
    sb.api().create_namespace("later").await;
    leads(&early, 0).await;
}

pub async fn a_release_never_blanks_another_holder(Rig { sb, .. }: &Rig) {
    let superseded =
        shell(sb, &["taken", NEVER], "trap 'echo asked to stop; exit' TERM; echo trapped; sleep 600 & wait");
    superseded.logged("trapped").await;
    let spec = json!({"spec": {"holderIdentity": "someone-else", "leaseDurationSeconds": 600}});
    sb.api().patch(LEASES, "Lease", "kube-system/kubebus-taken", spec).await;
    superseded.logged("standing again").await;
    assert!(superseded.terminate().await.success() && superseded.log().contains("asked to stop"));
    consistently("the Lease is theirs", A_WHILE, async || {
        holder(sb, "kubebus-taken").await == "someone-else"
    })
    .await;
}

pub async fn the_runtime_s_candidate_leads_loses_a_deleted_lease_and_resigns(Rig { sb, .. }: &Rig) {
    let bus = connect(sb, "outsider").await;
    let pool = Pool::new("api").unwrap();
    let mut candidate = Candidate::stand(&bus, pool, Duration::from_secs(5), &Health::default()).unwrap();
    let first = tokio::time::timeout(PATIENCE, candidate.lead()).await.unwrap();
    assert_eq!(holder(sb, "kubebus-api").await, first.id());

    let deleted = tokio::time::Instant::now();
    sb.api().delete(LEASES, "Lease", "kube-system/kubebus-api").await;
    tokio::time::timeout(PATIENCE, first.lost()).await.unwrap();
    let second = tokio::time::timeout(PATIENCE, candidate.lead()).await.unwrap();
    assert!(deleted.elapsed() >= Duration::from_secs(6), "a vanished Lease is waited out");
    assert!(second.term() > first.term() && !first.is_held());

    candidate.resign().await;
    assert!(!second.is_held());
    eventually_eq("the release", "", async || holder(sb, "kubebus-api").await).await;
}
