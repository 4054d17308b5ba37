"""Aborting over REST."""

from collections.abc import Iterator
from typing import Annotated, Any

from django.http import HttpResponseBase
from pydantic import AfterValidator, BeforeValidator, Field

from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.schemas import named, operation
from requests_app.api.validation import Body, Length, Note, ShortText
from requests_app.core import json_text, limits, threads
from requests_app.core.errors import ApiError, invalid, no_such_request, quoted
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import write_urgent
from requests_app.operations import aborting
from requests_app.operations.selectors import CONDITIONS, Selector


def _check_printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError(f"must be a name, not {quoted(name)}")
    return name


# For a name that is looked up or stored in a column that cannot hold every character.
PRINTABLE = AfterValidator(_check_printable)
Name = Annotated[str, Length(limits.NAME_LENGTH, least=1), PRINTABLE]
# Trainers send the number of a step.
VersionName = Annotated[Name, BeforeValidator(lambda sent: str(sent) if type(sent) is int else sent, Name | int)]


class NoteBody(Body):
    refuses_unknown_fields = True

    note: Note = ""


class AbortBody(NoteBody):
    refuses_null = (*CONDITIONS, "dry_run")

    req_ids: list[str] | None = Field(None, max_length=limits.ABORT_NAMES, fail_fast=True)
    stop_all: bool | None = None
    abort_all: bool | None = None
    user: Name | None = None
    key: Name | None = None
    end_user: ShortText | None = None
    model: ShortText | None = None
    session: ShortText | None = None
    conversation: Name | None = None
    batch: Name | None = None
    team: Name | None = None
    weight_version: VersionName | None = None
    older_than: float | None = Field(None, ge=0, le=limits.AGE_SECONDS)
    dry_run: bool = False


class AbortView(ApiView):
    post_threads = threads.aborts

    @operation(
        "abort", "Abort by name or by selector", named("AbortReply"), AbortBody, {"stop_all": True, "dry_run": True}
    )
    def post(self, request: Any) -> HttpResponseBase:
        body, scope = AbortBody.read(self.read_body()), self.caller.abort_scope()
        if {body.stop_all, body.abort_all} == {True, False}:
            raise invalid("abort_all", "is another name for `stop_all`, and contradicts it")
        conditions = {name: getattr(body, name) for name in CONDITIONS}
        selector = Selector(body.req_ids, bool(body.stop_all or body.abort_all), **conditions)
        user, unknown = self.caller.user.pk, selector.unknown_names(self.caller)
        if body.dry_run:
            return replies.json_reply(user, lambda meter: _reply(aborting.dry_run(selector, scope, meter), unknown))
        outcome = aborting.abort(selector, scope, self.caller.as_actor(body.note), write_urgent)
        return replies.json_reply(user, lambda meter: _reply(outcome, unknown))


def _reply(outcome: aborting.Outcome, unknown: dict[str, str]) -> Iterator[str]:
    result = {
        "not_found": outcome.not_found,
        "already_finished": [{"request_id": name, "status": s} for name, s in outcome.already_finished.items()],
        **({"unknown": unknown} if unknown else {}),
        **({"cancelled_batches": outcome.cancelled} if outcome.cancelled else {}),
    }
    aborted = (
        {"request_id": f"{stopped.public_id}_{index}", "output_token_count": count}
        for stopped in outcome.stopped
        for index, count in stopped.choices.items()
    )
    yield replies.opening({"request_id": outcome.public_id, "status": "success", "error_message": None}, "result")
    yield '{"aborted":'
    yield from replies.json_list(replies.in_groups(aborted), Meter())
    yield f",{json_text.dumps(result).removeprefix('{')}}}"


def abort_one(view: ApiView, public_id: str) -> None:
    note, caller = NoteBody.read(view.read_body(empty={})).note, view.caller
    if not caller.visible().filter(public_id=public_id).exists():
        raise no_such_request(public_id)
    if not caller.abort_scope().requests.filter(public_id=public_id).exists():
        raise ApiError("permission_denied", "You may see this request, but not abort it.")
    aborting.abort(Selector([public_id]), caller.abort_scope(), caller.as_actor(note), write_urgent)
