"""Serves each Website with a ConfigMap, a Deployment and, if it asks for one, a Service."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from kubebus import Condition, Context, Object, Plan, Worker

FINALIZER = "example.com/uploads"

worker = Worker(version="0.1.0")
sites = worker.manage("example.com/v1", "Website", fields=["spec"])
secrets = worker.watch("v1", "Secret", metadata_only=True)
deployments = worker.own("apps/v1", "Deployment", fields=["status.readyReplicas"])
worker.own("v1", "ConfigMap", fields=[])
worker.own("v1", "Service", fields=[])


def children(site: Object, secret_version: str) -> list[dict[str, Any]]:
    labels = {"example.com/website": site.name}
    container = {"name": "web", "image": site["spec.image"]}
    container["volumeMounts"] = [{"name": "pages", "mountPath": "/usr/share/nginx/html"}]
    if "spec.secret" in site:
        container["envFrom"] = [{"secretRef": {"name": site["spec.secret"]}}]
    pod = {
        "metadata": {"labels": labels, "annotations": {"example.com/secret": secret_version}},
        "spec": {"containers": [container], "volumes": [{"name": "pages", "configMap": {"name": site.name}}]},
    }
    pods = {"replicas": site["spec.replicas"], "selector": {"matchLabels": labels}, "template": pod}
    ports = {"selector": labels, "ports": [{"port": 80}]}
    metadata = {"name": site.name}
    pages = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": site["spec.pages"]}
    server = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": pods}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": ports}
    return [pages, server, service] if site.get("spec.expose") else [pages, server]


def decide(cx: Context) -> Plan:
    site = cx.get(sites, cx.key)
    if site is None:
        return Plan()
    secret = cx.get(secrets, f"{site.namespace}/{site['spec.secret']}") if "spec.secret" in site else None
    deployment = cx.get(deployments, cx.key)
    ready = deployment.get("status.readyReplicas", 0) if deployment else 0
    return Plan(
        finalizers=[FINALIZER],
        children=children(site, secret.resource_version if secret else ""),
        report_children="Synced",
        status={"ready": ready},
        conditions=[Condition("Ready", ready >= site["spec.replicas"], "PodsCounted")],
    )


def remove_uploads(site: Object) -> None:
    """Removes what visitors uploaded to the site, from the volume that all sites share."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(Path(os.environ.get("UPLOADS_DIR", "/uploads"), site.namespace, site.name))


def validate(site: Object, _old: Object | None) -> str | None:
    return None if "index.html" in site.get("spec.pages", {}) else "spec.pages needs an index.html"


worker.clean_up(sites, FINALIZER, remove_uploads)
worker.validate(sites, validate)

if __name__ == "__main__":
    worker.run(decide)
