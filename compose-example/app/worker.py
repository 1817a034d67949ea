"""Moves notes from the queue to the database, and keeps trying while either is down."""

import os
import signal
import sys
import time
from contextlib import closing

import psycopg2  # type: ignore
import redis  # type: ignore


def work() -> None:
    queue = redis.Redis(os.environ["REDIS_HOST"], socket_timeout=5)
    with closing(psycopg2.connect(os.environ["DATABASE_URL"])) as db, db.cursor() as cursor:
        db.autocommit = True
        cursor.execute("create table if not exists notes (id serial, text text)")
        while True:
            popped = queue.brpop(["notes"], timeout=2)
            if popped is None:
                continue
            try:
                cursor.execute(
                    "insert into notes (text) values (%s)", [popped[1].decode(errors="replace")]
                )
            except psycopg2.Error:
                queue.rpush("notes", popped[1])
                raise


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
while True:
    try:
        work()
    except (psycopg2.Error, redis.RedisError) as error:
        print(error, flush=True)
        time.sleep(1)
