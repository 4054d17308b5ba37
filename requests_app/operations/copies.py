"""Keeps the copies of an end user's texts within reach of an erasure when the responses that they came from go.

An erasure finds a copy by following links from its source. So each link from a response that is deleted is replaced
by a `Reference` that names the end user.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from django.db.models import OuterRef, Q, Subquery

from requests_app.models import Reference, Request


class Origin(NamedTuple):
    """Whose text a copy is: a response that is still there, or else an end user of an account."""

    source_id: int | None
    end_user: str | None
    user_id: int | None


def outlive(pks: Collection[int]) -> None:
    """Call it before these requests are deleted. No erasure and no other prune may write meanwhile."""
    admitted = Request.objects.exclude(status=Request.Status.REJECTED)
    next_turn = admitted.filter(conversation=OuterRef("conversation"), pk__gt=OuterRef("pk")).order_by("pk")
    doomed = admitted.filter(pk__in=pks, endpoint=Request.Endpoint.RESPONSES).order_by("pk")
    doomed = doomed.only("public_id", "user", "end_user", "conversation", "created_at")
    if not (responses := list(doomed.annotate(next_turn=Subquery(next_turn.values("pk")[:1])))):
        return
    sources = set(Reference.objects.filter(source__in=pks).values_list("source", flat=True))
    for each in responses:
        if each.end_user and each.pk in sources:
            Reference.objects.filter(source=each).update(source=None, end_user=each.end_user, user=each.user_id)
    children, ids = defaultdict(list), [each.public_id for each in responses]
    for parent, pk in admitted.filter(continues__in=ids).values_list("continues", "pk"):
        children[parent].append(pk)

    held: defaultdict[int, set[Origin]] = defaultdict(set)  # by the request that has the copies
    for pk, origin in _referred_to(responses, pks):
        held[pk].add(origin)
    for each in responses:  # An heir has a higher id, so it gets its share before it hands on its own.
        origins = held.pop(each.pk, set()) | ({Origin(None, each.end_user, each.user_id)} if each.end_user else set())
        for heir in filter(None, [each.next_turn, *children[each.public_id]]):
            held[heir] |= origins
    Reference.objects.bulk_create(
        Reference(request_id=heir, created_at=responses[-1].created_at, **origin._asdict())
        for heir, origins in held.items()
        for origin in origins
    )


def _referred_to(responses: Sequence[Request], deleted: Collection[int]) -> Iterator[tuple[int, Origin]]:
    """What each was given by a reference of its own, or by one among its conversation's added items."""
    turns = defaultdict(list)
    for each in responses:
        turns[each.conversation].append(each)
    own = Q(request__in=responses) | Q(conversation__in=list(filter(None, turns)))
    for found in Reference.objects.filter(own).exclude(source__in=deleted):
        origin = Origin(found.source_id, found.end_user, found.user_id)
        if found.request_id:
            yield found.request_id, origin
        else:
            yield from ((turn.pk, origin) for turn in turns[found.conversation] if turn.created_at >= found.created_at)
