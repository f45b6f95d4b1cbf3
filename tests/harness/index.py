"""A package index on loopback, with real wheels and source packages made on the spot."""

import base64
import functools
import http.server
import io
import ssl
import subprocess
import tarfile
import threading
import zipfile

from harness.lab import BIN

WHEELHOUSE = BIN.parent / "wheels"
"""Real packages, fetched by scripts/test."""


def _secured(listener, certificate):
    key = certificate.with_suffix(".key")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=index"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:false"
    words = [*request.split(), *extensions.split(), "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *words], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context.wrap_socket(listener, server_side=True)


class Index:
    def __init__(self, lab, name="index", login=None, is_secure=False):
        """With a `login`, such as "user:password", it answers only requests that carry it.

        A secure one speaks HTTPS, and no machine trusts its `certificate`.
        """
        authorization = login and f"Basic {base64.b64encode(login.encode()).decode()}"
        self.folder = lab.root / name
        self.folder.mkdir()
        self.requests = requests = []
        self.denied = denied = set()
        self.is_open = is_open = threading.Event()
        is_open.set()

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.path)
                if self.path != "/pip/":  # An agent asks for this to learn whether the index answers.
                    is_open.wait()
                if self.path.startswith("/forbidden") or self.path in denied:
                    self.send_error(403)
                elif authorization and self.headers["Authorization"] != authorization:
                    self.send_error(401)
                else:
                    super().do_GET()

            def log_message(self, *_):
                pass

        server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=self.folder)
        )
        if is_secure:
            self.certificate = lab.root / f"{name}.pem"
            server.socket = _secured(server.socket, self.certificate)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for undo in (server.server_close, server.shutdown, is_open.set):
            lab.cleanup.callback(undo)
        self.url = f"{'https' if is_secure else 'http'}://127.0.0.1:{server.server_port}"
        self.url_with_login = self.url.replace("//", f"//{login}@") if login else self.url
        self.offer(WHEELHOUSE)

    def offer(self, folder):
        for wheel in folder.glob("*.whl"):
            if not (place := self._place(wheel.name)).exists():
                place.symlink_to(wheel)

    def wheel(self, name, version, requires=(), code="", tag="py3-none-any", more=None, extras=()):
        """`more` has other files of the wheel, by their paths."""
        info = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        needs += "".join(f"Provides-Extra: {each}\n" for each in extras)
        files = {
            f"{name}/__init__.py": f"VERSION = {version!r}\n{code}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            **(more or {}),
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
        with zipfile.ZipFile(path := self._place(f"{name}-{version}-{tag}.whl"), "w") as archive:
            for member, text in files.items():
                archive.writestr(member, text)
        return path

    def source(self, name, version, setup):
        """`setup` is code that runs when it is built, and may write `name.py`."""
        call = f"\nimport setuptools as s\ns.setup(name={name!r}, version={version!r}, py_modules=[{name!r}])"
        files = {
            "setup.py": setup + call,
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n",
        }
        with tarfile.open(self._place(f"{name}-{version}.tar.gz"), "w:gz") as archive:
            for member, text in files.items():
                entry = tarfile.TarInfo(f"{name}-{version}/{member}")
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))

    def _place(self, file_name):
        (folder := self.folder / file_name.partition("-")[0].replace("_", "-").lower()).mkdir(exist_ok=True)
        return folder / file_name
