import json
from importlib import import_module
from unittest import mock

from django.apps import apps
from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import chunks, outputs, settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Chunk, Request
from requests_app.models.fields import compact_json

texts = st.lists(st.sampled_from([*'a"\\]},\0é', '],"content":[', '],"marks":[', "null"]), max_size=3).map("".join)
logprobs = st.lists(
    st.tuples(texts, st.none() | st.floats(-9, 0), st.lists(st.tuples(texts, st.just(-1.5)), max_size=2))
)
marks = st.fixed_dictionaries(
    {}, optional={"reasoning": texts, "logprobs": logprobs, "calls": st.lists(st.just({"index": 0}), max_size=2)}
)
pieces = st.lists(st.tuples(st.integers(0, 9) | texts, texts, st.none() | marks.filter(bool)), min_size=1, max_size=4)


def stored(some):
    return compact_json(chunks.chunk_data(*map(list, zip(*some, strict=True))))


@settings(settings.get_profile("seeded"), max_examples=60)
@given(st.lists(pieces, min_size=1, max_size=3))
def test_chunks_merged_as_text_are_the_chunk_of_all_their_pieces(runs):
    merged = chunks.merge([(len(run), stored(run)) for run in runs])
    assert merged == stored([piece for run in runs for piece in run])
    assert chunks.ids(merged) == json.loads(merged)["ids"]


@settings(settings.get_profile("seeded"), max_examples=60)
@given(pieces)
def test_a_chunk_parsed_in_parts_gives_what_parsing_it_whole_does(some):
    text = stored(some)
    whole = list(enumerate((content, marks) for _, content, marks in json.loads(json.dumps(some))))
    assert list(chunks.pieces(text)) == whole
    with mock.patch.multiple(chunks, PARSED_WHOLE=0, LOGPROBS_AT_ONCE=1):
        assert list(chunks.pieces(text)) == whole
        split = [piece for _, piece in chunks.pieces(text, split=True)]
    assert OutputDelta.of(split) == OutputDelta.of(piece for _, piece in whole)
    assert all(len((marks or {}).get("logprobs", ())) <= 1 for _, marks in split)


def test_one_long_choice_is_settled_in_short_writes_and_a_small_request_does_not_wait_for_it(world):
    long, short = world.start(), world.start()
    for first in range(0, 2050, 50):
        world.append(long, [f"{number} " for number in range(first, first + 50)], first=first)
    world.append(short, "a")
    world.append(short, "b", first=1)
    transitions.abort(Request.objects.all(), AbortCause("timeout"))

    assert settling.settle(500)
    assert list(Request.objects.order_by("pk").values_list("settled", flat=True)) == [False, True]
    assert [settling.settle(500) for _ in range(3)] == [True, True, False]
    assert sorted(Chunk.objects.values_list("count", flat=True)) == [2, 50, 500, 500, 500, 500]
    [(_, output)] = outputs.read_choices(Request.objects.get(pk=long.request.pk))
    assert output.text.split() == list(map(str, range(2050)))


def test_what_the_first_release_stored_as_one_chunk_is_split_and_its_thinking_counted(world):
    claim, marks = world.start(endpoint="responses"), [{"reasoning": "Hm"}] * 600 + [None] * 600
    world.append(claim, list(map(str, range(1200))), marks=marks)
    Request.objects.update(reasoning_tokens=None)
    before = outputs.read_choices(claim.request)
    conversion = import_module("requests_app.migrations.0020_convert_stored_forms")
    conversion.count_reasoning(apps, None), conversion.split_long_chunks(apps, None)
    assert sorted(Chunk.objects.values_list("count", flat=True)) == [200, 500, 500]
    assert (outputs.read_choices(claim.request), Request.objects.get().reasoning_tokens) == (before, 600)
    assert outputs.read_some(before[0][0], 1100, Meter()) == [(str(number), None) for number in range(1100, 1200)]
