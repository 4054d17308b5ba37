"""Renders an open page again, for the parts that its template marks with `{% live %}`.

Django's lists and read-only pages are marked already. The page's view is called again and again, so a GET must change
nothing. The feed sends the parts that differ, and `morph.js` applies them.
"""

from typing import Any

from django.conf import settings
from django.contrib.messages.storage import default_storage
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, QueryDict
from django.template.response import TemplateResponse
from django.urls import resolve

from requests_app.core.errors import ApiError, invalid

REFUSALS = {
    403: ("permission_denied", "You may no longer see this page."),
    404: ("not_found", "What this page shows has been deleted."),
}
CHANGED = ("invalid_value", "This page is out of date. Reload it.")


def read(http: HttpRequest, path: str, query: str) -> dict[str, str]:
    """Each part's HTML, by its id. `http` is the socket's handshake, with its user. The view checks their rights."""
    http.path, http.path_info = path, path.removeprefix(settings.REINS_PATH_PREFIX)
    http.GET, http.META["QUERY_STRING"] = QueryDict(query), query
    http._messages = default_storage(http)  # type: ignore[attr-defined]  # It is never saved, so none is used up.
    try:
        http.resolver_match = match = resolve(http.path_info)
        if not (match.namespace == "admin" or match.url_name in ("account", "playground")):
            raise invalid("path", "is not a page of the console")
        response: Any = match.func(http, *match.args, **match.kwargs)
    except (Http404, PermissionDenied) as refusal:
        raise ApiError(*REFUSALS[404 if isinstance(refusal, Http404) else 403]) from None
    if response.status_code != 200 or not isinstance(response, TemplateResponse):
        raise ApiError(*REFUSALS.get(response.status_code, CHANGED))
    parts: dict[str, str] = {}
    # The frame around the page is left out. A real CSRF token would differ each time, so feed.js puts one in.
    response.context_data = (response.context_data or {}) | {"live_parts": parts, "navigation": None, "csrf_token": "-"}
    response.render()
    return parts
