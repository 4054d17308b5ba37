"""/api/erase/."""

from typing import Any

from pydantic import Field
from rest_framework.response import Response

from requests_app.api.aborts import Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.schemas import BOOLEAN, INTEGER, TEXT, array, obj, operation
from requests_app.api.validation import ShortText
from requests_app.core import limits, threads
from requests_app.operations.erasure.run import Erasure
from requests_app.operations.erasure.subjects import Subject

_KINDS = (
    "By kind: `requests`, `later_responses`, `conversations`, `conversation_items`, `files`, `edited_files`, "
    "`batches`, `audit_entries`, `usage_days`, `browser_tokens` and `idempotency_keys`. An account also has "
    "`accounts`, `keys`, `webhooks`, `memberships`, `sign_on_links`, `pauses`, `pause_notes` and `abort_notes`."
)
_ERASED = obj(
    {"not_found": array(TEXT), "sent_by": array(TEXT), "overwritten": BOOLEAN},
    changes={"type": "object", "additionalProperties": obj(count=INTEGER, ids=array(TEXT)), "description": _KINDS},
    dry_run=BOOLEAN,
    **dict.fromkeys(["requests", "live_requests", "files", "file_lines"], INTEGER),
)


class EraseBody(NoteBody):
    refuses_null = ("end_user", "user", "req_ids", "sent_by", "dry_run")

    end_user: ShortText | None = None
    user: Name | None = None
    req_ids: list[ShortText] | None = Field(None, max_length=limits.ABORT_NAMES, fail_fast=True)
    sent_by: Name | None = None
    dry_run: bool = False


class EraseView(ApiView):
    post_threads = threads.files

    @operation("erase", "Erase a person's texts and name", _ERASED, EraseBody, {"end_user": "NAME", "dry_run": True})
    def post(self, request: Any) -> Response:
        self.caller.require("erase")
        body = EraseBody.read(self.read_body())
        erasure = Erasure(
            Subject(body.end_user, body.user, body.req_ids, body.sent_by), self.caller.as_actor(body.note)
        )
        return Response({"dry_run": body.dry_run} | (erasure.count() if body.dry_run else erasure.run()))
