"""Hiera lookups under wrk, beside nginx serving the same bytes."""

from __future__ import annotations

import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from contenders import Ancor
from measure import Word, cpu_of, header, row
from systems import CELL_SIZE, cells_arml
from tools import Tools, from_debian

SECONDS = 5
# nginx runs as one process with Debian's static file settings and, like ancor, no access log.
NGINX = """daemon off; master_process off; pid pid; events {{}}
http {{
  access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .; default_type application/json;
  server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""


def hiera(tools: Tools, scratch: Path) -> None:
    header("Server", "Bytes", "Requests per server CPU second")
    for cells in (1, 1000):
        ancor = Ancor(tools, scratch, cells_arml(cells))
        ancor.plan(cells * CELL_SIZE)
        with ancor.committed():
            name = ancor.json("instance list --role webapp_c0")[0]["name"]
            token = ancor.json("token create master --scope hiera")["token"]
            port = free_port()
            url = f"http://127.0.0.1:{port}/v1/hiera/{name}?without=instances"
            serve = f"serve --no-supervisor --listen 127.0.0.1:{port}".split()
            with serving([tools.ancor, *serve], ancor.variables) as server:
                body, rate = load(server, url, token)
        row(f"ancor, {cells * CELL_SIZE:,} instances", len(body), rate)
    if tools.with_peers:
        port = free_port()
        (scratch / "data").write_bytes(body)
        (scratch / "nginx.conf").write_text(NGINX.format(port=port))
        nginx = from_debian("nginx", "nginx-light")
        with serving([nginx, "-p", scratch, "-c", "nginx.conf", "-e", "stderr"], {}) as server:
            same, rate = load(server, f"http://127.0.0.1:{port}/data", token)
        assert same == body
        row("nginx", len(body), rate)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: Sequence[Word], variables: Mapping[str, str]) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=variables, stdout=quiet, stderr=quiet) as server:
        try:
            yield server.pid
        finally:
            server.terminate()


def load(server: int, url: str, token: str) -> tuple[bytes, float]:
    """One answer, and the middle rate of three runs."""
    body, wrk, rates = fetch(url, token), from_debian("wrk", "wrk"), []
    for _ in range(3):
        before = cpu_of(server)
        line = [wrk, "-t1", "-c32", f"-d{SECONDS}", "-H", f"Authorization: Bearer {token}", url]
        said = subprocess.check_output(line, text=True)
        answered = re.search(r"(\d+) requests in", said)
        assert answered and "Non-2xx" not in said and "errors" not in said, said
        rates.append(int(answered[1]) / (cpu_of(server) - before))
    return body, sorted(rates)[1]


def fetch(url: str, token: str) -> bytes:
    """Waits for the server to listen."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 30
    while True:
        try:
            return bytes(direct.open(request).read())
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
