"""Downloads by the real Hugging Face client, from a small mirror on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same weights"}


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body)

    def do_HEAD(self):
        listing = [{"type": "file", "path": name, "size": len(data), "oid": HELD} for name, data in FILES.items()]
        pages = {f"/a/b/resolve/{at}/{name}": data for name, data in FILES.items() for at in ("main", HELD)}
        pages["/api/models/a/b/revision/main"] = json.dumps({"id": "a/b", "sha": self.server.latest}).encode()
        pages[f"/api/models/a/b/tree/{HELD}"] = json.dumps(listing).encode()
        body = pages.get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        return body


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def locate(model, mirror, home, **variables):
    """In a process of its own, because the client reads its settings when it is imported."""
    code = f"from inference.models.checkpoint import locate; print(locate({model!r}))"
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HOME": str(home)}
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return subprocess.run([sys.executable, "-c", code], env=ours | variables, capture_output=True, text=True)


@pytest.mark.parametrize("latest", [HELD, NEWER])
def test_a_mirror_gives_the_commit_that_it_holds_which_then_loads_offline(mirror, tmp_path, latest):
    mirror.latest = latest
    for variables in {}, {"HF_HUB_OFFLINE": "1"}:
        found = locate("a/b", mirror, tmp_path, **variables)
        assert found.returncode == 0, found.stderr
        files = {path.name: path.read_bytes() for path in Path(found.stdout.strip()).iterdir()}
        assert files == {"config.json": b"{}", "model.safetensors": b"weights"}


def test_a_model_that_the_mirror_lacks_is_refused_with_its_answer(mirror, tmp_path):
    mirror.latest = HELD
    refusal = locate("a/other", mirror, tmp_path).stderr.rpartition("ModelError: ")[2]
    assert "could not be downloaded" in refusal
    assert "404" in refusal
