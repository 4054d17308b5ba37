"""/api/engines/, and the health checks."""

from typing import Any

from django.db import DatabaseError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe
from rest_framework.response import Response

from requests_app.api.base import ApiView
from requests_app.api.control.serializers import EngineSerializer
from requests_app.api.schemas import named, operation, results
from requests_app.core import database, threads
from requests_app.models import Process


class EnginesView(ApiView):
    @operation("list_engines", "List the living engines", results(named("Engine")))
    def get(self, request: Any) -> Response:
        self.caller.require("view_engine")
        engines = Process.objects.engines().living().with_pause().order_by("pk")
        return Response({"results": EngineSerializer(engines, many=True).data})


@require_safe
async def health(request: Any) -> JsonResponse:
    ready = Process.objects.engines().living().filter(state=Process.State.READY, pause=None)
    try:
        if request.scope["runtime"].clients.is_draining:
            cause = "This server is shutting down."
        elif not await threads.streaming.run(ready.exists):
            cause = "No engine is ready."
        elif database.outage.is_on:
            cause = "The database cannot be written."
        else:
            return JsonResponse({"status": "ok"})
    except DatabaseError:
        cause = "The database cannot be read."
    return JsonResponse({"status": "unavailable", "detail": cause}, status=503)


@require_safe
async def live(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})
