"""The live requests and unfinished batches that a page has offered to stop."""

from typing import NamedTuple, Self

from django.db.models import Count, Q, QuerySet
from django.db.models.expressions import RawSQL

from requests_app.admin.formats import counted
from requests_app.admin.questions import Touched
from requests_app.core import database
from requests_app.lifecycle.batches import in_progress
from requests_app.models import Batch, Request
from requests_app.models.requests import RequestQuerySet


class LiveWork(NamedTuple):
    """Primary keys, which are never used again."""

    requests: list[int]
    batches: list[int]

    @classmethod
    def find(cls, requests: RequestQuerySet, batches: QuerySet[Batch]) -> Self:
        """A batch stops with all of its lines, so those count even if `requests` leaves them out."""
        cancelled = sorted(in_progress(batches).values_list("pk", flat=True))
        live = set(requests.among_live().values_list("pk", flat=True))
        if cancelled:
            live.update(Request.objects.filter(batch__in=cancelled).among_live().values_list("pk", flat=True))
        return cls(sorted(live), cancelled)

    def rows(self) -> tuple[RequestQuerySet, QuerySet[Batch]]:
        return Request.objects.filter(_among(self.requests)), Batch.objects.filter(_among(self.batches))

    def summary(self, requests_heading: str, batches_heading: str) -> list[Touched]:
        """Whose they are. Unlike a list of the requests, this is short enough to be whole."""
        requests, batches = self.rows()
        counts = requests.values_list("user__username").annotate(count=Count(database.unindexed("pk")))
        whose = [f"{name}: {counted(count, 'request')}" for name, count in sorted(counts, key=lambda c: (-c[1], c[0]))]
        named = batches.order_by("pk").values_list("public_id", "user__username")
        return [
            Touched(requests_heading, whose),
            Touched(batches_heading, [f"{id_}, of {user}" for id_, user in named]),
        ]


def _among(pks: list[int]) -> Q:
    """There may be more than a statement can have parameters, so the numbers are written into it."""
    return Q(pk__in=RawSQL(",".join(f"{pk:d}" for pk in pks), ()) if pks else [])
