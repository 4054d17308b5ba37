"""An upstream server whose replies a test writes in advance, or computes from each call's body."""

import json
import queue
import select
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "the-upstreams-secret-key"
WAIT = "wait until the caller hangs up"


def text(*parts, counted=True):
    """One event for each part. If `counted`, the events report two tokens for each part."""
    chunks = [{"choices": [{"text": part}]} for part in parts]
    return [chunk | {"timings": {"predicted_n": 2 * n}} if counted else chunk for n, chunk in enumerate(chunks, 1)]


def tokens(ids):
    return [{"choices": [{"token_ids": [token]}]} for token in ids]


def refusal(status, message="No.", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


def finish(tokens, reason="stop"):
    return [
        {"choices": [{"text": "", "finish_reason": reason}]},
        {"choices": [], "usage": {"completion_tokens": tokens}},
    ]


def deltas(*parts):
    """Events of a chat. A part is a text, or a whole delta."""
    return [{"choices": [{"delta": {"content": part} if isinstance(part, str) else part}]} for part in parts]


def end_chat(reason="stop", **usage):
    usage = {"prompt_tokens": 11, "completion_tokens": 7} | usage
    return [{"choices": [{"delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": usage}, b"data: [DONE]\n\n"]


class ScriptedUpstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, kind=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.kind, self.is_down, self.refused_probes = kind, False, 0
        self.play()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def play(self, *scripts):
        """Takes one script for each coming call: a status or a `refusal`, or the events and raw bytes to send."""
        left = list(scripts)
        self.answer(lambda body: left.pop(0))

    def answer(self, script_for):
        self.script_for, self.hang_ups, self.bodies, self.times = script_for, queue.Queue(), [], []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/props":
            return self.start(200, {"default_generation_settings": {"n_ctx": 1000}, "total_slots": 4})
        self.server.refused_probes += self.server.is_down
        status = 503 if self.server.is_down else 200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401
        self.start(status, {"data": [{"id": "its-own-name", "max_model_len": 1000, "owned_by": self.server.kind}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path not in ("/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"):
            return self.start(404, {})
        self.server.bodies.append(body)
        self.server.times.append(time.time())
        script, hang_ups = self.server.script_for(body), self.server.hang_ups
        if isinstance(script, int):
            return self.start(script, {"error": {"message": f"No, {self.headers['Authorization']}"}})
        if isinstance(script, tuple):
            return self.start(*script)
        self.start(200)
        for event in script:
            if event == WAIT:
                hang_ups.put(bool(select.select([self.connection], [], [], 120)[0]))
            else:
                self.wfile.write(event if isinstance(event, bytes) else f"data: {json.dumps(event)}\r\n\r\n".encode())

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def start(self, status, reply=None, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        for part in [json.dumps(reply).encode()] if isinstance(reply, dict) else reply or ():
            self.wfile.write(part)

    def log_message(self, *given):
        pass
