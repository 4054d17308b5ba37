"""An upstream server whose replies a test writes in advance. Like llama.cpp's, it gives text and no token ids."""

import json
import queue
import select
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "the-upstreams-secret-key"
WAIT = "wait until the caller hangs up"


def text(*parts, counted=True):
    """One event for each part. If `counted`, the events report two tokens for each part."""
    chunks = [{"choices": [{"text": part}]} for part in parts]
    return [chunk | {"timings": {"predicted_n": 2 * n}} if counted else chunk for n, chunk in enumerate(chunks, 1)]


def finish(tokens, reason="stop"):
    return [
        {"choices": [{"text": "", "finish_reason": reason}]},
        {"choices": [], "usage": {"completion_tokens": tokens}},
    ]


class ScriptedUpstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.scripts, self.hang_ups, self.bodies = [], queue.Queue(), []
        self.is_down, self.refused_probes = False, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def play(self, *scripts):
        """Takes one script for each coming call: a status to refuse it with, or the events to send."""
        self.scripts, self.hang_ups, self.bodies = list(scripts), queue.Queue(), []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.refused_probes += self.server.is_down
        status = 503 if self.server.is_down else 200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401
        self.start(status, {"data": [{"id": "its-own-name", "max_model_len": 1000}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            return self.start(404, {})
        self.server.bodies.append(body)
        script = self.server.scripts.pop(0)
        if isinstance(script, int):
            return self.start(script, {"error": {"message": f"No, {self.headers['Authorization']}"}})
        self.start(200)
        for event in script:
            if event == WAIT:
                self.server.hang_ups.put(bool(select.select([self.connection], [], [], 120)[0]))
            else:
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

    def start(self, status, reply=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"" if reply is None else json.dumps(reply).encode())

    def log_message(self, *given):
        pass
