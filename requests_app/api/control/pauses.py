"""/api/pause/ and /api/resume/. Each answers with the pauses that are then in force."""

from collections.abc import Callable
from typing import Any

from rest_framework.response import Response

from requests_app.api.aborts import Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control.serializers import PauseSerializer
from requests_app.api.schemas import named, operation, results
from requests_app.auth.callers import Actor
from requests_app.core import threads
from requests_app.core.writer import write_urgent
from requests_app.models import Pause
from requests_app.operations import pauses


class PauseBody(NoteBody):
    refuses_null = ("all", "user", "key", "engine")

    all: bool | None = None
    user: Name | None = None
    key: Name | None = None
    engine: Name | None = None


class ResumeView(ApiView):
    post_threads = threads.aborts

    @operation("resume", "Lift a pause", results(named("Pause")), PauseBody, {"all": True})
    def post(self, request: Any) -> Response:
        return self._change(pauses.resume)

    def _change(self, change: Callable[[pauses.Selector, Actor], bool]) -> Response:
        self.caller.require("pause")
        selector = PauseBody.read(self.read_body()).given()
        actor = self.caller.as_actor(selector.pop("note", ""))
        write_urgent(change, selector, actor)
        return _in_force()


class PauseView(ResumeView):
    @operation("list_pauses", "List the pauses in force", results(named("Pause")))
    def get(self, request: Any) -> Response:
        self.caller.require("view_pause")
        return _in_force()

    @operation("pause", "Pause", results(named("Pause")), PauseBody, {"user": "NAME"})
    def post(self, request: Any) -> Response:
        return self._change(pauses.pause)


def _in_force() -> Response:
    return Response({"results": PauseSerializer(Pause.in_force(), many=True).data})
