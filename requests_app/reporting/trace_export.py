"""Sends the spans of settled requests to an OTLP collector. The SDK reads its own OTEL_ variables."""

import atexit
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from importlib import import_module
from importlib.metadata import version

from django.core.exceptions import ImproperlyConfigured
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from requests_app.core import database
from requests_app.core.errors import first_line
from requests_app.reporting import spans

FLUSH_SECONDS = 3  # how long a stopping process waits for the collector
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

log = logging.getLogger(__name__)


class TraceExporter:
    """One thread reads the records, and the SDK's own thread sends from a bounded queue. No request waits for them."""

    def __init__(self, protocol: str) -> None:
        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}.trace_exporter")
        defaults = Resource.create({"service.name": "reins", "service.version": version("django-reins")})
        try:
            # The provider is not made the global one, so no library adds spans of its own, which might quote a user.
            self._provider = TracerProvider(
                resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
            )
            self._provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
        except (ValueError, OSError) as error:
            raise ImproperlyConfigured(f"An OTEL_ variable is wrong: {first_line(error)}") from None
        self._tracer = self._provider.get_tracer("reins")
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="tracing")

        # Python starts no thread once it is exiting, so this one waits from the start.
        self._is_exiting = threading.Event()
        self._flusher = threading.Thread(target=self._flush_at_exit, name="tracing flush", daemon=True)
        self._flusher.start()
        atexit.register(self._exit)

    def submit(self, requests: Sequence[int]) -> None:
        self._reader.submit(self._export, requests)

    def _export(self, requests: Sequence[int]) -> None:
        try:
            database.refresh()
            for traceparent, root, phases in spans.read(requests):
                caller = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
                span = self._emit(root, caller, trace.SpanKind.SERVER)
                for phase in phases:
                    self._emit(phase, trace.set_span_in_context(span, Context()), trace.SpanKind.INTERNAL)
        except Exception as error:
            log.warning("Could not trace %d requests: %s: %s", len(requests), type(error).__name__, first_line(error))

    def _emit(self, given: spans.Span, parent: Context, kind: trace.SpanKind) -> trace.Span:
        span = self._tracer.start_span(given.name, parent, kind, given.attributes, start_time=_nanoseconds(given.start))
        if error := given.attributes.get("error.type"):
            span.set_status(trace.StatusCode.ERROR, error)
        span.end(_nanoseconds(max(given.start, given.end)))
        return span

    def _flush_at_exit(self) -> None:
        self._is_exiting.wait()
        self._provider.shutdown()

    def _exit(self) -> None:
        self._is_exiting.set()
        self._flusher.join(FLUSH_SECONDS)


def _nanoseconds(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(microseconds=1) * 1000
