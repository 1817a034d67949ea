"""The master, as the instance's data has it now."""

import json
import os
from typing import Any

import psycopg2  # type: ignore[import-untyped]


def data() -> dict[str, Any]:
    with open(os.environ["ANCOR_DATA"], encoding="utf-8") as file:
        return dict(json.load(file))


def connect() -> psycopg2.extensions.connection:
    (master,) = data()["imports"]["db"].values()
    tls = {}
    if master["sql"].get("tls"):
        tls = {
            "sslmode": "verify-full",
            "sslrootcert": os.environ["ANCOR_TLS_CA"],
            "sslcert": os.environ["ANCOR_TLS_CERT"],
            "sslkey": os.environ["ANCOR_TLS_KEY"],
        }
    return psycopg2.connect(
        host=master["ip_address"],
        port=master["sql"]["port"],
        password=master["sql"]["secrets"]["password"],
        user="app",
        dbname="app",
        connect_timeout=3,
        **tls,
    )
