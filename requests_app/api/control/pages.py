"""Cursor pagination, newest first. DRF's CursorPagination fails when thousands of rows have the same timestamp."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from requests_app.core import limits
from requests_app.core.errors import invalid, quoted

PARAMETERS = ("cursor", "page_size")
DEFAULT_SIZE = 100

Position = tuple[datetime, int]  # a row's `created_at` and primary key

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CURSOR = re.compile(r"([np])([0-9]{1,17})-([0-9]{1,18})")


def older(rows: QuerySet[Any], than: Position | None) -> QuerySet[Any]:
    if than:
        rows = rows.filter(Q(created_at__lt=than[0]) | Q(pk__lt=than[1]), created_at__lte=than[0])
    return rows.order_by("-created_at", "-pk")


def _newer(rows: QuerySet[Any], than: Position) -> QuerySet[Any]:
    rows = rows.filter(Q(created_at__gt=than[0]) | Q(pk__gt=than[1]), created_at__gte=than[0])
    return rows.order_by("created_at", "pk")


def page(rows: QuerySet[Any], request: Request, serializer: Any) -> Response:
    asked = request.query_params.get("page_size", str(DEFAULT_SIZE))
    if not (asked.isdecimal() and len(asked) < 19 and int(asked) > 0):
        raise invalid("page_size", f"must be an integer from 1 to {limits.PAGE_SIZE}, not {quoted(asked)}")
    size = min(int(asked), limits.PAGE_SIZE)
    goes_back, position = _cursor(request)
    found = list((_newer(rows, position) if goes_back and position else older(rows, position))[: size + 1])
    has_more, found = len(found) > size, found[:size]
    has_next, has_previous = (True, has_more) if goes_back else (has_more, position is not None)
    if goes_back:
        found.reverse()

    def link(direction: str, row: Any) -> str:
        cursor = f"{direction}{(row.created_at - _EPOCH) // timedelta.resolution}-{row.pk}"
        return replace_query_param(request.build_absolute_uri(), "cursor", cursor)

    return Response(
        {
            "next": link("n", found[-1]) if found and has_next else None,
            "previous": link("p", found[0]) if found and has_previous else None,
            "results": serializer(found, many=True, context={"caller": request.auth}).data,
        }
    )


def _cursor(request: Request) -> tuple[bool, Position | None]:
    if "cursor" not in request.query_params:
        return False, None
    if not (found := _CURSOR.fullmatch(request.query_params["cursor"])):
        raise invalid("cursor", "must come from a page's `next` or `previous`")
    return found[1] == "p", (_EPOCH + timedelta(microseconds=int(found[2])), int(found[3]))
