"""/api/engines/"""

from typing import Any

from rest_framework.response import Response

from requests_app.api.base import ApiView
from requests_app.api.control.serializers import EngineSerializer
from requests_app.api.schemas import named, operation, results
from requests_app.models import Process


class EnginesView(ApiView):
    @operation("list_engines", "List the living engines", results(named("Engine")))
    def get(self, request: Any) -> Response:
        self.caller.require("view_engine")
        engines = Process.objects.engines().living().with_pause().order_by("pk")
        return Response({"results": EngineSerializer(engines, many=True).data})
