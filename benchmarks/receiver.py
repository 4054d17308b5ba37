"""A server on loopback that receives webhooks."""

import json
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


class Receiver(ThreadingHTTPServer):
    """`answer` gives the status for each event, and may take its time."""

    request_queue_size = 128

    def __init__(self, answer: Callable[[dict[str, Any]], int] = lambda event: 200) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}/events"
        self.calls: list[tuple[str, dict[str, str], bytes]] = []  # the path, headers and body of every attempt
        self.taken: list[dict[str, Any]] = []  # the events that it has answered with a 2xx

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error: Any) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *request: Any) -> None:
        """A sender that is killed leaves half a call behind."""

    def heard(self) -> set[tuple[str, str]]:
        """The type of each event that it has taken, with the id that the event is about."""
        return {(event["type"], event["data"]["id"]) for event in list(self.taken)}


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        event = json.loads(body := self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, dict(self.headers), body))
        if (status := self.server.answer(event)) < 300:
            self.server.taken.append(event)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments: Any) -> None:
        pass
