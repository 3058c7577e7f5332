"""The socket to `kubebus run`. Each job has a thread to itself."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ._context import Unknown
from ._plan import Intent, Json, Target, Value

_MAX_LINE_MIB = 16
_CONNECT_SECONDS = 120

Handler = Callable[[Json, Callable[[Json], Value]], Json]
"""Takes a job and a way to read, and gives the message that ends the job."""


def encode(message: Json) -> bytes:
    line = json.dumps(message, default=_fields, allow_nan=False, ensure_ascii=False).encode() + b"\n"
    if len(line) > _MAX_LINE_MIB << 20:
        raise ValueError(f"the {message['type']} has over {_MAX_LINE_MIB} MiB")
    return line


def _fields(value: object) -> Json:
    if isinstance(value, Intent | Target):
        return vars(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form: {value!r}")


def connect() -> socket.socket:
    """In a pod, the runtime's container may start after this one."""
    path = os.environ.get("KUBEBUS_SOCKET")
    if not path:
        sys.exit(f"error: KUBEBUS_SOCKET is not set; run this as: kubebus run NAME -- python3 {sys.argv[0]}")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
            return connection
        except OSError as error:
            connection.close()
            may_come = isinstance(error, FileNotFoundError | ConnectionRefusedError)
            if not may_come or time.monotonic() > deadline:
                sys.exit(f"error: cannot reach `kubebus run` at {path}: {error}")
        time.sleep(0.1)


class Connection:
    def __init__(self, connection: socket.socket, handle: Handler) -> None:
        self._socket = connection
        self._handle = handle
        self._writing = threading.Lock()
        self._answers: dict[int, SimpleQueue[Json]] = {}
        self._jobs: SimpleQueue[Json] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def serve(self, hello: Json) -> None:
        """Returns when the runtime closes the socket."""
        with self._socket, self._socket.makefile("rb") as lines, contextlib.suppress(ConnectionError):
            self._send(encode(hello))
            for line in lines:
                if line.endswith(b"\n"):
                    self._receive(json.loads(line))

    def _receive(self, message: Json) -> None:
        if message["type"] == "ping":
            self._send(b'{"type":"pong"}\n')
        elif message["type"] != "answer":
            self._answers[message["id"]] = SimpleQueue()
            self._jobs.put(message)
            # A ThreadPoolExecutor would keep the process alive for a job that hangs.
            if not self._idle_threads.acquire(blocking=False):
                threading.Thread(target=self._take_jobs, daemon=True).start()
        elif answers := self._answers.get(message["id"]):
            answers.put(message)

    def _send(self, line: bytes) -> None:
        # `serve` notices a closed socket.
        with self._writing, contextlib.suppress(OSError):
            self._socket.sendall(line)

    def _read(self, job: int, turn: threading.Lock, read: Json) -> Value:
        # An answer names only its job, so threads that share a context take turns.
        with turn:
            if (answers := self._answers.get(job)) is None:
                raise RuntimeError("a Context was used after its pass had ended")
            self._send(encode(read | {"id": job}))
            answer = answers.get()
        if "unknown" in answer:
            raise Unknown(answer["unknown"])
        return answer["result"]

    def _take_jobs(self) -> None:
        while True:
            self._work(self._jobs.get())
            self._idle_threads.release()

    def _work(self, job: Json) -> None:
        number = job["id"]
        try:
            end = encode(self._handle(job, partial(self._read, number, threading.Lock())) | {"id": number})
        except BaseException as error:  # Even `sys.exit` would end only this thread.
            if not isinstance(error, Unknown):
                traceback.print_exc()
            why = f"{type(error).__name__}: {error}"[:2000].encode(errors="replace").decode()
            end = encode({"type": "failure", "id": number, "message": why})
        self._answers.pop(number).put({"unknown": "the pass has ended"})
        self._send(end)
        # Into a pipe, what the job printed would otherwise wait for a full buffer.
        sys.stdout.flush()
