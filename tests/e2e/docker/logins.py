"""Logs in to PostgreSQL over and over, as the instance's data says, until /tmp/over exists.

It tries every server that the instance imports, and its own. It prints each failure.
"""

import json
import os
import time
from pathlib import Path

import psycopg2  # type: ignore[import-untyped]

begun, over = Path("/tmp/begun"), Path("/tmp/over")
logins = 0
while not over.exists():
    data = json.loads(Path(os.environ["ANCOR_DATA"]).read_text(encoding="utf-8"))
    servers = [member for role in data["imports"].values() for member in role.values()]
    if "sql" in data["exports"]:
        servers.append({"ip_address": os.environ["ANCOR_IP"], **data["exports"]})
    for server in servers:
        channel = server["sql"]
        login = {"user": "app", "password": channel["secrets"]["password"]}
        if channel.get("tls"):
            tls = data["ancor"]["tls"]
            login |= {
                "sslrootcert": tls["ca"],
                "sslcert": tls["cert"],
                "sslkey": tls["key"],
                "sslmode": "verify-full",
            }
        try:
            psycopg2.connect(host=server["ip_address"], port=channel["port"], **login).close()
            logins += 1
        except psycopg2.Error as error:
            print("failed:", error)
    begun.touch()
    time.sleep(0.2)
begun.unlink()
over.unlink()
print(logins, "logins")
