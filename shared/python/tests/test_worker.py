import json
import random
import runpy
import socket
import tempfile
import threading
import unittest
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from kubebus import Condition, Object, Plan, Worker
from kubebus._offline import narrowed

REPOSITORY = Path(__file__).parents[3]
PASS = {"type": "pass", "id": 1, "key": "k", "time": "2025-01-01T00:00:00.123456789Z"}
PASS |= {"cause": {}, "traceparent": None}
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {
        "namespace": "shop",
        "name": "p",
        "labels": {"a.b/c": "web"},
        "ownerReferences": [{"kind": "Job", "name": "j"}, {"kind": "Node", "name": "n"}],
    },
    "spec": {"nodeName": "n", "containers": [{"name": "a", "image": "i"}, {"name": "b"}]},
}


def example(name):
    return runpy.run_path(str(REPOSITORY / "examples" / name))


def without_defaults(value):
    if isinstance(value, dict):
        return {name: without_defaults(field) for name, field in value.items() if field and field != "merge"}
    return [without_defaults(item) for item in value] if isinstance(value, list) else value


class OnTheSocket(unittest.TestCase):
    def exchange(self, worker, decide, messages):
        """Plays the runtime. Gives the hello, and the worker's reply to each message."""
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            with patch.dict("os.environ", KUBEBUS_SOCKET=f"{folder}/socket"):
                running = threading.Thread(target=worker.run, args=[decide])
                running.start()
                connection, _ = listener.accept()
            connection.settimeout(60)
            with connection, connection.makefile() as lines:
                heard = [json.loads(lines.readline())]
                for message in messages:
                    connection.sendall(json.dumps(message).encode() + b"\n")
                    heard.append(json.loads(lines.readline()))
            running.join(60)
            self.assertFalse(running.is_alive())
        return heard

    def test_the_documented_exchange_is_what_happens(self):
        lines = (REPOSITORY / "docs/socket.md").read_text().splitlines()
        ours, theirs = (
            [json.loads(line[9:]) for line in lines if line.startswith(side)]
            for side in ("worker:", "runtime:")
        )
        counter = example("pod-counter.py")
        heard = self.exchange(counter["worker"], counter["decide"], theirs)
        self.assertEqual(without_defaults(heard), without_defaults(ours))

    def test_each_mistake_fails_its_job_and_is_named(self):
        for decide, cause in [
            (lambda cx: None, "must return a Plan, not NoneType"),
            (lambda cx: Plan(finalizers="a/b"), "finalizers must be a list"),
            (lambda cx: Plan(again_in=30), "must be a timedelta"),
            (lambda cx: Plan(status={"at": cx.time}), "a datetime has no JSON form"),
            (lambda cx: Plan(status={"share": float("nan")}), "Out of range float"),
            (lambda cx: Plan(status={"text": "\udcff"}), "UnicodeEncodeError"),
            (lambda cx: Plan(status={"text": "x" * (17 << 20)}), "over 16 MiB"),
            (lambda cx: Plan(conditions=[Condition("Ready", "False", "Why")]), "needs True, False or None"),
            (lambda cx: exit(1), "SystemExit"),
        ]:
            _, end, pong = self.exchange(Worker(), decide, [PASS, {"type": "ping"}])
            self.assertEqual((end["type"], end["id"], pong["type"]), ("failure", 1, "pong"))
            self.assertIn(cause, end["message"])

    def test_passes_are_interleaved_and_unknown_ends_one(self):
        worker = Worker()
        pods = worker.watch("v1", "Pod")
        messages = [PASS, PASS | {"id": 2}, {"type": "answer", "id": 2, "result": []}]
        messages.append({"type": "answer", "id": 1, "unknown": "loading"})
        heard = self.exchange(
            worker, lambda cx: Plan(cx.all(pods), again_in=timedelta(microseconds=1)), messages
        )
        ends = [(it["id"], it["type"], it.get("again_in_ms")) for it in heard[3:]]
        self.assertEqual(ends, [(2, "plan", 1), (1, "failure", None)])

    def test_a_clean_up_that_did_not_run_and_an_unclear_verdict_are_failures(self):
        async def never_awaited(_):
            pass

        worker = Worker()
        pods = worker.manage("v1", "Pod")
        self.assertRaisesRegex(TypeError, "cannot be async", worker.clean_up, pods, "a/b", never_awaited)
        worker.clean_up(pods, "a/b", lambda pod: never_awaited(pod))
        worker.validate(pods, lambda new, old: False)
        job = {"id": 1, "feed": 0, "object": POD, "old": None, "finalizer": "a/b"}
        heard = self.exchange(worker, None, [job | {"type": "clean_up"}, job | {"type": "validate"}])
        self.assertEqual([it["type"] for it in heard[1:]], ["failure", "failure"])


