"""Lets a script's call go on from the records of the earlier calls that had its name.

A name is the `session` of its requests, and a request's `label` has its place in the list. An abort is final, so an
interrupted request stays as it is, and a new one starts with a copy of its tokens.
"""

import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from django.db.models import Sum

from requests_app.admission import catalog
from requests_app.admission.requests import RequestContext
from requests_app.core import database
from requests_app.core.errors import ApiError, quoted
from requests_app.lifecycle import housekeeping
from requests_app.lifecycle.changes import PreparedRequest, Resumed
from requests_app.lifecycle.heartbeat import BEAT_SECONDS
from requests_app.models import Body, Choice, Process, Request

Status = Request.Status
AT_ONCE = 500  # bodies that are read in one statement


def label(index: int, count: int) -> str:
    return f"{index}/{count}"


def resume(
    context: RequestContext, prepared: dict[int, PreparedRequest]
) -> tuple[dict[int, int], dict[int, PreparedRequest]]:
    """Returns, by index, the primary keys of the requests that have completed, and the requests to admit."""
    latest = _latest(context)
    while holders := {each.web_id for each in latest.values() if each.is_live}:
        _require_gone(holders, context)
        latest = _latest(context)
    completed, new, model = {}, dict(prepared), catalog.resolve(None)
    # A template that writes today's date gives the same messages other tokens on another day.
    has_date = "strftime_now" in (model.card.chat_template or "")
    differs = partial(_differs, context)
    for some in database.in_batches(list(latest.values()), AT_ONCE):
        bodies = Body.objects.in_bulk([each.pk for each in some])
        tokens = _token_counts([each.pk for each in some if each.status == Status.ABORTED and each.pieces])
        for earlier in some:
            index, count = map(int, (earlier.label or "").split("/"))
            if count != len(prepared):
                raise differs(f"a list of {count} prompts, and this one has {len(prepared)}")
            again, body = prepared[index], bodies.get(earlier.pk)
            if earlier.weights != again.weights:
                raise differs(f"other weights ({earlier.weights})")
            if not body or body.input is None:  # Its texts have been removed, so it starts again.
                continue
            if names := [name for name in body.input | again.input if body.input.get(name) != again.input.get(name)]:
                raise differs(f"another `{names[0]}` in item {index}")
            if (prompts := body.prompts[:1]) != again.prompts and not has_date:
                raise differs(f"another chat template or tokenizer, which gave item {index} other tokens")
            if earlier.status == Status.COMPLETED:
                completed[index] = earlier.pk
                del new[index]
            elif earlier.pk in tokens:
                resumed, params = Resumed(earlier.pk, earlier.pieces, tokens[earlier.pk]), again.params
                params = replace(params, seed=body.params["seed"])
                new[index] = replace(
                    again, resumed=resumed, continues=earlier.public_id, params=params, prompts=prompts
                )
    return completed, new


def _latest(context: RequestContext) -> dict[str | None, Request]:
    """The last request for each place in the list. Only the session is filtered in SQL, so that its index is used."""
    fields = "public_id", "label", "user", "transport", "status", "finished_at", "web", "weights", "pieces"
    named = Request.objects.filter(session=context.session).only(*fields).order_by("created_at", "pk")
    sender = context.caller.user.pk, Request.Transport.LIBRARY
    return {
        each.label: each
        for each in named
        if (each.user_id, each.transport) == sender and each.status != Status.REJECTED
    }


def _require_gone(holders: Collection[int | None], context: RequestContext) -> None:
    """Raises if another call is running these requests. If its processes were all killed, they are aborted here."""
    processes, since = Process.objects.filter(pk__in=[each for each in holders if each]), database.now()
    while processes.living().exists():
        if processes.living().filter(beat_at__gt=since).exists():
            raise ApiError("conflict", f"The run {quoted(context.session)} is going on in another call.")
        time.sleep(BEAT_SECONDS)
    housekeeping.release(processes, "stopped answering")


def _token_counts(requests: list[int]) -> dict[int, int]:
    """All the output tokens of each request, those that it has itself taken over included."""
    counts = Choice.objects.filter(request__in=requests).values_list("request").annotate(Sum("completion_tokens"))
    return dict(counts)


def _differs(context: RequestContext, difference: str) -> ApiError:
    return ApiError("conflict", f"The name {quoted(context.session)} has been used with {difference}. Use a new name.")
