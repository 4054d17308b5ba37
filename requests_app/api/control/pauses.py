"""/api/pause/ and /api/resume/. Each answers with the pauses that are then in force."""

from collections.abc import Callable
from typing import Any

from rest_framework.response import Response

from requests_app.admission.fields import Boolean, Name
from requests_app.api.base import ApiView
from requests_app.api.control.aborts import NoteBody
from requests_app.api.control.serializers import PauseSerializer
from requests_app.auth.callers import Actor
from requests_app.core import limits, threads
from requests_app.core.writer import write_urgent
from requests_app.models import Pause
from requests_app.operations import pauses


class PauseBody(NoteBody):
    refuses_null = ("all", "user", "key", "engine")

    all = Boolean()
    user = Name(limits.NAME_LENGTH)
    key = Name(limits.NAME_LENGTH)
    engine = Name(limits.NAME_LENGTH)


class ResumeView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any) -> Response:
        return self._change(pauses.resume)

    def _change(self, change: Callable[[pauses.Selector, Actor], bool]) -> Response:
        self.caller.require("pause")
        selector = PauseBody.read(self.read_body())
        actor = self.caller.as_actor(selector.pop("note", ""))
        write_urgent(change, selector, actor)
        return _in_force()


class PauseView(ResumeView):
    def get(self, request: Any) -> Response:
        self.caller.require("view_pause")
        return _in_force()

    def post(self, request: Any) -> Response:
        return self._change(pauses.pause)


def _in_force() -> Response:
    return Response({"results": PauseSerializer(Pause.in_force(), many=True).data})
