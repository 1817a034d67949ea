"""Answers a request over mutual TLS if its role, its password and its token are all accepted."""

import json
import os
import socket
import socketserver
import ssl


class Request(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with open(os.environ["ANCOR_DATA"], encoding="utf-8") as file:
            data = json.load(file)
        context = ssl.create_default_context(
            ssl.Purpose.CLIENT_AUTH, cafile=os.environ["ANCOR_TLS_CA"]
        )
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(os.environ["ANCOR_TLS_CERT"], os.environ["ANCOR_TLS_KEY"])
        with context.wrap_socket(self.request, server_side=True) as connection:
            path = connection.recv(4096).split()[1].decode()
            role = connection.getpeercert()["subject"][0][0][1]
            own = data["exports"]["http"]
            accepted = own["accepted_secrets"]
            paths = [
                f"/{password}/{token}"
                for password in accepted["password"]
                for token in accepted["token"]
            ]
            is_accepted = path == "/up" or (role in own["allowed_roles"] and path in paths)
            connection.sendall(b"HTTP/1.0 %d \r\n\r\n" % (200 if is_accepted else 403))
            connection.shutdown(socket.SHUT_WR)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, *_: object) -> None:
        pass


Server((os.environ["ANCOR_IP"], int(os.environ["ANCOR_PORT_HTTP"])), Request).serve_forever()
