"""Reads an uploaded file as the lines of a batch, and stores it. Memory does not grow with the file."""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import IO, Any

from django.db.models import Sum

from requests_app.admission.requests import end_user_in
from requests_app.api.decoding import decode, one_call
from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import writer
from requests_app.lifecycle import files
from requests_app.lifecycle.files import Line
from requests_app.models import File
from requests_app.reporting.models import ModelNames

MOST_FAULTS = 100
MOST_EMPTY_LINES = 10 * limits.BATCH_LINES
UPLOAD_LEASE = timedelta(minutes=2)  # What an outage or a crash leaves of an upload is removed after this long.
SPARE_BYTES = 2**23  # No upload takes the last of a disk, since the database needs room even to delete it again.
_BLANK = "\ufeff \t\r\n"


def parse(data: bytes) -> Any:
    """A line's JSON. It raises UnicodeDecodeError or ApiError."""
    return decode(data.decode().strip(_BLANK))


class LineReader:
    """Splits a file into the rows to store, and notes why no batch could run it. Every byte is in one row."""

    def __init__(self) -> None:
        self.faults: list[dict[str, Any]] = []
        self.models: set[str | None] = set()
        self.count = 0  # of the lines that are not empty
        self._numbers: dict[str, int] = {}  # the line that has each custom_id

    def read(self, file: IO[bytes]) -> Iterator[Line]:
        before = bytearray()
        for number, data in enumerate(iter(partial(file.readline, limits.BODY_BYTES + 1), b""), 1):
            is_empty = not data.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n")
            if self._is_an_array(number, data) or self._is_past_a_limit(number, data, is_empty, len(before)):
                before += data
                break
            if is_empty:
                before += data
                continue
            yield Line(self.count, *self._names(number, data), bytes(before) + data)
            before.clear()
            self.count += 1
        if not self.count and not self.faults:
            self._add_fault(None, "empty_file", "The file has no lines.")
        position = self.count
        while rest := bytes(before) or file.read(files.SLICE_BYTES):
            yield Line(position, None, None, rest)
            before, position = bytearray(), position + 1

    def _is_an_array(self, number: int, data: bytes) -> bool:
        if self.count or not data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
            return False
        message = "The file is one JSON array, and must be JSON Lines: each request on a line of its own."
        self._add_fault(number, "invalid_json_line", f"{message} `jq -c '.[]' FILE` converts it.")
        return True

    def _is_past_a_limit(self, number: int, data: bytes, is_empty: bool, empty_bytes: int) -> bool:
        if len(data) > limits.BODY_BYTES:
            self._add_fault(number, "line_too_large", f"Line {number} has more than {limits.BODY_BYTES} bytes.")
        elif is_empty and (number - self.count > MOST_EMPTY_LINES or empty_bytes > limits.BODY_BYTES):
            self._add_fault(number, "too_many_lines", f"By line {number} there are too many empty lines.")
        elif not is_empty and self.count == limits.BATCH_LINES:
            message = f"Line {number} is past the {limits.BATCH_LINES} requests that a batch may have. Split the file."
            self._add_fault(number, "too_many_lines", message)
        else:
            return False
        return True

    def _names(self, number: int, data: bytes) -> tuple[str | None, str | None]:
        """The line's custom_id and end user."""
        try:
            with one_call():
                line = parse(data)
        except UnicodeDecodeError:
            return self._add_fault(number, "invalid_json_line", f"Line {number} is not UTF-8. Save the file as that.")
        except ApiError as error:
            message = f"Line {number} cannot be read. {error.message.replace('The body', 'It')}"
            return self._add_fault(number, "invalid_json_line", message)
        name = line.get("custom_id") if isinstance(line, dict) else None
        if not (isinstance(name, str) and 0 < len(name) <= limits.CUSTOM_ID_LENGTH):
            rule = f"must be an object whose `custom_id` is a string of 1 to {limits.CUSTOM_ID_LENGTH} characters"
            return self._add_fault(number, "missing_custom_id", f"Line {number} {rule}.", "custom_id")
        if (first := self._numbers.setdefault(name, number)) != number:
            message = f"Line {number} has the `custom_id` {quoted(name)}, which line {first} has too."
            return self._add_fault(number, "duplicate_custom_id", message, "custom_id")
        body = line["body"] if isinstance(line.get("body"), dict) else {}
        model, end_user = _short_text(body.get("model")), _short_text(end_user_in(body))
        if len(self.models) < 2:
            self.models.add(model)
        return name, end_user

    def _add_fault(self, line: int | None, code: str, message: str, param: str | None = None) -> tuple[None, None]:
        if len(self.faults) < MOST_FAULTS:
            self.faults.append({"code": code, "line": line, "message": message, "param": param})
        return None, None


