"""Aborting by the names that callers use: ids, ids of choices, and labels."""

import re
from dataclasses import dataclass, field

from django.db import transaction
from django.db.models import Max

from requests_app import lifecycle
from requests_app.changes import Cause, Stopped
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet

_CHOICE_ID = re.compile(r"(.+)_(0|[1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Outcome:
    stopped: list[Stopped]
    not_found: list[str] = field(default_factory=list)  # the names that matched nothing live
    already_finished: dict[str, str] = field(default_factory=dict)  # of those, the status of each that has ended


@transaction.atomic(savepoint=False)
def abort_named(names: list[str], by_id: RequestQuerySet, by_label: RequestQuerySet, cause: Cause) -> Outcome:
    """Ids are looked up in `by_id`. The names that are not ids there are looked up as labels in `by_label`."""
    names = list(dict.fromkeys(names))
    matches = {name: [public_id] for name, public_id in _match_ids(names, by_id).items()}
    if labels := [name for name in names if name not in matches]:
        for label, public_id in by_label.live().filter(label__in=labels).values_list("label", "public_id"):
            matches.setdefault(label or "", []).append(public_id)

    ids = {public_id for found in matches.values() for public_id in found}
    stopped = lifecycle.abort(Request.objects.filter(public_id__in=ids), cause)
    stopped_ids = {request.public_id for request in stopped}
    missed = [name for name in names if stopped_ids.isdisjoint(matches.get(name, ()))]
    if not missed:
        return Outcome(stopped)

    status_by_id = dict(Request.objects.filter(public_id__in=ids - stopped_ids).values_list("public_id", "status"))
    ended = by_label.filter(label__in=labels, finished_at__isnull=False)
    latest = ended.values("label").annotate(latest=Max("pk")).values("latest")
    status_by_label = dict(Request.objects.filter(pk__in=latest).values_list("label", "status"))
    statuses = {
        name: status_by_id[matches[name][0]] if name in matches else status_by_label.get(name) for name in missed
    }
    return Outcome(stopped, missed, {name: status for name, status in statuses.items() if status})


def _match_ids(names: list[str], requests: RequestQuerySet) -> dict[str, str]:
    parts = {name: (found[1], int(found[2])) for name in names if (found := _CHOICE_ID.fullmatch(name))}
    candidates = requests.filter(public_id__in={*names, *(stem for stem, _ in parts.values())})
    choice_counts = dict(candidates.values_list("public_id", "choice_count"))
    by_choice = {name: stem for name, (stem, index) in parts.items() if index < choice_counts.get(stem, 0)}
    return by_choice | {name: name for name in names if name in choice_counts}
