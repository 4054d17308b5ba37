"""POST /v1/abort_requests."""

import secrets
from typing import Any

from rest_framework.response import Response

from requests_app import aborting, lifecycle, limits, threads
from requests_app.admission.fields import Boolean, StrictSerializer, Strings, Text
from requests_app.api.base import ApiView
from requests_app.changes import Cause
from requests_app.errors import ApiError, invalid
from requests_app.models import Request
from requests_app.writer import abort_now


class NoteBody(StrictSerializer):
    refuses_unknown_fields = True

    note = Text(limits.NOTE_LENGTH)


class AbortBody(NoteBody):
    req_ids = Strings(limits.ABORT_NAMES)
    stop_all = Boolean()
    abort_all = Boolean()


class AbortView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any) -> Response:
        body = AbortBody.read(self.read_body())
        names, everything = body.get("req_ids"), body.get("stop_all", body.get("abort_all"))
        if body.get("abort_all", everything) != everything:
            raise invalid("abort_all", "is another name for `stop_all`, and contradicts it")
        if everything and names:
            raise invalid("stop_all", "cannot be true when `req_ids` names requests")
        if not everything and not names:
            raise ApiError("missing_field", "Name the requests in `req_ids`, or send `stop_all: true`.", "req_ids")

        cause = Cause.requested(self.caller.user, Request.Via.API, body.get("note", ""))
        if names:
            outcome = abort_now(aborting.abort_named, names, self.caller.abortable(), self.caller.own(), cause)
        else:
            outcome = aborting.Outcome(abort_now(lifecycle.abort, self.caller.abortable(), cause))
        result = {
            "aborted": [
                {"request_id": f"{stopped.public_id}_{index}", "output_token_count": count}
                for stopped in outcome.stopped
                for index, count in stopped.choices.items()
            ],
            "not_found": outcome.not_found,
            "already_finished": [{"request_id": name, "status": s} for name, s in outcome.already_finished.items()],
        }
        control = f"control-{secrets.token_hex(12)}"
        return Response({"request_id": control, "status": "success", "error_message": None, "result": result})
