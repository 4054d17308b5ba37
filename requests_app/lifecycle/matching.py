"""Matches queued requests with engines, which may have the same weights but other limits.

Admission merges the cards of the living engines. A request stores the context and the features that it needs, and only
an engine that has them claims it. This file decides what becomes of it when no such engine is left.
"""

from functools import cache

from django.db import transaction
from django.db.models import BigIntegerField, Exists, ExpressionWrapper, F, Max, OuterRef, Q

from inference.interface.card import Limits
from requests_app.core.database import CompiledQuery
from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions
from requests_app.models import Process, Request


def lower_unmet_needs() -> None:
    """Lets the engines that are left have the requests that were admitted for one that is gone.

    An output then ends at their context, and a request that already fills it fails when it is claimed.
    """
    queued = Request.objects.queued()
    for revision, model, features, most in _unmet_needs().run():
        engines = _expected_engines(revision, model)
        if not engines:
            continue
        group = queued.filter(revision=revision, features_needed=features)
        longest = max((engine.context for engine in engines if engine.has_features(features or 0)), default=None)
        if longest is None:
            message = f"The engines that now serve {model} lack a feature that this request needs. Send it again."
            transitions.fail(group, ApiError("model_unavailable", message, "model"))
        elif most > longest:
            with transaction.atomic():
                # Skipping locked rows avoids a deadlock with a transition. The next sweep sees them again.
                unmet = group.filter(context_needed__gt=longest).only("pk")
                locked = unmet.select_for_update(no_key=True, of=("self",), skip_locked=True)
                Request.objects.filter(pk__in=locked.values("pk")).update(context_needed=longest)


@cache
def _unmet_needs() -> CompiledQuery:
    """Each kind of queued request that no living engine can claim, with the longest context that it needs."""
    needs = ExpressionWrapper(OuterRef("features_needed"), BigIntegerField())
    offered = ExpressionWrapper(F("features").bitand(needs), BigIntegerField())
    able = Process.objects.engines().living().alias(offered=offered)
    able = able.filter(revision=OuterRef("revision"), context__gte=OuterRef("context_needed"), offered=needs)
    groups = Request.objects.queued().filter(~Exists(able)).values_list("revision", "model", "features_needed")
    return CompiledQuery(groups.annotate(most=Max("context_needed")).order_by())


def _expected_engines(revision: int, model: str) -> list[Limits]:
    """The engines that have the revision, or may be restarting. It is empty if the limits of one are not known."""
    engines = Process.objects.engines().filter(Q(revision=revision) | Q(revision=None, model=model))
    living = list(engines.living().values_list("context", "features", "started_at"))
    if not living:
        return []
    # An engine is not waited for once another has started in its place.
    unreplaced = engines.recent().filter(revision=revision, beat_at__gt=max(started for _, _, started in living))
    rows = [row[:2] for row in living] + list(unreplaced.values_list("context", "features"))
    known = [Limits(context, features) for context, features in rows if context is not None and features is not None]
    return known if len(known) == len(rows) else []
