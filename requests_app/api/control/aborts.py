"""POST /v1/abort_requests."""

from typing import Any

from rest_framework.response import Response

from requests_app.admission.fields import Boolean, Name, Number, StrictSerializer, Strings, Text
from requests_app.api.base import ApiView
from requests_app.core import limits, threads
from requests_app.core.errors import invalid
from requests_app.core.writer import write_urgent
from requests_app.operations import aborting
from requests_app.operations.selectors import CONDITIONS, Selector


class NoteBody(StrictSerializer):
    refuses_unknown_fields = True

    note = Text(limits.NOTE_LENGTH)


class AbortBody(NoteBody):
    refuses_null = (*CONDITIONS, "dry_run")

    req_ids = Strings(limits.ABORT_NAMES)
    stop_all = Boolean()
    abort_all = Boolean()
    user = Name(limits.NAME_LENGTH)
    key = Name(limits.NAME_LENGTH)
    end_user = Text(limits.NAME_LENGTH)
    model = Text(limits.NAME_LENGTH)
    older_than = Number(0, limits.AGE_SECONDS)
    dry_run = Boolean()


class AbortView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any) -> Response:
        body = AbortBody.read(self.read_body())
        everything = body.get("stop_all", body.get("abort_all", False))
        if body.get("abort_all", everything) != everything:
            raise invalid("abort_all", "is another name for `stop_all`, and contradicts it")
        selector = Selector(body.get("req_ids"), everything, **{name: body.get(name) for name in CONDITIONS})
        if body.get("dry_run"):
            outcome = aborting.dry_run(selector, self.caller.abort_scope())
        else:
            outcome = write_urgent(
                aborting.abort, selector, self.caller.abort_scope(), self.caller.as_actor(body.get("note", ""))
            )
        result = {
            "aborted": [
                {"request_id": f"{stopped.public_id}_{index}", "output_token_count": count}
                for stopped in outcome.stopped
                for index, count in stopped.choices.items()
            ],
            "not_found": outcome.not_found,
            "already_finished": [{"request_id": name, "status": s} for name, s in outcome.already_finished.items()],
        }
        return Response({"request_id": outcome.public_id, "status": "success", "error_message": None, "result": result})
