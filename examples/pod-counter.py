"""Keeps an annotation on each Namespace equal to the number of its running pods."""

from kubebus import Context, Plan, Worker

ANNOTATION = "example.com/running-pods"

worker = Worker(version="0.1.0")
namespaces = worker.watch("v1", "Namespace", fields=["metadata.annotations"], keys=["self"], may=["patch"])
pods = worker.watch("v1", "Pod", fields=["status.phase"], indexes=["namespace"])


def decide(cx: Context) -> Plan:
    namespace = cx.get(namespaces, cx.key)
    if namespace is None:
        return Plan()
    phases = [pod.get("status.phase") for pod in cx.list(pods, "namespace", namespace.name)]
    running = str(phases.count("Running"))
    if namespace.get("metadata.annotations", {}).get(ANNOTATION) == running:
        return Plan()
    patch = {"metadata": {"annotations": {ANNOTATION: running}}}
    return Plan([namespace.patch(patch, reason=f"running pods: {running}")])


if __name__ == "__main__":
    worker.run(decide)