def store(caller: Caller, upload: IO[bytes], name: str, size: int, keep_seconds: int | None) -> File:
    """Stores an uploaded file a slice at a time, so that no other write waits for long."""
    file = writer.submit(_begin, caller, name, size).result()
    reader, lines, room = LineReader(), [], files.SLICE_BYTES
    try:
        for line in reader.read(upload):
            lines.append(line)
            if (room := room - len(line.data)) <= 0 or len(lines) == files.SLICE_LINES:
                writer.submit(_write, file, lines).result()
                lines, room = [], files.SLICE_BYTES
        model = reader.models.pop() if len(reader.models) == 1 else None
        fields = {
            "lines": reader.count,
            "faults": reader.faults or None,
            "model": model and ModelNames().unaliased(model),
        }
        return writer.submit(_end, file, lines, keep_seconds, fields).result()
    except Exception:
        writer.submit(lambda: File.objects.filter(pk=file.pk).update(expires_at=database.now()))
        raise


def too_large() -> ApiError:
    return ApiError("body_too_large", f"A file may have at most {limits.FILE_BYTES} bytes. Split it.", "file")


def _begin(caller: Caller, name: str, size: int) -> File:
    now = database.now()
    kept = File.objects.filter(user=caller.user).exclude(expires_at__lte=now).aggregate(sum=Sum("bytes", default=0))
    if kept["sum"] + size > limits.FILES_BYTES:
        message = f"One user may keep {limits.FILES_BYTES} bytes of files, and you have {kept['sum']}. Delete some."
        raise ApiError("body_too_large", message, "file")
    _require_room(size)
    owner = {"user": caller.user, "key": caller.key, "team_id": caller.team_id}
    return files.create(**owner, filename=name, purpose="batch", bytes=size, expires_at=now + UPLOAD_LEASE)


def _write(file: File, lines: list[Line]) -> None:
    """Stores a slice, and renews the upload's lease."""
    _require_room(sum(len(line.data) for line in lines))
    now = database.now()
    unchanged = File.objects.filter(pk=file.pk, expires_at=file.expires_at, expires_at__gt=now)
    if not unchanged.update(expires_at=now + UPLOAD_LEASE):
        raise ApiError("conflict", "The file was removed while it was being stored. Send it again.")
    file.expires_at = now + UPLOAD_LEASE
    files.write(file.pk, lines)


def _require_room(size: int) -> None:
    if size + SPARE_BYTES > database.free_bytes():
        raise ApiError("database_unavailable", "The database's disk has too little room for this file.", "file")


def _end(file: File, lines: list[Line], keep_seconds: int | None, fields: dict[str, Any]) -> File:
    _write(file, lines)
    expires_at = file.created_at + timedelta(seconds=keep_seconds) if keep_seconds else None
    File.objects.filter(pk=file.pk).update(is_whole=True, expires_at=expires_at, **fields)
    return File.objects.get(pk=file.pk)


def _short_text(value: Any) -> str | None:
    return value[: limits.NAME_LENGTH] or None if isinstance(value, str) else None
