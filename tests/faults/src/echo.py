"""The fault suite's worker in Python. It gives each lasting MachineDeployment a child that has its count."""

import re

from kubebus import Plan, Worker

worker = Worker(version="test")
groups = worker.manage("cluster.x-k8s.io/v1beta2", "MachineDeployment", fields=["status.availableReplicas"])
worker.own("v1", "ConfigMap", fields=[])


def decide(cx):
    group = cx.get(groups, cx.key)
    if group is None or not re.fullmatch(r"c\d+", group.name):
        return Plan()
    metadata, data = {"name": f"echo-{group.name}"}, {"number": str(group.get("status.availableReplicas", 0))}
    return Plan(children=[{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}])


worker.run(decide)
