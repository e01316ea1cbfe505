"""A stand-in for the Hub on loopback, with the routes that reading a model uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

from tests.support.common import snapshot

REPOSITORY = "me/model"
_ROUTE = re.compile(r"(?:/api/models)?/(?:me/)?model(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?")


class ReadableHub(ThreadingHTTPServer):
    """Has one repository, which also answers without its owner."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.sent = {}, {}, []
        self.before = lambda request: None
        """May give a reply of its own."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main"):
        self.branches[branch] = commit = f"{len(self.commits):040x}"
        self.commits[commit] = snapshot(folder)

    def reply(self, request, body):
        match = _ROUTE.fullmatch(request.path.partition("?")[0])
        revision = unquote(match[2] or "main") if match else ""
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        files, path = self.commits[commit], unquote(match[3] or "")
        if match[1] == "resolve":
            return _file(files.get(path), commit, request.headers.get("Range"))
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        entries += [{"type": "directory", "path": n, "oid": "0"} for n in {n.rpartition("/")[0] for n in files} - {""}]
        if match[1] == "tree":
            is_recursive = "recursive=true" in request.path.lower()
            return 200, [e for e in entries if is_recursive or e["path"].rpartition("/")[0] == path], {}
        if match[1] == "paths-info":
            return 200, [e for e in entries if e["path"] in parse_qs(body.decode())["paths"]], {}
        return 200, {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}, {}


def _file(data, commit, wanted):
    if data is None:
        return 404, {}, {"X-Error-Code": "EntryNotFound"}
    headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
    if not wanted:
        return 200, data, headers
    first, last = map(int, re.findall(r"\d+", wanted))
    return 206, data[first : last + 1], headers


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.before(self) or self.server.reply(self, body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent.append(0 if self.command == "HEAD" else len(data))
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass
