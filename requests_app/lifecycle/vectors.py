"""Embeddings and scores. They are committed like any output, but are kept only until their client has them."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from django.db import connection, transaction

from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.lifecycle.changes import Progress
from requests_app.models import Process, Request, Vectors

ROW_BYTES = 2**18  # about the most that one row holds, and so the most that a reply holds at a time
_TABLE = Vectors._meta.db_table


def write(batch: Sequence[Progress]) -> None:
    """The caller must have locked the requests."""
    rows = []
    for progress in batch:
        for output in progress.outputs if progress.outputs[0].vectors else ():
            count = max(1, ROW_BYTES // len(output.vectors[0]))
            for start in range(0, len(output.vectors), count):
                some = output.vectors[start : start + count]
                rows.append((progress.claim.request.pk, output.position + start, len(some), b"".join(some)))
    if rows:
        database.write_rows(f'INSERT INTO {_TABLE} (request_id, "first", "count", data) {{values}}', rows)


def read(request: Request, count: int) -> Iterator[np.ndarray]:
    """Yields a completed request's `count` vectors in order, as the rows of a few matrices."""
    done = 0
    while done < count:
        with connection.cursor() as cursor:
            select = f'SELECT "count", data FROM {_TABLE} WHERE request_id = %s AND "first" = %s'
            found = cursor.execute(select, [request.pk, done]).fetchone()
        if found is None:
            raise ApiError("texts_blanked", f"The results of {request.public_id} are no longer kept. Send it again.")
        yield np.frombuffer(found[1], "<f4").reshape(found[0], -1)
        done += found[0]


def unwanted(web: Process, leases: Collection[str]) -> list[int]:
    """The ended requests that have vectors and no client. `leases` is this web process's own, changing set."""
    rows = Vectors.objects.filter(request__pending_line=None)  # a line of a batch needs them for its result
    holders = rows.values_list("request", "request__finished_at", "request__web", "request__hold").distinct()
    ended = [(pk, holder, token) for pk, finished_at, holder, token in holders if finished_at]
    others = {holder for _, holder, _ in ended} - {web.pk}
    living = set(Process.objects.living().filter(pk__in=others).values_list("pk", flat=True)) if others else ()
    return [pk for pk, holder, token in ended if (token not in leases if holder == web.pk else holder not in living)]


@transaction.atomic(savepoint=False)
def delete(requests: Sequence[int]) -> None:
    Vectors.objects.filter(request__in=requests).delete()
