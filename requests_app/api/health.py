"""/health and /health/live."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from django.db import DatabaseError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from requests_app.api.protocol import Protocol
from requests_app.auth import local
from requests_app.auth.callers import Caller
from requests_app.core import database, threads
from requests_app.core.errors import ApiError, first_line
from requests_app.core.sharing import owner
from requests_app.core.threads import Threads
from requests_app.models import Process
from requests_app.reporting.models import model_states


class _EngineCheck:
    """It has a thread of its own, so no other work delays it. Calls that wait together share the next query."""

    def __init__(self) -> None:
        self._thread, self._lock = Threads("health", 1), asyncio.Lock()
        self._started_at = -1.0
        self._fault: str | None = None
        self.models: dict[str, str] = {}  # the state of each model that has a config file, aliases or fallbacks

    async def find_fault(self) -> str | None:
        asked_at = time.monotonic()
        database.circuit_breaker.require()  # the call that has the lock may be waiting for a frozen database
        async with self._lock:
            if self._started_at <= asked_at:
                started_at = time.monotonic()
                is_serving, self.models = await self._thread.run(_read_engines)
                self._fault = None if is_serving else "No engine is ready."
                self._started_at = started_at
            return self._fault


_engines = _EngineCheck()


@require_safe
async def ready(request: Any) -> JsonResponse:
    cause = await _find_fault(request.scope["runtime"])
    reply: dict[str, Any] = {"status": "unavailable" if cause else "ok"}
    if await _is_operator(request):
        reply |= ({"detail": cause} if cause else {}) | ({"models": _engines.models} if _engines.models else {})
    return JsonResponse(reply, status=503 if cause else 200)


@require_safe
async def live(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


async def _is_operator(request: Any) -> bool:
    """A key that is wrong, or that cannot be checked just now, counts as none, since the status must always come."""
    with suppress(ApiError, DatabaseError):
        if (secret := Protocol.read_credentials(request)) or local.is_local(request.scope):
            owner.set("health")  # so that it takes turns with a flood of wrong keys on other routes
            return await threads.authentication.run(
                lambda: (Caller.with_key(secret) if secret else Caller.local()).can("view_engine")
            )
    return False


async def _find_fault(runtime: Any) -> str | None:
    """The database comes before the engines, because an engine that cannot write its heartbeat looks dead."""
    if runtime.has_started and runtime.clients.is_draining:
        return "This server is shutting down."
    if runtime.write_error:
        return f"The database cannot be written: {describe_failure(runtime.write_error)}."
    try:
        return await _engines.find_fault()
    except DatabaseError as error:
        return f"The database cannot be read: {describe_failure(error)}."


def _read_engines() -> tuple[bool, dict[str, str]]:
    states = {name: model.state for name, model in model_states().items() if model.aliases is not None}
    return Process.objects.serving().shared().exists(), states


def describe_failure(error: Exception) -> str:
    """It hides the driver's own messages, which have no SQLSTATE, because they name hosts and accounts."""
    return "it cannot be reached" if getattr(error.__cause__, "sqlstate", "") is None else first_line(error)
