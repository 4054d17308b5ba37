"""An OTLP receiver on loopback, over HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

from benchmarks.services import until


def plain(value):
    kind = value.WhichOneof("value")
    return [plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


class Collector:
    def __init__(self):
        self.batches, self.headers = [], []
        self.is_answering = threading.Event()
        self.is_answering.set()

    def Export(self, batch, context=None):  # gRPC calls it by this name
        self.batches.append(batch)
        self.is_answering.wait()
        return messages.ExportTraceServiceResponse()

    def spans(self):
        return [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes={each.key: plain(each.value) for each in span.attributes},
                resource={each.key: plain(each.value) for each in group.resource.attributes},
            )
            for batch in list(self.batches)
            for group in batch.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def trace_of(self, request_id):
        """Waits for a request's own span, and for phases that last until its end."""
        [root] = until(lambda: [s for s in self.spans() if s.attributes.get("gen_ai.response.id") == request_id])

        def phases():
            return sorted((span for span in self.spans() if span.parent == root.id), key=lambda s: (s.start, s.end))

        until(lambda: root.start == root.end or any(span.end == root.end for span in phases()))
        return root, phases()


@contextmanager
def over_http():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            collector.headers.append(self.headers)
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *line):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield collector
        finally:
            collector.is_answering.set()
            server.shutdown()


@contextmanager
def over_grpc():
    import grpc  # It is slow to import, and only a slow test needs it.
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()
