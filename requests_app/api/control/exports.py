"""/api/requests/export.csv and export.jsonl. Rows are read in pages, so memory is flat and no transaction is long."""

import csv
import io
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from django.http import StreamingHttpResponse

from requests_app.api.base import ApiView
from requests_app.api.control import pages, serializers
from requests_app.api.control.filters import ExportFilters
from requests_app.api.schemas import operation
from requests_app.auth.callers import Caller
from requests_app.core import threads
from requests_app.core.writer import writer
from requests_app.models import Request
from requests_app.models.fields import compact_json, printable
from requests_app.models.requests import RequestQuerySet
from requests_app.operations import audit

SUMMARIES_AT_ONCE = 1000
RECORDS_AT_ONCE = 50
CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}

# Matches where a spreadsheet could see the start of a formula. In many locales it splits at semicolons even in quotes.
_FORMULA = re.compile(r"^(?=[\t\r\n])|(?:^|(?<=[;\t]))(?=[\s\"]*+[-=+@\uff0d\uff1d\uff0b\uff20])")


class ExportView(ApiView):
    @operation("export", "Export requests", streams=("text/csv", "application/x-ndjson"), filters=ExportFilters)
    def get(self, request: Any, kind: str) -> StreamingHttpResponse:
        chosen = ExportFilters.read(request.query_params, self.caller.visible())
        if self.caller.can("view_request"):
            entry = self.caller.as_actor(), audit.Action.EXPORT, request.query_params.dict(), {"format": kind}
            writer.submit(audit.record, *entry).result()
        content = _stream(chosen.qs, self.caller, kind, chosen.given.get("texts") == "true")
        headers = {"Content-Disposition": f'attachment; filename="requests.{kind}"', "X-Accel-Buffering": "no"}
        return StreamingHttpResponse(content, content_type=CONTENT_TYPES[kind], headers=headers)


async def _stream(requests: RequestQuerySet, caller: Caller, kind: str, with_texts: bool) -> AsyncIterator[bytes]:
    columns = [*serializers.SummarySerializer.Meta.fields, *(("input", "output") if with_texts else ())]
    yield _csv([columns]) if kind == "csv" else b""
    encoded = (_encode(rows, kind, columns) for rows in _read_pages(requests, caller, with_texts))
    while (data := await threads.reports.run(next, encoded, None)) is not None:
        yield data


def _read_pages(requests: RequestQuerySet, caller: Caller, with_texts: bool) -> Iterator[Iterable[dict[str, Any]]]:
    size, position = RECORDS_AT_ONCE if with_texts else SUMMARIES_AT_ONCE, None
    while found := serializers.summaries(pages.older(requests, position)[:size], caller):
        position = next(reversed(found))
        if with_texts:
            page = Request.objects.filter(pk__in=[pk for _, pk in found])
            yield serializers.records(pages.older(page, None), caller)
        else:
            yield found.values()


def _encode(rows: Iterable[dict[str, Any]], kind: str, columns: list[str]) -> bytes:
    if kind == "jsonl":
        return "".join(f"{compact_json(row)}\n" for row in rows).encode()
    for row in rows if "output" in columns else ():
        texts = [choice["text"] for choice in row["choices"]]
        row["output"] = texts[0] if len(texts) == 1 else texts or None
    return _csv([_cell(row[name]) for name in columns] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub("'", printable(value) or "") if isinstance(value, str) else value


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
