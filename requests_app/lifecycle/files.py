"""Stores, reads and removes the lines of files."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from django.db import connection, transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.models import Batch, File, FileLine

SLICE_BYTES = 2**20  # about the most that one statement reads, writes or deletes
SLICE_LINES = 2500

_TABLE = FileLine._meta.db_table
_SIZES = f"SELECT position, size FROM {_TABLE} WHERE file_id = %s AND position >= %s ORDER BY position LIMIT %s"


class Line(NamedTuple):
    position: int
    custom_id: str | None
    end_user: str | None
    data: bytes


def create(**fields: Any) -> File:
    """Nobody sees the file until `is_whole` is set."""
    return File.objects.create(public_id=f"file-{secrets.token_hex(12)}", created_at=database.now(), **fields)


def write(file: int, lines: Sequence[Line]) -> None:
    text = FileLine._meta.get_field("custom_id").get_prep_value
    database.write_rows(
        f"INSERT INTO {_TABLE} (file_id, position, size, custom_id, end_user, data) {{values}}",
        [(file, each.position, len(each.data), text(each.custom_id), text(each.end_user), each.data) for each in lines],
    )


def read_some(file: int, start: int, most: int = SLICE_LINES) -> list[Line]:
    """The next lines from this position on. There is at least one, unless the file has ended."""
    rows = _slice(file, start, most).order_by("position").values_list(*Line._fields)
    return [Line(position, name, end_user, bytes(data)) for position, name, end_user, data in rows]


def content(file: File, meter: Meter) -> Iterator[bytes]:
    start = 0
    while lines := read_some(file.pk, start):
        meter.count(sum(len(line.data) for line in lines))
        yield from (line.data for line in lines)
        start = lines[-1].position + 1
    if not File.objects.available().filter(pk=file.pk).exists():  # some of its lines may have been missed
        raise ApiError("not_found", f"{file} was deleted while it was being read.")


def lock(chosen: QuerySet[File]) -> QuerySet[File, int]:
    """Whoever changes several files, or a file and its lines, first locks the files in this one order."""
    pks = chosen.order_by(database.unindexed("pk")).values_list("pk", flat=True)
    list(pks.select_for_update(no_key=True, of=("self",)))
    return pks


def not_in_use() -> QuerySet[File]:
    needs = Q(input_file=OuterRef("pk")) | Q(output_file=OuterRef("pk")) | Q(error_file=OuterRef("pk"))
    return File.objects.filter(~Exists(Batch.objects.filter(needs, finished_at=None)))


def expired() -> QuerySet[File]:
    return not_in_use().filter(expires_at__lte=database.now())


@transaction.atomic(savepoint=False)
def remove_some() -> bool:
    """Removes a slice of an expired file, or returns False. Its row stays, for batches and lists to name."""
    if (pk := expired().select_for_update(no_key=True, skip_locked=True).values_list("pk", flat=True).first()) is None:
        return False
    if not _slice(pk, 0, SLICE_LINES).delete()[0]:
        File.objects.filter(pk=pk).update(
            filename="", bytes=0, model=None, faults=None, is_whole=False, expires_at=None
        )
    return True


def _slice(file: int, start: int, most: int) -> QuerySet[FileLine]:
    last, room = -1, SLICE_BYTES
    with connection.cursor() as cursor:
        for position, size in cursor.execute(_SIZES, [file, start, most]).fetchall():
            last = position
            if (room := room - size) <= 0:
                break
    return FileLine.objects.filter(file=file, position__gte=start, position__lte=last)
