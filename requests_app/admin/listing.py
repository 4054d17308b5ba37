"""The live list of requests. A page shows it once, and the feed then sends the rows that change."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.http import QueryDict
from django.template.loader import get_template, render_to_string
from django.utils import timezone

from requests_app.admin import previews
from requests_app.admin.formats import counted, format_cost, format_interval
from requests_app.admin.pages import url
from requests_app.api.control import pages
from requests_app.api.control.filters import RequestFilters
from requests_app.auth.callers import Caller
from requests_app.core.errors import invalid
from requests_app.core.redaction import without_quotes
from requests_app.models import Event, Request
from requests_app.models.fields import printable
from requests_app.reporting.models import short_model

PAGE_SIZE = 50
MOST_COUNTED = 10_000
LIST_PARAMETERS = ("p", "o", "all")
# The columns that can be sorted, by their numbers in the parameter `o`.
SORTED = {"2": "status", "4": "model", "5": "prompt_tokens", "6": "completion_tokens", "7": "created_at", "10": "cost"}
NEWEST_FIRST = "-7"

_TEXTS = ("label", "end_user", "model", "session", "custom_id")
_FIELDS = (
    *("pk", "public_id", "status", "abort_reason", "user_id", "team_id", "user__username", "team__name", "key__name"),
    *("prompt_tokens", "completion_tokens", "cost", "created_at", "first_token_at", "finished_at", "blanked_at"),
    "attempts",
    *_TEXTS,
)


@dataclass(frozen=True)
class Listing:
    """One page of the requests that a query matches."""

    query: QueryDict
    caller: Caller

    @cached_property
    def chosen(self) -> RequestFilters:
        return RequestFilters.read(self.query, self.caller.visible(), LIST_PARAMETERS)

    @cached_property
    def count(self) -> int:
        """At most one more than MOST_COUNTED."""
        count = 0
        for part in self._parts:
            count += part.values("pk")[: MOST_COUNTED + 1 - count].count() if count <= MOST_COUNTED else 0
        return count

    @property
    def last_page(self) -> int:
        return max(1, -(-min(self.count, MOST_COUNTED) // PAGE_SIZE))

    @property
    def number(self) -> int:
        """A page past the end is the last page, since a list shrinks as its requests end."""
        asked = self.query.get("p", "1")
        if not (asked.isdecimal() and len(asked) < 19):
            raise invalid("page", "must be a whole number")
        return min(max(1, int(asked)), self.last_page)

    @property
    def order(self) -> str:
        order = self.query.get("o", NEWEST_FIRST).partition(".")[0]
        if order.removeprefix("-") not in SORTED:
            raise invalid("order", "names no column that the list can be sorted by")
        return order

    def pks(self) -> list[int]:
        end = self.number * PAGE_SIZE
        if self.order == NEWEST_FIRST:
            return [pk for _, pk in pages.first(self._parts, end)[end - PAGE_SIZE :]]
        # No index has this order, so only as many are sorted as can be paged through.
        if not (newest := pages.first(self._parts, MOST_COUNTED)):
            return []
        column, parts = SORTED[self.order.removeprefix("-")], self._parts
        rows = [row for part in parts for row in part.filter(created_at__gte=newest[-1][0]).values_list(column, "pk")]
        found = sorted((row for row in rows if row[0] is not None), reverse=self.order.startswith("-"))
        return [pk for _, pk in [*found, *(row for row in rows if row[0] is None)][end - PAGE_SIZE : end]]

    def link(self, **changes: Any) -> str:
        """This list with other parameters. None removes one."""
        query = self.query.copy()
        for name, value in changes.items():
            query.pop(name, None)
            if value is not None:
                query[name] = str(value)
        return f"?{query.urlencode()}"

    def parts(self) -> dict[str, str]:
        """The HTML around the rows that changes with them, by each element's id."""
        is_capped, number = self.count > MOST_COUNTED, self.number
        count = f"More than {MOST_COUNTED:,} requests" if is_capped else counted(self.count, "request")
        if is_capped and self.order != NEWEST_FIRST:
            count += f". The newest {MOST_COUNTED:,} are sorted"
        paging = {
            "number": number,
            "last": self.last_page,
            "previous": number > 1 and self.link(p=number - 1),
            "next": number < self.last_page and self.link(p=number + 1),
            "is_cut": is_capped and number == self.last_page,
        }
        return {"count": count, "paging": render_to_string("reins/parts/paging.html", paging)}

    @cached_property
    def _parts(self) -> pages.Parts:
        return self.chosen.parts(self.caller.reach("view_request"))


class Rows:
    """Makes the rows' HTML, and remembers what it has made, so that only rows that have changed are made again."""

    def __init__(self) -> None:
        self._shown: dict[int, dict[str, Any]] = {}
        self._previews: dict[int, str] = {}

    def update(
        self, pks: Sequence[int], caller: Caller, kept: Collection[int] = ()
    ) -> tuple[list[int], dict[int, str]]:
        """Returns the rows that exist, in order, and the HTML of those that differ from the last time.

        `kept` are rows that the viewer has selected. They stay up to date after they have left the page.
        """
        wanted = caller.visible().starting_from(Request.objects.filter(pk__in={*pks, *kept}))
        may_abort, teams, me = caller.can("abort_request"), caller.teams, caller.user.pk
        reads_all = caller.can("view_text")
        rows = {row["pk"]: row for row in wanted.values(*_FIELDS)}
        for row in rows.values():
            row["shows_texts"] = not row["blanked_at"] and (reads_all or row["user_id"] == me)
            row["may_abort"] = may_abort or row["team_id"] in teams or row["user_id"] == me
        if returned := [pk for pk, row in rows.items() if row["status"] == "queued" and row["attempts"]]:
            for pk, cause in Event.objects.filter(request__in=returned, kind="queued").values_list("request", "cause"):
                rows[pk]["waits"] = printable(cause and (cause if rows[pk]["shows_texts"] else without_quotes(cause)))
        readable = [pk for pk, row in rows.items() if row["shows_texts"]]
        known = {pk: self._previews[pk] for pk in readable if pk in self._previews}
        self._previews = known | previews.read([pk for pk in readable if pk not in known])
        changed = [row for pk, row in rows.items() if row != self._shown.get(pk)]
        self._shown, template, base = rows, get_template("reins/parts/row.html"), url("request_changelist")
        html = {row["pk"]: template.render(self._describe(row) | {"base": base}) for row in changed}
        return [pk for pk in pks if pk in rows], html

    def _describe(self, row: dict[str, Any]) -> dict[str, Any]:
        created, texts = row["created_at"], {name: printable(row[name]) or "" for name in _TEXTS}
        details = (row["team__name"], row["key__name"])
        return (
            row
            | texts
            | {
                "pk": str(row["pk"]),
                "preview": self._previews.get(row["pk"], ""),
                "short_model": short_model(texts["model"]),
                "details": " · ".join(filter(None, details)),
                "tokens_in": f"{row['prompt_tokens']:,}",
                "tokens_out": f"{row['completion_tokens']:,}",
                "cost": format_cost(row["cost"]) or "",
                "day": f"{created:%Y-%m-%d}",
                "time": f"{created:%H:%M:%S}",
                "since": f"{created.timestamp():.3f}",
                "first_token": format_interval(created, row["first_token_at"]),
                "took": format_interval(created, row["finished_at"] or timezone.now()),
            }
        )


def first_rows(pks: Sequence[int], caller: Caller) -> list[str]:
    order, html = Rows().update(pks, caller)
    return [html[pk] for pk in order]
