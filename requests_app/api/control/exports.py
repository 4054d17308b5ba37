"""Exports of requests, rollouts and usage. Requests are read in pages, so memory is flat and no transaction is long."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile
from typing import Any

from django.http import StreamingHttpResponse

from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.control import csv_cells, pages, rollouts, serializers, stored_records
from requests_app.api.control.filters import ExportFilters, RequestFilters, StrictFilters, UsageExportFilters
from requests_app.api.control.stored_records import Record
from requests_app.api.schemas import operation
from requests_app.auth.callers import Caller
from requests_app.core import threads
from requests_app.core.errors import invalid
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import writer
from requests_app.lifecycle import outputs
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit
from requests_app.reporting import usage

SUMMARIES_AT_ONCE = 200
CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
MEDIA_TYPES = ("text/csv", "application/x-ndjson")
BYTE_ORDER_MARK = "\ufeff"  # Without it, Excel reads the file in the system's legacy encoding.
# Programs may read the columns by position, so a field that records gain comes last, and only with `columns=all`.
COLUMNS = list(takewhile(lambda name: name != "weights", serializers.SummarySerializer.Meta.fields))
LATER_COLUMNS = serializers.SummarySerializer.Meta.fields[len(COLUMNS) :]


@dataclass(frozen=True)
class Matches:
    parts: pages.Parts
    whole: RequestQuerySet
    caller: Caller

    def summaries(self, meter: Meter) -> Iterator[dict[str, Any]]:
        for pks in self._groups():
            rows = serializers.summaries(self.whole.starting_from(Request.objects.filter(pk__in=pks)), self.caller)
            meter.count(sum(row.size for row in rows))
            yield from (row.fields for row in sorted(rows, key=lambda row: (row.created_at, row.pk), reverse=True))

    def records(self, encode: stored_records.Encoder, meter: Meter) -> Iterator[Iterator[str]]:
        for pks in self._groups():
            yield from stored_records.encode_each(pks, self.caller, encode, meter)

    def _groups(self) -> Iterator[list[int]]:
        return replies.in_groups(pages.each(self.parts, SUMMARIES_AT_ONCE), SUMMARIES_AT_ONCE)


class ExportView(ApiView):
    @operation("export", "Export requests", streams=MEDIA_TYPES, filters=ExportFilters)
    def get(self, request: Any, kind: str) -> StreamingHttpResponse:
        chosen = ExportFilters.read(request.query_params, self.caller.visible())
        matches = Matches(chosen.parts(self.caller.reach("view_request")), chosen.qs, self.caller)
        later = LATER_COLUMNS if "columns" in chosen.given else []
        build = partial(partial(_csv, later) if kind == "csv" else _jsonl, matches, chosen.given.get("texts") == "true")
        return _download(self.caller, chosen, "requests", kind, build)


class RolloutExportView(ApiView):
    @operation("export_rollouts", "Export rollouts for training", streams=MEDIA_TYPES[1:], filters=RequestFilters)
    def get(self, request: Any) -> StreamingHttpResponse:
        chosen = RequestFilters.read(request.query_params, self.caller.visible())
        matches = Matches(chosen.parts(self.caller.reach("view_request")), chosen.qs, self.caller)

        def build(meter: Meter) -> Iterator[str]:
            return chain.from_iterable(matches.records(rollouts.as_lines, meter))

        return _download(self.caller, chosen, "rollouts", "jsonl", build)


class UsageExportView(ApiView):
    get_threads = threads.reports

    @operation("export_usage", "Export the usage", streams=MEDIA_TYPES, filters=UsageExportFilters)
    def get(self, request: Any, kind: str) -> StreamingHttpResponse:
        asked = UsageExportFilters.read(request.query_params, Request.objects.none())
        usage.report([], asked.given, self.caller)  # It refuses a period that a prune has cut, before the reply starts.

        def build(meter: Meter) -> Iterator[str]:
            if kind == "csv":
                yield csv_cells.row([*asked.groups, *usage.SUMS, "cost"]) + "\r\n"
            for row in usage.report(asked.groups, asked.given, self.caller, meter):
                yield f"{csv_cells.row(row.values())}\r\n" if kind == "csv" else f"{compact_json(row)}\n"

        return _download(self.caller, asked, "usage", kind, build)


def _download(
    caller: Caller, chosen: StrictFilters, name: str, kind: str, build: replies.Builder
) -> StreamingHttpResponse:
    """Writes the audit entry, unless the caller can see only their own requests, and then starts the reply."""
    if (for_excel := chosen.given.get("excel") == "true") and kind != "csv":
        raise invalid("excel", "applies only to export.csv")
    if caller.can_somewhere("view_request"):
        query = {parameter: ",".join(values) for parameter, values in chosen.data.lists()} if chosen.data else {}
        result = {"format": kind} | ({} if name == "requests" else {"report": name})
        query |= {"texts": "true"} if name == "rollouts" else {}
        if query.get("texts") == "true":
            result["texts"] = "all" if caller.can("view_text") else "own"
        writer.submit(audit.record, caller.as_actor(), audit.Action.EXPORT, query, result).result()

    def marked(meter: Meter) -> Iterator[str]:
        yield BYTE_ORDER_MARK * for_excel
        yield from build(meter)

    headers = {"Content-Disposition": f'attachment; filename="{name}.{kind}"', "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(replies.stream(caller.user.pk, marked), CONTENT_TYPES[kind], headers=headers)


def _jsonl(matches: Matches, with_texts: bool, meter: Meter) -> Iterator[str]:
    if not with_texts:
        yield from (f"{compact_json(fields)}\n" for fields in matches.summaries(meter))
        return
    for parts in matches.records(stored_records.as_json, meter):
        yield from parts
        yield "\n"


def _csv(later: Sequence[str], matches: Matches, with_texts: bool, meter: Meter) -> Iterator[str]:
    yield csv_cells.row([*COLUMNS, *["input", "output"] * with_texts, *later]) + "\r\n"
    if not with_texts:
        names = [*COLUMNS, *later]
        yield from (f"{_cells(fields, names)}\r\n" for fields in matches.summaries(meter))
        return
    for parts in matches.records(partial(_as_csv, later), meter):
        yield from parts


def _cells(fields: dict[str, Any], names: Sequence[str]) -> str:
    return csv_cells.row(fields[name] for name in names)


def _as_csv(later: Sequence[str], record: Record, meter: Meter) -> Iterator[str]:
    yield f"{_cells(record.summary, COLUMNS)},"
    yield from csv_cells.long_cell(csv_cells.readable_json(record.input(meter)))
    yield ","
    yield from csv_cells.long_cell(_output(record, meter))
    yield f",{_cells(record.summary, later)}\r\n" if later else "\r\n"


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
