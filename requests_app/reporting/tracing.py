"""The switch for OpenTelemetry tracing. While tracing is off, nothing here does any work or imports its libraries."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction

# W3C's version, trace id, parent id and flags. A later version may add fields.
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")

_export: Callable[[Sequence[int]], None] | None = None


def start() -> None:
    """A web process calls this once."""
    global _export
    if settings.TRACING_PROTOCOL:
        from requests_app.reporting.trace_export import TraceExporter

        _export = TraceExporter(settings.TRACING_PROTOCOL).submit


def parent_in(header: str) -> str | None:
    """The `traceparent` to store. As W3C's standard asks, one that is malformed is ignored, and a new trace starts."""
    found = _TRACEPARENT.fullmatch(header.strip()) if settings.TRACING_PROTOCOL else None
    return f"00{found[2]}" if found and not (found[1] == "00" and found[3]) else None


def parent_of_socket(scope: Mapping[str, Any]) -> str | None:
    return parent_in(b",".join(value for name, value in scope["headers"] if name == b"traceparent").decode("latin-1"))


def export_on_commit(requests: Sequence[int]) -> None:
    """Call it with the primary keys of requests as they are settled, which happens exactly once to each."""
    if _export:
        transaction.on_commit(partial(_export, list(requests)), robust=True)
