"""/api/schema/ and /api/docs/."""

from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.template.loader import render_to_string
from django.urls import set_script_prefix
from rest_framework.response import Response

from requests_app.api.base import ApiView
from requests_app.core import threads


class SchemaView(ApiView):
    get_threads = threads.reports
    routes: Any = None
    _document: Any = None

    def get(self, request: Any) -> Response:
        from requests_app.api.openapi.document import document  # few processes ever need its libraries

        SchemaView._document = SchemaView._document or document(self.routes)
        return Response(SchemaView._document)


class ViewerView(ApiView):
    def get(self, request: Any) -> HttpResponse:
        csrf = "" if self.caller.key or self.caller.token else get_token(request._request)
        page = {"csrf": csrf, "prefix": settings.REINS_PATH_PREFIX}
        return HttpResponse(render_to_string("reins/api_docs.html", page))

    def handle_exception(self, error: Exception) -> Any:
        response, headers = super().handle_exception(error), self.request.headers
        if response.status_code == 401 and "text/html" in headers.get("Accept", "") and "Authorization" not in headers:
            set_script_prefix(settings.REINS_PATH_PREFIX)  # Django keeps it for each thread
            return redirect_to_login(self.request.path, "admin:login")
        return response
