"""A web server of the tests' own, on loopback."""

import contextlib
import http.server
import threading
from urllib.parse import unquote


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        kind, _, rest = self.path[1:].partition("/")
        status = {"file": 200, "endless": 200, "slow": 200, "to": 302, "loop": 302}.get(kind, 404)
        self.send_response(status)
        if status == 302:
            self.send_header("Location", unquote(rest) if kind == "to" else self.path)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if kind == "file":
                self.wfile.write(self.server.file)
            for _ in range(600 if kind in ("endless", "slow") else 0):
                self.wfile.write(bytes(100_000 if kind == "endless" else 1))
                if self.server.closing.wait(0.1 if kind == "slow" else 0):
                    break

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(file):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.file, server.requests, server.closing = file, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
