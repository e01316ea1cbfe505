"""A web server on loopback for the working directory, with index pages and ranges."""

import base64
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Web(ThreadingHTTPServer):
    """Paths that end with one of `closed` are forbidden. With a `login`, so is any request without it or `query`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.closed, self.asked = f"http://127.0.0.1:{self.server_port}", [], []
        self.login = self.query = None
        self.translate = lambda path: path
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(SimpleHTTPRequestHandler):
    def is_refused(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        basic = f"Basic {base64.b64encode((server.login or '').encode()).decode()}"
        is_known = not server.login or self.headers["Authorization"] == basic or query == server.query
        self.path = server.translate(self.path)
        return not is_known or any(path.rstrip("/").endswith(name) for name in server.closed)

    def do_GET(self):
        self.server.asked.append(self.path)
        if self.is_refused():
            return self.send_error(403)
        path = Path(self.path.partition("?")[0].strip("/"))
        if "Range" not in self.headers or not path.is_file():
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = path.read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_HEAD(self):
        return self.send_error(403) if self.is_refused() else super().do_HEAD()

    def log_message(self, *_):
        pass
