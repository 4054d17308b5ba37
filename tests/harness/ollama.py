"""Ollama's server, with its own folder of models."""

import hashlib
import os
import subprocess
from types import SimpleNamespace

from benchmarks.services import free_port, program, until
from tests.harness.site import Client


class Ollama:
    def __init__(self, folder):
        self.url = f"http://127.0.0.1:{free_port()}"
        self.client = Client(SimpleNamespace(url=self.url), "none")
        variables = {"HOME": str(folder), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        with (folder / "ollama.log").open("w") as log:
            self.process = subprocess.Popen(
                [program("ollama"), "serve"], env=os.environ | variables, stdout=log, stderr=log
            )
        until(lambda: self.client.is_listening())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()  # it then stops its runners
        self.process.wait()

    def create(self, name, path, **fields):
        digest = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
        self.client.post(f"/api/blobs/{digest}", content=path.read_bytes()).raise_for_status()
        model = {"model": name, "files": {path.name: digest}, "parameters": {"num_thread": 1}, "stream": False}
        self.client.post("/api/create", json=model | fields).raise_for_status()
