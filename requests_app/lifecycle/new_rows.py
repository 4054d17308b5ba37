"""Builds and inserts the rows of newly admitted requests."""

import uuid
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any

from requests_app.core import database, statements
from requests_app.lifecycle import images, passages, sql
from requests_app.lifecycle.changes import Admission, PreparedRequest
from requests_app.lifecycle.gate import Gate
from requests_app.models import Reference, Request

_QUEUED = {field.attname: field.default if field.has_default() else None for field in Request._meta.concrete_fields}
_QUEUED["status"] = Request.Status.QUEUED.value
# A field of PreparedRequest goes into the column of the same name, but for these.
_RENAMED = {"conversation": "conversation_id", "batch_id": "batch"}
_COPIED = {each.name: each.name for each in fields(PreparedRequest) if each.name in _QUEUED} | _RENAMED
_copied_values = attrgetter(*_COPIED.values())


def build(admission: Admission, gate: Gate, now: datetime) -> list[Request]:
    caller, lease = admission.caller, admission.lease
    shared = _QUEUED | {
        "user_id": caller.user.pk,
        "key_id": caller.key.pk if caller.key else None,
        "team_id": caller.team_id,
        "by_token": caller.token is not None,
        "call": uuid.uuid4() if len(admission.prepared) > 1 else None,
        "web_id": lease.web.pk if lease else None,
        "hold": lease.token if lease else None,
        "created_at": now,
    }
    requests = []
    for each in admission.prepared:
        values: dict[str, Any] = shared | each.model_columns
        values.update(zip(_COPIED, _copied_values(each), strict=True), **gate.prices(each.model))
        values["omitted_tools"] = each.omitted_tools or None
        values["choice_count"] = each.params.choice_count(len(each.prompts))
        values["deadline"] = now + timedelta(seconds=each.timeout) if each.timeout else None
        if each.resumed:
            values["pieces"] = each.resumed.pieces
            values["prompt_tokens"] += each.resumed.tokens
        requests.append(statements.instance(Request, values))
    return requests


def insert(new: Sequence[tuple[Request, PreparedRequest]]) -> None:
    sql.ADD_REQUESTS.save(request for request, _ in new)
    bodies = [(request.id, *each.stored_body, each.passage and passages.store(each.passage)) for request, each in new]
    database.write_rows(sql.ADD_BODIES, bodies)
    images.store([(request.id, each.images) for request, each in new if each.images])
    choices = [(request.id, index) for request, _ in new for index in range(request.choice_count)]
    statements.execute(sql.ADD_CHOICES, statements.listed(choices))
    if resumed := [(each.resumed.request, request.id) for request, each in new if each.resumed]:
        statements.execute(sql.COPY_CHOICES, statements.listed(resumed))
        statements.execute(sql.COPY_CHUNKS, statements.listed(resumed))
    sql.ADD_REFERENCES.save(
        Reference(source_id=source, request_id=request.id, created_at=request.created_at)
        for request, each in new
        for source in each.sources
    )
