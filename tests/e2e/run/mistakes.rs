//! What a worker that misbehaves costs.

use kubebus_sandbox::{Launch, Service};

use super::{Rig, python};

async fn ends_with(launch: Launch, cause: &str) {
    let output = launch.output().await;
    assert!(output.code == Some(1) && output.stderr.contains(cause), "{cause}: {output:?}");
}

impl Rig {
    async fn raw(&self, protocol: &str, namespace: &str, reply: &str) -> Launch {
        let reply = self.sb.write_file("reply", reply);
        let command = python("tests/e2e/run/raw.py", &[protocol, namespace, reply.to_str().unwrap()]).await;
        self.sb.worker(namespace, &command)
    }
}

pub async fn an_exception_or_a_hang_costs_only_its_pass(rig: &Rig) {
    rig.inputs("faulty", &[("raises", "raise"), ("hangs", "hang"), ("works", "a")]).await;
    let worker = rig
        .worker("echo", "faulty")
        .await
        .env("KUBEBUS_JOB_TIMEOUT", "3s")
        .env("KUBEBUS_WORKER_TIMEOUT", "1m")
        .start()
        .await;
    assert!(worker.logged("failed: LookupError: no luck").await.contains("faulty/raises"));
    worker.logged("Traceback (most recent call last):").await;
    worker.logged("the worker did not finish within 3s").await;
    for key in ["faulty/raises", "faulty/hangs", "faulty/works"] {
        rig.set(key, "input", "b").await;
        rig.output_is(key, "b").await;
    }
    assert!(worker.terminate().await.success());
}

pub async fn a_crash_or_a_freeze_ends_the_replica_and_is_named(rig: &Rig) {
    rig.inputs("dying", &[("it", "crash")]).await;
    ends_with(rig.worker("echo", "dying").await, "the worker ended with exit status: 7").await;
    rig.set("dying/it", "input", "freeze").await;
    let frozen = rig.worker("echo", "dying").await.env("KUBEBUS_WORKER_TIMEOUT", "2s");
    ends_with(frozen, "the worker has said nothing for 2s").await;
    // Its library still answers pings.
    rig.set("dying/it", "input", "hang").await;
    let hung = rig
        .worker("echo", "dying")
        .await
        .env("KUBEBUS_WORKER_TIMEOUT", "4s")
        .env("KUBEBUS_JOB_TIMEOUT", "1s");
    ends_with(hung, "the worker hangs in job").await;
}

pub async fn a_bad_message_costs_only_its_pass(rig: &Rig) {
    rig.inputs("clumsy", &[("it", "a")]).await;
    let plan = r#"{"type":"plan","id":ID}"#;
    for (reply, said) in [
        (&*format!("{plan}\n{plan}"), "a second time"),
        (r#"{"type":"plan","id":ID,"intent":[]}"#, "unknown field `intent`"),
        // The worker would otherwise wait for ever for the answer to this read.
        (r#"{"type":"get","id":ID,"feed":0}"#, "told: the job is over"),
    ] {
        let worker: Service = rig.raw("1", "clumsy", reply).await.spawn();
        worker.logged(said).await;
        assert!(worker.terminate().await.success());
    }
}

pub async fn a_bad_line_or_a_newer_protocol_ends_the_replica_and_is_named(rig: &Rig) {
    rig.inputs("garbled", &[("it", "a")]).await;
    for (protocol, reply, cause) in [
        ("1", "Hello, world", "a line that is no message"),
        ("1", r#"{"type":"plan"}"#, "a message with no id"),
        ("1", &"x".repeat(17 << 20), "a line of over 16 MiB"),
        ("2", "", "speaks protocol 2, and this kubebus only 1"),
    ] {
        ends_with(rig.raw(protocol, "garbled", reply).await, cause).await;
    }
}

pub async fn a_command_that_is_no_worker_is_named(Rig { sb, .. }: &Rig) {
    ends_with(sb.kubebus(["run", "w", "--", "no-such-program"]), "cannot start no-such-program").await;
    let output = sb
        .kubebus(["run", "w", "--", "sh", "-c", r"printf 'out {\t'; printf 'err {\t' >&2; exit 3"])
        .output()
        .await;
    assert!(output.stdout == "out {\t" && output.stderr.contains("err {\t"), "{output:?}");
    assert!(
        output.code == Some(1) && output.stderr.contains("exit status: 3, before it said hello"),
        "{output:?}"
    );

    let file = sb.write_file("notes", "kept");
    ends_with(sb.kubebus(["run", "w", "--socket"]).arg(&file), "cannot listen on").await;
    assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
}
