"""The web tier. POST /notes queues a note, GET /notes lists the notes, and / says who answers."""

import os
import signal
import socket
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg2  # type: ignore
import redis  # type: ignore

VERSION = 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/notes":
            return self.answer(f"version {VERSION} on {socket.gethostname()}\n")
        with closing(psycopg2.connect(os.environ["DATABASE_URL"])) as db, db.cursor() as cursor:
            cursor.execute("select text from notes order by id")
            self.answer("".join(f"{text}\n" for (text,) in cursor))

    def do_POST(self) -> None:
        note = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/notes":
            return self.do_GET()
        with redis.Redis(os.environ["REDIS_HOST"]) as queue:
            queue.lpush("notes", note)
        self.answer("queued\n")

    def answer(self, text: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


# A container's first process ignores a signal for which it has no handler.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", 8000), Handler).serve_forever()
