"""A round-robin HTTP balancer over backends.txt.

It never retries, so a backend that is listed too early or removed too late shows as a 502.
With the argument `reload` or `drain`, it passes that order to the running balancer and waits.
"""

import os
import socket
import socketserver
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler

CONTROL = "control.sock"
NOT_FORWARDED = {"connection", "keep-alive", "transfer-encoding", "content-length"}

Backend = tuple[str, int]


class Pool:
    """The backends, and how many requests each has in flight."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.backends: list[Backend] = []
        self.in_flight: Counter[Backend] = Counter()
        self.turn = 0

    def reload(self) -> None:
        with open("backends.txt", encoding="utf-8") as lines:
            backends = [(host, int(port)) for host, port in map(str.split, lines)]
        with self.changed:
            self.backends = backends
            self.changed.wait_for(lambda: set(+self.in_flight) <= set(backends))

    def drain(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not +self.in_flight)

    @contextmanager
    def borrow(self) -> Iterator[Backend]:
        with self.changed:
            self.turn += 1
            backend = self.backends[self.turn % len(self.backends)]
            self.in_flight[backend] += 1
        try:
            yield backend
        finally:
            with self.changed:
                self.in_flight[backend] -= 1
                self.changed.notify_all()


pool = Pool()


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {k: v for k, v in self.headers.items() if k.lower() not in NOT_FORWARDED}
        try:
            with pool.borrow() as backend, closing(HTTPConnection(*backend, timeout=60)) as app:
                app.request(self.command, self.path, body, headers)
                response = app.getresponse()
                content = response.read()
        except (OSError, HTTPException) as error:
            self.send_error(502, explain=repr(error))
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in NOT_FORWARDED:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = forward


class Control(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        {b"reload": pool.reload, b"drain": pool.drain}[self.rfile.readline().strip()]()
        self.wfile.write(b"ok")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


def serve() -> None:
    pool.reload()
    if os.path.exists(CONTROL):
        os.remove(CONTROL)
    control = socketserver.ThreadingUnixStreamServer(CONTROL, Control)
    threading.Thread(target=control.serve_forever, daemon=True).start()
    Server((os.environ["ANCOR_IP"], int(os.environ["ANCOR_PORT_HTTP"])), Proxy).serve_forever()


def give(order: str) -> None:
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(CONTROL)
        control.sendall(order.encode() + b"\n")
        if control.recv(2) != b"ok":
            sys.exit(f"the balancer could not {order}; see its log")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        give(sys.argv[1])
    else:
        serve()
