"""A registry on loopback that asks for a login, and sends its blobs from another address as large ones do."""

import base64
import contextlib
import http.server
import threading
from functools import partial
from urllib.parse import parse_qs, urlsplit

from harness.images import as_json

LOGIN = base64.b64encode(b"ada:pass:word").decode()
IDENTITY_TOKEN = "identity"


class PrivateRegistry(contextlib.ExitStack):
    def __init__(self, descriptor, blobs, *, scheme="Bearer"):
        """It has the one image `lab/tool:1`."""
        super().__init__()
        self.blobs = blobs | {"1": blobs[descriptor["digest"]]}
        self.scheme = scheme
        self.downloads = []
        """Each is the digest that was asked of the store, with the request's Authorization."""
        self.breaks_left = 0
        """This many downloads are still to be cut short."""
        self.host = self._serve(self._answer_as_registry)
        self._store = self._serve(self._answer_as_store)

    def _serve(self, answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                code, headers, body = answer(self)
                self.send_response(code)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def handle(self):
                """Like a real registry, it answers a TLS greeting at once, and in plain text."""
                if self.rfile.peek(1)[:1] == b"\x16":
                    self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                else:
                    super().handle()

            def log_message(self, *_):
                pass

        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        self.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    def _answer_as_registry(self, request):
        given = request.headers["Authorization"]
        _, _, path, query, _ = urlsplit(request.path)
        if path == "/token":
            fields = parse_qs(query or request.rfile.read(int(request.headers["Content-Length"])).decode())
            is_known = given == f"Basic {LOGIN}" or fields.get("refresh_token") == [IDENTITY_TOKEN]
            is_granted = is_known and fields["scope"] == ["repository:lab/tool:pull"]
            return 200, {}, as_json({"access_token": "granted" if is_granted else "anonymous"})
        if given != ("Bearer granted" if self.scheme == "Bearer" else f"Basic {LOGIN}"):
            challenge = f'{self.scheme} realm="http://{self.host}/token",service="lab"'
            return 401, {"WWW-Authenticate": challenge}, as_json({"errors": [{"message": "access denied"}]})
        kind, name = path.split("/")[-2:]
        if name not in self.blobs:
            return 404, {}, as_json({"errors": [{"message": "manifest unknown"}]})
        if kind == "blobs":
            return 307, {"Location": f"http://{self._store}/{name}"}, b""
        return 200, {}, self.blobs[name]

    def _answer_as_store(self, request):
        self.downloads.append((request.path[1:], request.headers["Authorization"]))
        blob = self.blobs[request.path[1:]]
        self.breaks_left -= 1
        return 200, {"Content-Length": len(blob)}, blob[:10] if self.breaks_left >= 0 else blob
