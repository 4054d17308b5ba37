"""The limit on each model's queue, kept without counting a long queue at every admission."""

from collections import Counter
from collections.abc import Sequence

from django.db import connection

from requests_app import limits
from requests_app.changes import Draft
from requests_app.errors import ApiError
from requests_app.models import Request

# By revision: the newest row when its queue was last counted, and that count. Each later row adds at most one.
counted: dict[int, tuple[int, int]] = {}


def require_room(drafts: Sequence[Draft]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT coalesce(max(id), 0) FROM {Request._meta.db_table}")
        [newest] = cursor.fetchone()
    for (revision, model), wanted in Counter((draft.revision_id, draft.model) for draft in drafts).items():
        if wanted > limits.QUEUED:
            raise ApiError("invalid_value", f"The queue holds at most {limits.QUEUED} requests. Split the list.")
        then, count = counted.get(revision, (0, 0))
        if newest < then or count + newest - then + wanted > limits.QUEUED:
            count = Request.objects.queued().filter(revision=revision).count()
            counted[revision] = newest, count
            if count + wanted > limits.QUEUED:
                message = f"The queue for {model} is full: it holds at most {limits.QUEUED} requests. Try again soon."
                raise ApiError("queue_full", message)
