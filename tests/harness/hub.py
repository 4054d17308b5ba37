"""A Hugging Face hub on loopback, which has one model."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "team/model"
FIRST, SECOND = "a" * 40, "b" * 40
ROUTE = re.compile(rf"(?:/api/models)?/{MODEL}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, commits):
        """`commits` has each commit's files, as bytes by name. `main` is the first."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.downloaded = commits, {"main": next(iter(commits))}, []
        self.reported = None  # the commit that a mirror claims to be at
        self.is_gated = self.is_down = False
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(folder / "hub")}
        self.variables |= {"HF_HUB_CACHE": str(folder / "hub/cache"), "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        if self.server.is_down:
            return b""  # the connection closes with no reply
        status, body, headers = self.answer(self.server, ROUTE.fullmatch(self.path.partition("?")[0]))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def answer(self, hub, route):
        if not route or route[2] == (hub.reported or ""):
            return 404, b"", {}
        kind, revision, name = route[1] or "revision", route[2] or "main", route[3]
        commit = hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if kind == "revision":
            return 200, json.dumps({"id": MODEL, "sha": hub.reported or commit}).encode(), {}
        if kind == "tree":
            listing = [{"type": "file", "path": path, "size": len(data), "oid": commit} for path, data in files.items()]
            return 200, json.dumps(listing).encode(), {}
        if hub.is_gated:  # like the real hub, it lists a gated model's files, and refuses only their contents
            return 403 if "Authorization" in self.headers else 401, b"", {"X-Error-Code": "GatedRepo"}
        hub.downloaded.append(name)
        return 200, files[name], {"X-Repo-Commit": commit}

    def log_message(self, *message):
        pass
