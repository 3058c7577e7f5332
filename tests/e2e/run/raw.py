"""A worker with no library, which answers every pass with a file's text, and `ID` as the pass's id."""

import json
import os
import socket
import sys
from pathlib import Path

protocol, namespace, reply = sys.argv[1:]
connection = socket.socket(socket.AF_UNIX)
connection.connect(os.environ["KUBEBUS_SOCKET"])
feed = {"api_version": "v1", "kind": "ConfigMap", "namespace": namespace, "keys": ["self"]}
connection.sendall(json.dumps({"type": "hello", "protocol": int(protocol), "feeds": [feed]}).encode() + b"\n")
for message in map(json.loads, connection.makefile()):
    if message["type"] == "pass":
        connection.sendall(Path(reply).read_bytes().replace(b"ID", str(message["id"]).encode()) + b"\n")
    elif message["type"] == "ping":
        connection.sendall(b'{"type":"pong"}\n')
    else:
        print("told:", message["unknown"], flush=True)
