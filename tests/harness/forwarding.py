"""A small web server for jobs to run, and the means to reach it through `harvester forward`."""

import http.client
import re
import sys

from harness.waiting import DEADLINE_S, until

SERVER = """
import http.server, os, socket, sys

host, port = sys.argv[1], int(sys.argv[2])
served = 0
is_sick = False

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        global served, is_sick
        if self.path == "/exit":
            print("leaving", flush=True)
            os._exit(0)
        is_sick |= self.path == "/sicken"
        served += self.path == "/"
        machine = open(os.environ["HARVESTER_MACHINE_FILE"]).read()
        self.answer(503 if is_sick and self.path == "/health" else 200, f"{machine} {served}".encode())

    def do_POST(self):
        self.answer(200, self.rfile.read(int(self.headers["Content-Length"]))[::-1])

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

class Server(http.server.ThreadingHTTPServer if sys.argv[3:] != ["serial"] else http.server.HTTPServer):
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

server = Server((host, port), Handler)
print("listening", flush=True)
server.serve_forever()
"""
"""It answers with its machine, and with the number of requests for `/` that this process has had."""


def serve(member, *flags, host="127.0.0.1", port=8000, more=()):
    """Submits the server, and returns the job's id."""
    member.lab.write({"server.py": SERVER})
    return member.submit("--python", sys.executable, *flags, "server.py", host, port, *more)


class Forward:
    def __init__(self, member, *arguments):
        self.command = member.harvester("forward", *arguments)
        until(lambda: "\n" in self.command.out or self.command.process.poll() is not None, "an address")
        address = re.fullmatch(r"127\.0\.0\.1:(\d+)\n", self.command.out)
        assert address, self.command.err
        self.port = int(address[1])

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE_S)
        connection.connect()
        return connection

    def get(self, path="/"):
        connection = self.connect()
        try:
            return get(connection, path)
        finally:
            connection.close()

    def machine(self):
        return self.get("/machine").split()[0]


def get(connection, path="/"):
    connection.request("GET", path)
    return connection.getresponse().read().decode()
