"""/api/requests/export.csv and export.jsonl. Rows are read in pages, so memory is flat and no transaction is long."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from django.http import StreamingHttpResponse

from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.control import csv_cells, pages, serializers, stored_records
from requests_app.api.control.filters import ExportFilters
from requests_app.api.control.stored_records import Record
from requests_app.api.schemas import operation
from requests_app.auth.callers import Caller
from requests_app.core.errors import invalid
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import writer
from requests_app.lifecycle import outputs
from requests_app.models.fields import compact_json
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit

SUMMARIES_AT_ONCE = 200
CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
BYTE_ORDER_MARK = "\ufeff"  # Without it, Excel reads the file in the system's legacy encoding.
# Programs may read the columns by position, so a field that records gain does not become one.
COLUMNS = list(takewhile(lambda name: name != "weights", serializers.SummarySerializer.Meta.fields))


class ExportView(ApiView):
    @operation("export", "Export requests", streams=("text/csv", "application/x-ndjson"), filters=ExportFilters)
    def get(self, request: Any, kind: str) -> StreamingHttpResponse:
        chosen = ExportFilters.read(request.query_params, self.caller.visible())
        with_texts, for_excel = (chosen.given.get(name) == "true" for name in ("texts", "excel"))
        if for_excel and kind != "csv":
            raise invalid("excel", "applies only to export.csv")
        if self.caller.can("view_request"):
            entry = self.caller.as_actor(), audit.Action.EXPORT, request.query_params.dict(), {"format": kind}
            writer.submit(audit.record, *entry).result()
        build = partial(_csv, for_excel) if kind == "csv" else _jsonl
        content = replies.stream(self.caller.user.pk, partial(build, chosen.qs, self.caller, with_texts))
        headers = {"Content-Disposition": f'attachment; filename="requests.{kind}"', "X-Accel-Buffering": "no"}
        return StreamingHttpResponse(content, content_type=CONTENT_TYPES[kind], headers=headers)


def _jsonl(requests: RequestQuerySet, caller: Caller, with_texts: bool, meter: Meter) -> Iterator[str]:
    if not with_texts:
        yield from (f"{compact_json(fields)}\n" for fields in _summaries(requests, caller, meter))
        return
    for parts in _records(requests, caller, stored_records.as_json, meter):
        yield from parts
        yield "\n"


def _csv(for_excel: bool, requests: RequestQuerySet, caller: Caller, with_texts: bool, meter: Meter) -> Iterator[str]:
    yield BYTE_ORDER_MARK * for_excel + csv_cells.row([*COLUMNS, *["input", "output"] * with_texts]) + "\r\n"
    if not with_texts:
        yield from (f"{_summary_cells(fields)}\r\n" for fields in _summaries(requests, caller, meter))
        return
    for parts in _records(requests, caller, _as_csv, meter):
        yield from parts


def _summaries(requests: RequestQuerySet, caller: Caller, meter: Meter) -> Iterator[dict[str, Any]]:
    position = None
    while rows := serializers.summaries(pages.older(requests, position)[:SUMMARIES_AT_ONCE], caller):
        position = rows[-1].created_at, rows[-1].pk
        meter.count(sum(row.size for row in rows))
        yield from (row.fields for row in rows)


def _records(
    requests: RequestQuerySet, caller: Caller, encode: stored_records.Encoder, meter: Meter
) -> Iterator[Iterator[str]]:
    position = None
    while found := list(pages.older(requests, position).values_list("created_at", "pk")[:SUMMARIES_AT_ONCE]):
        position = found[-1]
        yield from stored_records.encode_each([pk for _, pk in found], caller, encode, meter)


def _summary_cells(fields: dict[str, Any]) -> str:
    return csv_cells.row(fields[name] for name in COLUMNS)


def _as_csv(record: Record, meter: Meter) -> Iterator[str]:
    yield f"{_summary_cells(record.summary)},"
    yield from csv_cells.long_cell(csv_cells.readable_json(record.input(meter)))
    yield ","
    yield from csv_cells.long_cell(_output(record, meter))
    yield "\r\n"


def _output(record: Record, meter: Meter) -> Iterator[str]:
    """The text of the only choice, or a JSON list with the text of each."""
    for choice in record.choices:
        pieces = outputs.each_piece(choice, record.has_ended, meter, with_marks=False)
        text = "".join(content for content, _ in pieces) if record.shows_texts else None
        if len(record.choices) == 1:
            yield text or ""
        else:
            yield (", " if choice.number else "[") + json.dumps(text, ensure_ascii=False)
    yield "]" if len(record.choices) > 1 else ""
