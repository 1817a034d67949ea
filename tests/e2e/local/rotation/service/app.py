"""Logs in to every member of `store` again and again, and appends each outcome to `results`.

`app.py once DATA` does so once, with the data in that file. `app.py settle` returns once no request
uses earlier data.
"""

import fcntl
import json
import os
import socket
import ssl
import sys
import time


def log_in(path: str) -> list[str]:
    with open(path, encoding="utf-8") as file:
        data = json.load(file)
    tls = data["ancor"]["tls"]
    context = ssl.create_default_context(cafile=tls["ca"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.load_cert_chain(tls["cert"], tls["key"])
    outcomes = []
    for member in data["imports"]["store"].values():
        address, http = member["ip_address"], member["http"]
        try:
            with context.wrap_socket(
                socket.create_connection((address, http["port"])), server_hostname=address
            ) as it:
                it.sendall(
                    f"GET /{http['secrets']['password']}/{data['token']} HTTP/1.0\r\n\r\n".encode()
                )
                outcomes.append(it.recv(4096).split()[1].decode())
        except (OSError, IndexError) as error:
            outcomes.append(repr(error))
    return outcomes


if sys.argv[1:2] == ["once"]:
    print(*log_in(sys.argv[2]))
    sys.exit()
while True:
    with open("results", "a", encoding="utf-8") as results:
        fcntl.flock(results, fcntl.LOCK_EX)
        if sys.argv[1:] == ["settle"]:
            break
        print(*log_in(os.environ["ANCOR_DATA"]), sep="\n", file=results)
    time.sleep(0.02)
