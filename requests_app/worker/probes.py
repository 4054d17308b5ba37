"""Answers an orchestrator's probes about this one engine, from memory, so that no outage elsewhere fails them."""

import json
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from requests_app.models import Process


class ProbeServer(ThreadingTCPServer):
    """/health/live succeeds while the process runs, and /health while its model is loaded and it is not draining."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def start(self, state: Callable[[], str]) -> None:
        self.state = state
        threading.Thread(target=self.serve_forever, name="probes", daemon=True).start()

    def handle_error(self, *request_and_address: Any) -> None:
        """A prober that hangs up early is no fault of the engine."""


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 5  # seconds for which a silent client keeps its thread

    def do_GET(self) -> None:
        state = self.server.state()
        statuses = {"/health/live": 200, "/health": 200 if state == Process.State.READY else 503}
        self.send_response(statuses.get(self.path.partition("?")[0].removesuffix("/"), 404))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"state": state}).encode())

    def log_message(self, *format_and_arguments: Any) -> None:
        """Probes come every few seconds, and would fill the log."""
