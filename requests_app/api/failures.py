"""Turns every failure of an API call into a JSON reply."""

import re
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views import defaults
from rest_framework import exceptions

from requests_app.api.anthropic.views import MessagesProtocol
from requests_app.api.base import error_response
from requests_app.api.ollama.protocols import OllamaProtocol
from requests_app.core.errors import ApiError, as_api_error, internal_error, malformed, quoted

_OLLAMA_PATHS = re.compile("/api/(chat|generate|embed|embeddings|tags|show|ps|version|pull|blobs|status|me)(/|$)")


def handle_exception(error: Exception, context: dict[str, Any]) -> JsonResponse:
    if isinstance(error, exceptions.MethodNotAllowed):
        allowed = ", ".join(context["view"].allowed_methods)
        error = ApiError("method_not_allowed", f"{error.detail} This route takes {allowed}.")
    elif isinstance(error, exceptions.PermissionDenied):  # a staff login that failed its CSRF check
        error = ApiError("permission_denied", str(error.detail))
    return error_response(as_api_error(error), context["view"].protocol)


def refuse(request: HttpRequest, error: ApiError) -> JsonResponse:
    """For a call that has reached no view, so that only its path says which API it speaks."""
    if _OLLAMA_PATHS.match(request.path_info):
        return error_response(error, OllamaProtocol)  # type: ignore[type-abstract]
    is_anthropic = request.path_info.startswith("/v1/messages")
    return error_response(error, MessagesProtocol) if is_anthropic else error_response(error)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if not _is_api(request):
        return defaults.bad_request(request, exception)
    return refuse(request, malformed(exception))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path_info.startswith(("/admin", "/static/")):
        return defaults.page_not_found(request, exception)
    return refuse(request, ApiError("not_found", f"There is no route {quoted(request.path)}. The API is under /v1."))


def server_error(request: HttpRequest) -> HttpResponse:
    if not _is_api(request):
        return defaults.server_error(request)
    return refuse(request, internal_error())


def _is_api(request: HttpRequest) -> bool:
    return re.match(settings.API_PATHS, request.path_info) is not None
