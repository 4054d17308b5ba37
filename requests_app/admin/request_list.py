"""The list of requests, on the API's own filters, and with no query that reads the whole table."""

from functools import cached_property
from typing import Any

import django_filters as filters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.http import HttpRequest

from requests_app.api.control.filters import RequestFilters
from requests_app.core import database
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet

MOST_COUNTED = 10_000
SHORTEST_ID_START = 4  # characters after the prefix
LIST_PARAMETERS = ("p", "o", "all")


class ListFilters(RequestFilters):
    stage = filters.ChoiceFilter(choices=[("live", "Live"), ("ended", "Ended")], method=lambda rows, *given: rows)
    q = filters.CharFilter(method="search", strip=False)

    def filter_queryset(self, visible: RequestQuerySet) -> RequestQuerySet:
        matching, stage = super().filter_queryset(visible), self.given.get("stage")
        return matching.among_live() if stage == "live" else matching.exclude(finished_at=None) if stage else matching

    def search(self, requests: RequestQuerySet, name: str, text: str) -> RequestQuerySet:
        """By the first kind of name that finds anything: an OR over all of them could use no index for its order."""
        term, everyone = text.strip() or text, Request.objects.all()
        if len(term.replace("_", "-").partition("-")[2]) >= SHORTEST_ID_START:
            starts = everyone.filter(public_id__gte=term, public_id__lt=f"{term}z")  # LIKE could not use the index
            if found := list(starts.values_list("pk", flat=True)[:MOST_COUNTED]):
                return requests.filter(pk__in=found)
        for kind in ("label", "user", "end_user", "key"):
            if self.filters[kind].filter(everyone, term).exists():
                return self.filters[kind].filter(requests, term)
        return requests.none()


class AtLeast(int):
    def __str__(self) -> str:
        return f"{int(self):,}+"


class ShortCountPaginator(Paginator):
    @cached_property
    def count(self) -> int:
        requests: Any = self.object_list
        count = requests.values("pk")[: MOST_COUNTED + 1].count()
        return count if count <= MOST_COUNTED else AtLeast(MOST_COUNTED)


class RequestList(ChangeList):
    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.chosen = ListFilters.read(request.GET, self.root_queryset, LIST_PARAMETERS)
        self.filter_specs: list[Any] = []
        return self.chosen.qs.order_by(*self.get_ordering(request, self.root_queryset))

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        """Live requests are few, and are not to be found by walking the index that has the order."""
        if self.params.get("stage") == "live" and "o" not in self.params:
            return [database.unindexed("pk").desc()]
        return super().get_ordering(request, queryset)

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.result_list = self.result_list.prefetch_related("user")

    def tabs(self) -> list[tuple[str, str, bool]]:
        """Each one's name and address, and whether it is the chosen one."""
        kinds = [("All", {}), ("Live", {"stage": "live"}), *((s.label, {"status": s.value}) for s in Request.Status)]
        chosen = {name: self.params[name] for name in ("stage", "status") if name in self.params}
        return [(name, self.get_query_string(query, ["stage", "status"]), query == chosen) for name, query in kinds]

    def export_query(self) -> str | None:
        """None if the export has no such filter."""
        return None if {"q", "stage"} & self.params.keys() else self.get_query_string(remove=LIST_PARAMETERS)
