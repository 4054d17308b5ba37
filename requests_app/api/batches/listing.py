"""OpenAI's paging, in which `after` is the id of the last object that the client has."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from rest_framework.response import Response

from requests_app.api.schemas import BOOLEAN, INTEGER, TEXT, Schema, array, literal, nullable, obj
from requests_app.core import limits
from requests_app.core.errors import invalid, quoted

QUERY = {"after": TEXT, "limit": INTEGER | {"minimum": 1}, "order": TEXT | {"enum": ["asc", "desc"]}}


def page(rows: QuerySet[Any], query: Mapping[str, str], describe: Callable[[Any], Any], default_size: int) -> Response:
    asked, order, after = query.get("limit", str(default_size)), query.get("order", "desc"), query.get("after")
    if not (asked.isdecimal() and len(asked) < 19 and int(asked) > 0):
        raise invalid("limit", f"must be a whole number from 1 up, not {quoted(asked)}")
    if order not in ("asc", "desc"):
        raise invalid("order", f"must be asc or desc, not {quoted(order)}")
    if after:  # That object may have been deleted since, as when a client deletes what it lists.
        known = rows.model.objects.filter(public_id=after) if after.isprintable() else rows.none()
        if (pk := known.values_list("pk", flat=True).first()) is None:
            raise invalid("after", f"must be an id from the page before, not {quoted(after)}")
        rows = rows.filter(pk__gt=pk) if order == "asc" else rows.filter(pk__lt=pk)
    size = min(int(asked), limits.PAGE_SIZE)
    found = list(rows.order_by("pk" if order == "asc" else "-pk")[: size + 1])
    data = [describe(row) for row in found[:size]]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return Response({"object": "list", "data": data, **ends, "has_more": len(found) > size})


def page_of(item: Schema) -> Schema:
    ends = {"first_id": nullable(TEXT), "last_id": nullable(TEXT)}
    return obj(object=literal("list"), data=array(item), **ends, has_more=BOOLEAN)


def timestamp(at: datetime | None) -> int | None:
    return int(at.timestamp()) if at else None
