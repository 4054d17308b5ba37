"""Whole records as JSON text. The stored input is passed through in slices, and the output is read in parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db import connection

from requests_app.api import replies
from requests_app.api.control import serializers
from requests_app.api.openai import shapes, stored_choices
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.core.errors import texts_blanked
from requests_app.core.redaction import without_quotes
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs, versions
from requests_app.lifecycle.outputs import StoredChoice
from requests_app.models import Body, Request
from requests_app.models.fields import compact_json
from requests_app.models.processes import UPSTREAM
from requests_app.reporting import events

RECORDS_AT_ONCE = 50
FIRST_SLICE = replies.SMALL_BYTES + 1  # more than a small reply may have, so its meter raises here
SLICE = 2**20


@dataclass
class Record:
    """A request's record, whose texts are read only on demand.

    Output is only ever appended, so they agree with the counts even then.
    """

    pk: int
    summary: dict[str, Any]
    events: list[dict[str, Any]]
    choices: list[StoredChoice]
    shows_texts: bool
    starts: dict[int, list[versions.Start]]  # of the versions of the weights, by choice

    def weight_versions(self, choice: StoredChoice) -> list[dict[str, Any]]:
        """An upstream's versions are not known."""
        is_known = not (self.summary["weights"] or "").startswith(UPSTREAM)
        return versions.as_spans(self.starts[choice.number], choice.completion_tokens) if is_known else []

    @property
    def has_ended(self) -> bool:
        return self.summary["finished_at"] is not None

    def input(self, meter: Meter) -> Iterator[str]:
        """Slices of the body's JSON, or none if the body is not shown."""
        return stored_input(self.pk, self.summary["id"], meter) if self.shows_texts else iter(())


Encoder = Callable[[Record, Meter], Iterator[str]]


def stored_input(pk: int, public_id: str, meter: Meter) -> Iterator[str]:
    """A database reads a text from its beginning for each slice, so the slices grow, to keep the total cost linear."""
    start, size = 0, FIRST_SLICE
    while True:
        with connection.cursor() as cursor:
            select = f"SELECT substr(input, %s, %s) FROM {Body._meta.db_table} WHERE request_id = %s"
            [text] = cursor.execute(select, [start + 1, size, pk]).fetchone() or [None]
        if text is None:
            if start or not Request.objects.filter(pk=pk, blanked_at=None).exists():
                raise texts_blanked(public_id)
            return
        meter.count(len(text))
        yield text
        if len(text) < size:
            return
        start += size
        size = max(SLICE, start // 4)


def encode_each(pks: Sequence[int], caller: Caller, encode: Encoder, meter: Meter) -> Iterator[Iterator[str]]:
    """Yields the parts of each of these records that still exists. Use up one's parts before asking for the next.

    Small records are encoded several at a time, each from one snapshot. A large one is read as it is sent.
    """
    done = 0
    while done < len(pks):
        texts, size, large = [], 0, None
        with database.read_snapshot():
            for record in _load(pks[done : done + RECORDS_AT_ONCE], caller):
                done += 1
                if record is None:
                    continue
                if (text := _if_small(record, encode)) is None:
                    large = record.pk
                    break
                texts.append(text)
                if (size := size + len(text)) > replies.SMALL_BYTES:
                    break
        meter.count(size)
        yield from (iter([text]) for text in texts)
        if large:
            meter.count(FIRST_SLICE)
            with database.read_snapshot():  # It may have been blanked while the client read the others.
                [record] = _load([large], caller)
            if record:
                meter.count(outputs.ROW_BYTES * len(record.choices))
                yield encode(record, meter)


def as_json(record: Record, meter: Meter) -> Iterator[str]:
    yield replies.opening(record.summary, "input")
    slices = record.input(meter)
    yield next(slices, "null")
    yield from slices
    yield ',"choices":'
    yield from replies.joined(_choice(record, choice, meter) for choice in record.choices)
    yield f',"events":{compact_json(record.events)}}}'


def _if_small(record: Record, encode: Encoder) -> str | None:
    def build(meter: Meter) -> Iterator[str]:
        meter.count(outputs.ROW_BYTES * len(record.choices))
        return encode(record, meter)

    return replies.if_small(build)


def _load(pks: Sequence[int], caller: Caller) -> Iterator[Record | None]:
    summaries = {row.pk: row for row in serializers.summaries(Request.objects.filter(pk__in=pks), caller)}
    changes, starts = events.read(pks), versions.read(pks)
    for pk in pks:
        if row := summaries.get(pk):
            shown = [_event(each, row.shows_texts) for each in changes.get(pk, ())]
            yield Record(pk, row.fields, shown, outputs.stored_choices([pk])[pk], row.shows_texts, starts[pk])
        else:
            yield None


def _event(change: events.StatusChange, shows_texts: bool) -> dict[str, Any]:
    event = {"at": serializers.iso_time(change.at), "kind": change.kind}
    if change.cause is not None:
        event["cause"] = change.cause if shows_texts else without_quotes(change.cause)
    return event


def _choice(record: Record, choice: StoredChoice, meter: Meter) -> Iterator[str]:
    fields: dict[str, Any] = {"index": choice.number, "text": None, "completion_tokens": choice.completion_tokens}
    last: dict[str, Any] = {}
    long_marks: set[str] = set()
    if record.shows_texts:
        output, long_marks = outputs.without_logprobs(outputs.each_piece(choice, record.has_ended, meter))
        extras = shapes.extras(output, record.summary["id"], choice.number)
        last |= {"token_ids": extras.pop("token_ids")} if output.token_ids else {}
        last |= {"cut_tool_call": output.call_text} if output.call_text else {}
        fields |= {"text": output.text, **extras}
    last |= {"finish_reason": choice.finish_reason, "weight_versions": record.weight_versions(choice)}
    if not long_marks:
        yield compact_json(fields | last)
        return
    # The logprobs can be a thousand times the size of the text, so they are read again, and sent as they are read.
    yield compact_json(fields)[:-1]
    if "logprobs" in long_marks:
        yield ',"logprobs":'
        entries = outputs.logprobs_in(outputs.each_piece(choice, False, meter))
        yield from replies.joined([compact_json(shapes.logprobs(some))[1:-1]] for some in entries)
    if "prompt_logprobs" in long_marks:
        yield ',"prompt_logprobs":'
        yield from stored_choices.prompt_logprobs(choice, meter)
    yield "," + compact_json(last).removeprefix("{")
