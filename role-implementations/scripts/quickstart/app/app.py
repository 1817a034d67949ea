"""The guestbook's pages. GET shows the latest notes, and POST adds one.

`?wait=SECONDS` makes a request slow, to see that a change lets it finish.
"""

from __future__ import annotations

import html
import json
import os
import socket
import socketserver
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

with open(os.environ["ANCOR_DATA"], encoding="utf-8") as file:
    DATA = json.load(file)
NAME = DATA["ancor"]["instance"]
(STORE,) = DATA["imports"]["store"].values()

PAGE = """<!doctype html>
<meta charset="utf-8">
<title>{title}</title>
<h1>{title}</h1>
<form method="post"><input name="note" autofocus> <button>Sign</button></form>
<p>{count} notes, served by {name}.</p>
<ul>{notes}</ul>
"""


def render(note: str | None) -> bytes:
    with socket.create_connection((STORE["ip_address"], STORE["notes"]["port"]), 30) as store:
        store.sendall(json.dumps(note).encode() + b"\n")
        answer = json.load(store.makefile(encoding="utf-8"))
    notes = "".join(f"<li>{html.escape(note)}</li>" for note in answer["latest"])
    title = html.escape(str(DATA["title"]))
    return PAGE.format(title=title, count=answer["count"], name=NAME, notes=notes).encode()


class Pages(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        try:
            time.sleep(min(float(parse_qs(urlsplit(self.path).query).get("wait", ["0"])[0]), 30))
        except ValueError:
            self.send_error(400, explain="wait must be a number of seconds")
            return
        notes = parse_qs(body).get("note")
        page = render(notes[0] if notes else None)
        self.send_response_only(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    do_GET = do_POST = answer


# Not http.server's own, which looks its address up in DNS before it listens.
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


address = (os.environ["ANCOR_IP"], int(os.environ["ANCOR_PORT_HTTP"]))
print(f"{NAME} serves on {address[0]}:{address[1]}", flush=True)
Server(address, Pages).serve_forever()
