"""/health and /health/live."""

from typing import Any

from django.db import DatabaseError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from requests_app.core.errors import first_line
from requests_app.core.threads import Threads
from requests_app.models import Process

_thread = Threads("health", 1)  # No other work can delay a check, and a flood of checks delays no other work.


@require_safe
async def ready(request: Any) -> JsonResponse:
    if cause := await _find_fault(request.scope["runtime"]):
        return JsonResponse({"status": "unavailable", "detail": cause}, status=503)
    return JsonResponse({"status": "ok"})


@require_safe
async def live(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


async def _find_fault(runtime: Any) -> str | None:
    """The database comes before the engines, because an engine that cannot write its heartbeat looks dead."""
    if runtime.has_started and runtime.clients.is_draining:
        return "This server is shutting down."
    if runtime.write_error:
        return f"The database cannot be written: {describe_failure(runtime.write_error)}."
    try:
        return None if await _thread.run(_has_ready_engine) else "No engine is ready."
    except DatabaseError as error:
        return f"The database cannot be read: {describe_failure(error)}."


def _has_ready_engine() -> bool:
    return Process.objects.engines().living().filter(state=Process.State.READY, pause=None).exists()


def describe_failure(error: Exception) -> str:
    """It hides the driver's own messages, which have no SQLSTATE, because they name hosts and accounts."""
    return "it cannot be reached" if getattr(error.__cause__, "sqlstate", "") is None else first_line(error)
