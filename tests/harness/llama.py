"""llama.cpp's server, by default on the GGUF file that LLAMA_GGUF names."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from benchmarks.services import free_port, program, until
from tests.harness.site import Client


class Llama:
    name = "llama"

    def __init__(self, *flags, model=None):
        self.model = model or os.environ.get("LLAMA_GGUF")
        if not self.model:
            pytest.skip("it needs llama-server, and LLAMA_GGUF to name SmolLM2-135M-Instruct as a GGUF file")
        self.flags, self.port = flags, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = Client(SimpleNamespace(url=self.url), "none")

    def start(self):
        command = [program("llama-server"), "-m", self.model, "-t", "1", "--port", str(self.port)]
        self.process = subprocess.Popen([*command, *self.flags], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        until(lambda: self.process.poll() or (self.client.is_listening() and self.client.answers("/health") == 200))
        assert self.process.poll() is None

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.start()

    def is_idle(self):
        return not any(slot["is_processing"] for slot in self.client.get("/slots").json())
