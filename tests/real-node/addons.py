#!/usr/bin/env python3
"""addons.py NODE_IP VOLUME_DIR: stand-ins for cluster DNS, a volume provisioner and NetworkPolicies.

Each follows the API server through `kubectl proxy`, about a second behind.
"""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request

IP, VOLUMES = sys.argv[1:]
addresses = {}


def api(path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:8001/{path}", data, {"Content-Type": "application/json"}
    )
    return json.load(urllib.request.urlopen(request, timeout=20)).get("items")


def serve_dns():
    """Answers for A records alone, and asks no other server."""
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((IP, 53))
    while True:
        query, peer = server.recvfrom(512)
        at, labels = 12, []
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += query[at] + 1
        found = addresses.get(".".join(labels).lower())
        ips = found if found and query[at + 1 : at + 3] == b"\0\1" else []
        header = struct.pack(">5H", 0x8580 if found else 0x8583, 1, len(ips), 0, 0)
        answers = b"".join(struct.pack(">HHHIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(ip) for ip in ips)
        server.sendto(query[:2] + header + query[12 : at + 5] + answers, peer)


def dns_records():
    found = {}
    for service in api("api/v1/services"):
        if service["spec"].get("clusterIP", "None") != "None":
            name = "{name}.{namespace}.svc.cluster.local".format(**service["metadata"])
            found[name] = [service["spec"]["clusterIP"]]
    for headless in api(
        "apis/discovery.k8s.io/v1/endpointslices?labelSelector=service.kubernetes.io/headless"
    ):
        metadata = headless["metadata"]
        service = (
            f"{metadata['labels']['kubernetes.io/service-name']}.{metadata['namespace']}.svc.cluster.local"
        )
        for endpoint in headless["endpoints"] or []:
            if endpoint["conditions"]["ready"]:
                for name in (service, f"{endpoint.get('hostname')}.{service}"):
                    found.setdefault(name, []).extend(endpoint["addresses"])
    return found


def provision_volumes():
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1"]}
    for claim in api("api/v1/persistentvolumeclaims"):
        metadata = claim["metadata"]
        path = f"{VOLUMES}/{metadata['uid']}"
        node = metadata.get("annotations", {}).get("volume.kubernetes.io/selected-node")
        if node != "n1" or os.path.exists(path):
            continue
        os.mkdir(path)
        os.chmod(path, 0o777)  # A hostPath ignores fsGroup.
        spec = {
            "capacity": claim["spec"]["resources"]["requests"],
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": "standard",
            "hostPath": {"path": path},
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        api("api/v1/persistentvolumes", {"metadata": {"name": f"pv-{metadata['uid']}"}, "spec": spec})


def matches(item, selector):
    return selector.get("matchLabels", {}).items() <= item["metadata"].get("labels", {}).items()


def port_matches(rule, pod):
    """A rule's ports in nftables' words. A name stands for the port of that name on `pod`."""
    named = {
        port.get("name"): port["containerPort"]
        for it in pod["spec"]["containers"]
        for port in it.get("ports", [])
    }
    for port in rule.get("ports", []):
        number = named.get(port["port"]) if isinstance(port["port"], str) else port["port"]
        if number:
            yield f"{port['protocol'].lower()} dport {number}"
    if not rule.get("ports"):
        yield ""


def firewall():
    """The NetworkPolicies as nftables, by matchLabels alone. The node may reach every pod, as is usual."""
    pods = [
        pod
        for pod in api("api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName=n1")
        if pod["status"].get("podIP", IP) != IP and pod["status"]["phase"] in ("Pending", "Running")
    ]
    namespaces = {it["metadata"]["name"]: it for it in api("api/v1/namespaces?resourceVersion=0")}
    policies = api("apis/networking.k8s.io/v1/networkpolicies")

    def selected(peer, home):
        for pod in pods:
            namespace, selector = pod["metadata"]["namespace"], peer.get("namespaceSelector")
            is_near = namespace == home if selector is None else matches(namespaces[namespace], selector)
            if is_near and matches(pod, peer.get("podSelector", {})):
                yield pod

    def chain(hook, direction, peers_key, own, other):
        allow, deny = [], []
        for policy in (it for it in policies if direction in it["spec"]["policyTypes"]):
            home = policy["metadata"]["namespace"]
            for pod in selected(policy["spec"], home):
                this = f"ip {own} {pod['status']['podIP']}"
                deny.append(f"{this} counter drop")
                for rule in policy["spec"].get(direction.lower(), []):
                    peers = [it for peer in rule.get(peers_key, []) for it in selected(peer, home)]
                    peers = (
                        [f"ip {other} {it['status']['podIP']}" for it in peers] if peers_key in rule else [""]
                    )
                    allow += [
                        f"{this} {peer} {port} accept" for peer in peers for port in port_matches(rule, pod)
                    ]
        head = [
            f"chain {hook}{direction} {{ type filter hook {hook} priority 5",
            "ct state established,related accept",
        ]
        return "\n".join([*head, *allow, *deny, "}\n"])

    return (
        "table ip netpol\ndelete table ip netpol\ntable ip netpol {\n"
        + chain("forward", "Egress", "to", "saddr", "daddr")
        + chain("input", "Egress", "to", "saddr", "daddr")
        + chain("forward", "Ingress", "from", "daddr", "saddr")
        + "}\n"
    )


threading.Thread(target=serve_dns, daemon=True).start()
loaded = None
while True:
    try:
        addresses = dns_records()
        provision_volumes()
        if (rules := firewall()) != loaded:
            subprocess.run(["nft", "-f", "-"], input=rules.encode(), check=True)
            loaded = rules
    except Exception as error:
        print(time.ctime(), repr(error), flush=True)
    time.sleep(1)
