"""Cursor pagination, newest first. DRF's CursorPagination fails when thousands of rows have the same timestamp."""

import heapq
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponseBase
from rest_framework.utils.urls import replace_query_param

from requests_app.api import replies
from requests_app.core import database, limits
from requests_app.core.errors import invalid, quoted
from requests_app.core.reply_memory import Meter

PARAMETERS = ("cursor", "page_size")
DEFAULT_SIZE = 100

Position = tuple[datetime, int]  # a row's `created_at` and primary key
Parts = Sequence[QuerySet[Any]]  # queries of one table that have no row in common
Describer = Callable[[Sequence[int]], list[Any]]  # the JSON of the rows that have these primary keys, newest first

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CURSOR = re.compile(r"([np])([0-9]{1,17})-([0-9]{1,18})")


def older(rows: QuerySet[Any], than: Position | None) -> QuerySet[Any]:
    if than:
        rows = rows.filter(Q(created_at__lt=than[0]) | Q(pk__lt=than[1]), created_at__lte=than[0])
    return rows.order_by("-created_at", "-pk")


def _newer(rows: QuerySet[Any], than: Position) -> QuerySet[Any]:
    rows = rows.filter(Q(created_at__gt=than[0]) | Q(pk__gt=than[1]), created_at__gte=than[0])
    return rows.order_by("created_at", "pk")


def first(parts: Parts, count: int, beyond: Position | None = None, goes_back: bool = False) -> list[Position]:
    """The `count` rows of all the parts that come next after a position, or before it if `goes_back`, nearest first."""
    found: list[Position] = []
    for part in parts:
        rows = _newer(part, beyond) if goes_back and beyond else older(part, beyond)
        if len(found) == count:
            # A part may pass over a great many rows, such as those that an earlier part has. This ends its scan where
            # the page ends. It comes first, because of two bounds SQLite uses the first.
            rows = part.model.objects.filter(**{f"created_at__{'lte' if goes_back else 'gte'}": found[-1][0]}) & rows
        found = sorted([*found, *rows.values_list("created_at", "pk")[:count]], reverse=not goes_back)[:count]
    return found


def each(parts: Parts, at_once: int) -> Iterator[int]:
    """The primary keys of all the parts' rows, newest first."""

    def read(part: QuerySet[Any]) -> Iterator[Position]:
        position = None
        while found := first([part], at_once, position):
            position = found[-1]
            yield from found

    return (pk for _, pk in heapq.merge(*map(read, parts), reverse=True))


def page(
    rows: QuerySet[Any] | Parts, request: Any, describe: Describer, at_once: int = DEFAULT_SIZE
) -> HttpResponseBase:
    """Replies with a page.

    It finds the page's rows first, and reads `at_once` of them at a time, since their sizes are not known.
    """
    size, (goes_back, position) = _size(request.query_params), _cursor(request.query_params)

    def link(direction: str, to: Position) -> str:
        cursor = f"{direction}{(to[0] - _EPOCH) // timedelta.resolution}-{to[1]}"
        return replace_query_param(request.build_absolute_uri(), "cursor", cursor)

    def build(meter: Meter) -> Iterator[str]:
        links = {
            "next": link("n", found[-1]) if found and has_next else None,
            "previous": link("p", found[0]) if found and has_previous else None,
        }
        yield replies.opening(links, "results")
        groups = (describe(pks) for pks in database.in_batches([pk for _, pk in found], at_once))
        yield from replies.json_list(groups, meter)
        yield "}"

    with database.read_snapshot():
        found = first(rows if isinstance(rows, Sequence) else [rows], size + 1, position, goes_back)
        has_more, found = len(found) > size, sorted(found[:size], reverse=True)
        has_next, has_previous = (True, has_more) if goes_back else (has_more, position is not None)
        return replies.json_reply(request.user.pk, build)


def serialized(rows: QuerySet[Any], serializer: Any) -> Describer:
    return lambda pks: serializer(older(rows.filter(pk__in=pks), None), many=True).data


def _size(query: Mapping[str, str]) -> int:
    asked = query.get("page_size", str(DEFAULT_SIZE))
    if not (asked.isdecimal() and len(asked) < 19 and int(asked) > 0):
        raise invalid("page_size", f"must be an integer from 1 to {limits.PAGE_SIZE}, not {quoted(asked)}")
    return min(int(asked), limits.PAGE_SIZE)


def _cursor(query: Mapping[str, str]) -> tuple[bool, Position | None]:
    if "cursor" not in query:
        return False, None
    if not (found := _CURSOR.fullmatch(query["cursor"])):
        raise invalid("cursor", "must come from a page's `next` or `previous`")
    return found[1] == "p", (_EPOCH + timedelta(microseconds=int(found[2])), int(found[3]))
