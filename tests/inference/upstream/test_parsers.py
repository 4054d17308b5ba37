"""Whatever an upstream sends is read, or is a clear error, wherever the network cuts it."""

import json
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from inference.upstream import wire
from inference.upstream.errors import UpstreamError
from inference.upstream.events import EventReader
from inference.upstream.refusals import read_retry_after

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("bytes:\\xf0")
ANYTHING = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=2)
FRAGMENTS = [
    b"data:",
    b"error: ",
    b": ping",
    b"\n",
    b"\r\n",
    b"\r",
    b'{"a": "\xc3\xa9"}',
    b"{}",
    b"[DONE]",
    b"\ndata: {}\n",
]
CUTS = st.lists(st.integers(0, 150), max_size=8)


def read(data, cuts=(), longest=40):
    reader, found = EventReader(longest), []
    try:
        for start, end in pairwise([0, *sorted(cuts), None]):
            found += reader.feed(data[start:end])
    except UpstreamError as error:
        found.append(str(error))
    return found


def fields(**shapes):
    """An object with some of these fields, each of the right shape or of any other."""
    return st.fixed_dictionaries({}, optional={name: either(shape) for name, shape in shapes.items()})


def either(shape):
    return st.integers(0, 7).flatmap(lambda roll: ANYTHING if roll == 7 else shape)


def one(shape):
    return st.lists(either(shape), min_size=1, max_size=1)


@given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=4), max_size=20).map(b"".join), CUTS)
def test_any_stream_cut_anywhere_reads_as_the_whole_does(data, cuts):
    assert read(data, cuts) == read(data)


@given(st.lists(st.dictionaries(st.text(max_size=4), st.text(max_size=8), max_size=2), max_size=4), CUTS, st.data())
def test_events_are_read_back_with_any_line_ending(sent, cuts, data):
    end = data.draw(st.sampled_from(["\n", "\r\n", "\r"]))
    lines = [f": ping{end}event: x{end}data: {json.dumps(event, ensure_ascii=False)}{end}{end}" for event in sent]
    assert read(f"{''.join(lines)}data: [DONE]{end}data: junk{end}".encode(), cuts, longest=1000) == sent


ENTRY = {"bytes": one(st.integers(0, 255)), "logprob": st.floats()}
LOGPROBS = fields(content=one(st.fixed_dictionaries(ENTRY | {"top_logprobs": one(fields(**ENTRY))}))) | (
    st.fixed_dictionaries({"tokens": one(st.text()), "token_logprobs": one(st.floats()), "top_logprobs": one(ANYTHING)})
)
CHOICE = fields(text=st.text(), token_ids=one(st.integers(-1, 10)), finish_reason=st.just("stop"), logprobs=LOGPROBS)
USAGE = fields(completion_tokens=st.integers(), prompt_tokens_details=fields(cached_tokens=st.integers()))


@given(fields(choices=one(CHOICE), usage=USAGE, timings=fields(predicted_n=st.integers(), cache_n=st.integers())))
def test_any_event_gives_a_chunk_that_can_be_stored_or_a_clear_error(event):
    with suppress(UpstreamError):
        chunk = wire.read(event, vocabulary_size=10)
        assert isinstance(chunk.text, str) and all(token in range(10) for token in chunk.ids or ())
        assert min(chunk.count or 0, chunk.cached_tokens or 0) >= 0
        json.dumps(asdict(chunk), allow_nan=False)


@given(
    st.text()
    | st.from_regex(r"(Sun, )?[0-9]{1,3} Dec [0-9]{1,12} [0-9]{2}:[0-9]{2}(:00)? (GMT|\+9999)?", fullmatch=True)
)
def test_any_retry_after_is_a_wait_or_nothing(header):
    assert (read_retry_after(header, 0) or 0) >= 0


def test_retry_after_is_in_seconds_or_a_date():
    headers = (
        "7",
        "Thu, 01 Jan 1970 00:01:00 GMT",
        "Thu Jan  1 00:01:00 1970",
        "Thu, 01 Jan 1970 00:00:01 GMT",
        "-1",
        "",
    )
    assert [read_retry_after(header, now=10) for header in headers] == [7, 50, 50, 0, None, None]
