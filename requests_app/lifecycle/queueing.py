"""A new request's place in its model's queue: whether there is room, and whose turn it is."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from django.db import connection

from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.models import Request

_TABLE = Request._meta.db_table
_QUEUED = f"FROM {_TABLE} WHERE finished_at IS NULL AND engine_id IS NULL AND revision_id = %s AND priority = %s"
_LOOK = f"""SELECT
    (SELECT coalesce(max(id), 0) FROM {_TABLE}),
    (SELECT coalesce(min(turn), 0) {_QUEUED} AND losses = 0),
    (SELECT coalesce(max(turn), -1) {_QUEUED} AND user_id = %s)
"""

# By revision: the newest row when its queue was last counted, and that count. Each later row adds at most one.
counted: dict[int, tuple[int, int]] = {}


def take_turns(drafts: Sequence[PreparedRequest], user: int) -> list[int]:
    """Each draft's turn. A user has one request in each turn, and a newcomer joins the turn that is being served."""
    turns: dict[tuple[int, int], Iterator[int]] = {}
    with connection.cursor() as cursor:
        for line in {(draft.revision_id, draft.priority) for draft in drafts}:
            cursor.execute(_LOOK, [*line, *line, user])
            newest, being_served, own_last = cursor.fetchone()
            turns[line] = count(max(being_served, own_last + 1))
    _require_room(drafts, user, newest)
    return [next(turns[draft.revision_id, draft.priority]) for draft in drafts]


def _require_room(drafts: Sequence[PreparedRequest], user: int, newest: int) -> None:
    for (revision, model), wanted in Counter((draft.revision_id, draft.model) for draft in drafts).items():
        if wanted > limits.QUEUED:
            raise ApiError("invalid_value", f"The queue holds at most {limits.QUEUED} requests. Split the list.")
        then, length = counted.get(revision, (0, 0))
        if newest < then or length + newest - then + wanted > limits.QUEUED:
            queue = Request.objects.queued().filter(revision=revision)
            length = queue.count()
            counted[revision] = newest, length
            # A flood that fills the queue does not shut out another user's one request.
            if length + wanted > limits.QUEUED and (wanted > 1 or queue.filter(user=user).exists()):
                message = f"The queue for {model} is full: it holds at most {limits.QUEUED} requests. Try again soon."
                raise ApiError("queue_full", message)
