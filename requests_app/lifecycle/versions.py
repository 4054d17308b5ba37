"""Which version of a model's weights has made each token. A token that no span covers is from the first version."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from django.db.models import Exists, OuterRef, Q

from inference.interface.control import OWN_VERSION
from requests_app.models import Choice, VersionSpan
from requests_app.models.processes import UPSTREAM

Start = tuple[str, int]  # a version, and the first token of the choice that it has made


def as_spans(starts: Iterable[Sequence[Any]], tokens: int) -> list[dict[str, Any]]:
    """A choice's `weight_versions`. A later attempt may have repeated a version's start."""
    spans: list[dict[str, Any]] = []
    for start, version in ({0: OWN_VERSION} | {start: version for version, start in starts}).items():
        if start < tokens and not (spans and spans[-1]["version"] == version):
            if spans:
                spans[-1]["end"] = start
            spans.append({"version": version, "start": start, "end": tokens})
    return spans


def read(requests: Sequence[int]) -> dict[int, dict[int, list[Start]]]:
    """By request, and then by the index of the choice."""
    found: dict[int, dict[int, list[Start]]] = defaultdict(lambda: defaultdict(list))
    spans = VersionSpan.objects.filter(request__in=requests).order_by("pk")
    for request, choice, version, start in spans.values_list("request", "choice", "version", "start"):
        found[request][choice].append((version, start))
    return found


def has_token_from(version: str) -> Q:
    """A filter for requests."""
    matches = Q(pk__in=VersionSpan.objects.filter(version=version).values("request"))
    if version != OWN_VERSION:
        return matches
    is_covered = Exists(VersionSpan.objects.filter(request=OuterRef("request"), choice=OuterRef("index"), start=0))
    choices = Choice.objects.filter(~is_covered, request=OuterRef("pk"), completion_tokens__gt=0)
    return matches | (Q(Exists(choices)) & ~Q(weights__startswith=UPSTREAM))
