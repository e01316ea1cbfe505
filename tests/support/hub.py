"""A stand-in for the Hub on loopback, with the routes that a push uses."""

import base64
import hashlib
import json
import re
import threading
from contextlib import suppress
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_onlyTheStandInKnowsThis"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created, self.branches, self.objects, self.uploads, self.messages = None, {"main": {}}, {}, [], []
        self.failure = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, method, path, body):
        route, _, query = path.partition("?")
        if route == "/api/repos/create":
            self.created = self.created or json.loads(body)
            return {"url": f"{self.url}/me/model"}
        if route.endswith("/objects/batch"):
            return {"objects": [item | self._upload_action(item["oid"]) for item in json.loads(body)["objects"]]}
        if "/xet-write-token/" in route:
            return {"casUrl": f"{self.url}/cas", "accessToken": TOKEN, "exp": 2**32}
        if method == "PUT":
            self.uploads.append(oid := hashlib.sha256(body).hexdigest())
            self.objects[oid] = body
            return {}
        if re.fullmatch(r"/api/models/me/model(/revision/.+)?", route):  # Old clients ask here for the list of files.
            files = self.branches[unquote(route.partition("/revision/")[2]) or "main"]
            return {"id": "me/model", "sha": "0" * 40, "siblings": [{"rfilename": name} for name in files]}
        if match := re.fullmatch(r"/api/models/me/model/(\w+)/(.+)", route):
            return getattr(self, f"_{match[1]}")(unquote(match[2]), body, query)
        return {} if route == "/api/validate-yaml" else None

    def _upload_action(self, oid):
        return {} if oid in self.objects else {"actions": {"upload": {"href": f"{self.url}/lfs/{oid}"}}}

    def _branch(self, name, *_):
        self.branches.setdefault(name, dict(self.branches["main"]))
        return {}

    def _tree(self, branch, *_):
        return [
            {"type": "file", "path": name, "size": len(data), "oid": "0"}
            for name, data in self.branches[branch].items()
        ]

    def _preupload(self, _, body, query):
        modes = {
            file["path"]: "lfs" if file["path"].endswith("safetensors") else "regular"
            for file in json.loads(body)["files"]
        }
        ignored = self.branches["main"].get(".gitignore", b"").decode()
        return {
            "files": [{"path": p, "uploadMode": mode, "shouldIgnore": fnmatch(p, ignored)} for p, mode in modes.items()]
        }

    def _commit(self, branch, body, query):
        is_request = "create_pr" in query
        files = (
            self.branches.setdefault("refs/pr/1", dict(self.branches[branch])) if is_request else self.branches[branch]
        )
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                self.messages.append(value["summary"])
            elif kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    self.objects[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        request = {"pullRequestUrl": f"{self.url}/me/model/discussions/1"} if is_request else {}
        return {"commitUrl": f"{self.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40, **request}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorised = self.command == "PUT" or self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status = self.server.failure(self.command, self.path) or (200 if authorised else 401)
        # An error that echoes the credentials, as a careless proxy's might.
        reply = (
            self.server.answer(self.command, self.path, body)
            if status == 200
            else {"error": str(self.headers.get("Authorization"))}
        )
        data = json.dumps(reply or ([] if reply == [] else {})).encode()
        self.send_response(404 if reply is None else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with suppress(ConnectionError):  # Some tests end the client first.
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