class WithNoServer(unittest.TestCase):
    def read(self, function, **options):
        worker, seen = Worker(), []
        pods = worker.watch("v1", "Pod", **options)
        worker.test(lambda cx: seen.append(function(cx, pods)) or Plan(), "shop/p", [POD])
        return seen[0]

    def test_an_object_has_only_its_declared_fields_and_another_is_an_error(self):
        fields = ["spec.containers.image", "spec.containers.args", "metadata.labels.a.b/c", "status"]
        pod = self.read(lambda cx, pods: cx.get(pods, cx.key), fields=fields)
        self.assertEqual(pod.data["spec"], {"containers": [{"image": "i"}, {}]})
        self.assertEqual((pod["spec.containers.image"], pod["metadata.labels.a.b/c"]), (["i"], "web"))
        self.assertEqual((pod.get("status.phase", "none"), pod.key), ("none", "shop/p"))
        self.assertRaises(KeyError, lambda: pod["status.phase"])
        self.assertNotIn("spec.containers.args", pod)
        for partly_or_not_declared in ("spec.nodeName", "metadata.labels", "metadata"):
            self.assertRaisesRegex(ValueError, "not among the fields", pod.get, partly_or_not_declared)
        self.assertRaisesRegex(ValueError, "no subscripts", pod.get, "status.conditions[0]")

    def test_a_fixture_may_have_yaml_times_and_a_read_is_a_copy(self):
        def decide(cx):
            cx.get(pods, cx.key).data["status"].clear()
            return Plan(status=cx.get(pods, cx.key)["status"])

        worker = Worker()
        pods = worker.manage("v1", "Pod")
        pod = POD | {"status": {"startTime": datetime(2025, 1, 2, tzinfo=UTC)}}
        self.assertEqual(worker.test(decide, "shop/p", [pod]).status, {"startTime": "2025-01-02T00:00:00Z"})

    def test_each_index_finds_its_object(self):
        for index, value in [
            ("self", "shop/p"),
            ("namespace", "shop"),
            ("owner:Job", "shop/j"),
            ("label:a.b/c", "web"),
            ("namespace/label:a.b/c", "shop/web"),
            ("field:spec.containers.name", "b"),
        ]:

            def counts(cx, pods, index=index, value=value):
                return [len(cx.list(pods, index, it)) for it in (value, "shop/n")]

            self.assertEqual(self.read(counts, indexes=[index], fields=[]), [1, 0], index)

    def test_a_bad_declaration_or_object_is_named(self):
        self.assertRaisesRegex(TypeError, "must be a list", Worker().watch, "v1", "Pod", fields="status")
        self.assertRaisesRegex(TypeError, "no option 'index'", Worker().watch, "v1", "Pod", index=[])
        self.assertRaisesRegex(ValueError, "no index", self.read, lambda cx, pods: cx.list(pods, "self", ""))
        self.assertRaisesRegex(ValueError, "v1 Pod, which the worker", Worker().test, None, "k", [POD])
        self.assertRaisesRegex(ValueError, "key is 'shop/p'", self.read, lambda cx, pods: cx.get(pods, "p"))
        self.assertRaisesRegex(ValueError, "object 1 needs", Worker().test, None, "k", [{"kind": "Pod"}])

    def test_the_website_loses_its_service(self):
        website = example("website.py")
        site = {
            "apiVersion": "example.com/v1",
            "kind": "Website",
            "metadata": {"namespace": "a", "name": "b"},
        }
        for expose in (True, False):
            site["spec"] = {"image": "i", "replicas": 1, "pages": {}, "expose": expose}
            plan = website["worker"].test(website["decide"], "a/b", [site], time=datetime.now(UTC))
            self.assertEqual(plan.child("Service", "b") is not None, expose)

    def test_narrowing_keeps_what_is_at_the_path(self):
        rng = random.Random(1)

        def value(depth):
            names = rng.sample(["a", "é", "a.é"], rng.randrange(4))
            return {name: value(depth - 1) if depth and rng.random() < 0.7 else 1 for name in names}

        for _ in range(500):
            whole, path = value(3), ".".join(rng.choices("aé", k=rng.randint(1, 3)))
            self.assertEqual(Object(narrowed(whole, [path]) or {}).get(path), Object(whole).get(path))
