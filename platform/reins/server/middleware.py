"""Runs an operator's own middleware on the event loop, beside the standard middleware."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.core.handlers.exception import convert_exception_to_response
from django.utils.deprecation import MiddlewareMixin
from django.utils.module_loading import import_string

from requests_app.core import threads

_VIEW_HOOKS = ("process_view", "process_exception", "process_template_response")


def needing_threads() -> list[str]:
    """The added middleware that Django would run on a thread, wholly or in part."""
    added = {path: import_string(path) for path in settings.MIDDLEWARE if path not in settings.STANDARD_MIDDLEWARE}
    return [
        path
        for path, kind in added.items()
        if not getattr(kind, "async_capable", False)
        or _has_hooks(kind)
        or any(hasattr(kind, name) for name in _VIEW_HOOKS)
    ]


def chain(view: Callable[..., Any]) -> Any:
    """All of MIDDLEWARE around the view, if none is `needing_threads`. The API's views need no check for CSRF."""
    for path in reversed(settings.MIDDLEWARE):
        with suppress(MiddlewareNotUsed):
            instance = (kind := import_string(path))(inner := convert_exception_to_response(view))
            view = _inline(instance, inner) if _has_hooks(kind) else instance
    return convert_exception_to_response(view)


def _has_hooks(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, MiddlewareMixin)


def _inline(instance: Any, inner: Callable[..., Any]) -> Callable[..., Any]:
    """Django would switch to a thread for each hook. The standard ones use the database only to save a session."""
    before, after = getattr(instance, "process_request", None), getattr(instance, "process_response", None)

    async def run(request: Any) -> Any:
        response = (before and before(request)) or await inner(request)
        session = getattr(request, "session", None)
        if after and session is not None and (session.modified or session.session_key):
            return await threads.authentication.run(after, request, response)
        return after(request, response) if after else response

    return run
