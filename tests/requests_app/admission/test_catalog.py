"""Engines with other flags or versions, side by side."""

import json
import threading
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.utils import timezone
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from inference.interface.backend import Loaded
from inference.interface.card import FEATURES, ModelCard
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.upstream.servers import UpstreamModel
from requests_app.admission import catalog
from requests_app.core.errors import ApiError
from requests_app.lifecycle import housekeeping, matching
from requests_app.models import ModelRevision, Process, Request
from requests_app.worker import pins
from requests_app.worker.publishing import publish

CARD = ModelCard(1000, 9, [], {}, "first", {}, ["completions", "chat", *FEATURES])
SCALARS = st.none() | st.integers() | st.text("a\0\ud800", max_size=2)
TOKENIZER = Tokenizer(WordLevel({"a": 0}, "a"))


@pytest.fixture
def start(world):
    """A function that starts an engine, whose card differs from CARD as its keywords say."""
    world.engine.delete()

    def start(name="m", commit=None, quantization=None, **card):
        engine = world.add_process("engine", model=name)
        backend = SimpleNamespace(card=replace(CARD, **card), tokenizer=TOKENIZER)
        publish(engine, EngineOptions(name), Loaded(backend, "weights", "cpu", "", commit, quantization).description)
        return engine

    return start


def stop(engine, seconds_ago=0):
    row = Process.objects.filter(pk=engine.pk)
    housekeeping.release(row)
    row.update(beat_at=timezone.now() - timedelta(seconds=seconds_ago))


def admit(world, length, **values):
    model, params, prompts = catalog.resolve("m"), SamplingParams(**values), [[0] * length]
    return world.admit(params=params, prompts=prompts, weights=model.weights, needs=model.needs(params, prompts)).pk


def claimed(world, engine):
    return [claim.request.pk for claim in world.claim(engine)]


def test_admission_follows_the_engines_that_are_alive(start):
    def card():
        found = catalog.resolve("m").encoder.card
        return found.max_length, found.chat_template, "min_tokens" in found.features

    first, second = start(), start(max_length=64, chat_template="second", features=["completions", "chat"])
    assert card() == (1000, "second", True)
    stop(second)
    assert card() == (1000, "first", True)
    start(max_length=64, chat_template=None, features=["completions"])
    assert card() == (1000, "first", True)
    stop(first)
    assert card() == (64, None, False)


def test_an_engine_claims_only_what_it_can_finish(world, start):
    large, small = start(), start(max_length=64, features=["completions"])
    too_much = [admit(world, 200, max_tokens=1), admit(world, 5, max_tokens=60), admit(world, 5)]
    too_much += [
        admit(world, 5, max_tokens=9, min_tokens=2),
        admit(world, 64, max_tokens=1),
        admit(world, 5, presence_penalty=1),
    ]
    fitting = [admit(world, 5, max_tokens=59), world.admit().pk]
    matching.lower_unmet_needs()
    assert (claimed(world, small), claimed(world, large)) == (fitting, too_much)


def test_a_request_that_no_single_engine_can_serve_is_refused(world, start):
    start(features=["completions"]), start(max_length=64)
    with pytest.raises(ApiError, match="both min_tokens and room for a prompt of 200"):
        admit(world, 200, min_tokens=2)


def test_a_request_waits_a_minute_for_its_larger_engine(world, start):
    large, small = start(), start(max_length=64, features=["completions"])
    endless, picky = admit(world, 5), admit(world, 5, min_tokens=2)
    Process.objects.update(started_at=timezone.now() - timedelta(hours=1))
    for seconds, expected in (50, []), (70, [endless]):
        stop(large, seconds)
        matching.lower_unmet_needs()
        assert claimed(world, small) == expected
    assert "lack a feature" in Request.objects.get(pk=picky).error["message"]


def test_a_restart_with_a_shorter_context_resumes_at_once(world, start):
    first = start()
    request = admit(world, 5)
    assert claimed(world, first) == [request]
    stop(first, seconds_ago=1)
    assert claimed(world, start(max_length=64)) == [request]


@pytest.mark.parametrize("column", ["card = '{'", "card = '[]'", "card = '{\"max_length\": 1}'", "tokenizer = 'x'"])
def test_an_unreadable_model_fails_alone_until_its_engine_restarts(start, column):
    start(), start("other")
    table, name = (Process, "model") if column.startswith("card") else (ModelRevision, "name")
    blob = column.replace("'x'", "%s"), [b"x"] * column.count("'x'")
    connection.cursor().execute(f"UPDATE {table._meta.db_table} SET {blob[0]} WHERE {name} = 'm'", blob[1])
    assert [model.name for model in catalog.served()] == ["other"]
    with pytest.raises(ApiError, match="cannot be read") as refused:
        catalog.resolve("m")
    assert refused.value.status == 503
    start()
    assert [model.name for model in catalog.served()] == ["m", "other"]


@settings(settings.get_profile("seeded"), max_examples=50)
@given(
    st.dictionaries(
        st.sampled_from([*CARD.to_json(), "future"]),
        st.recursive(SCALARS, lambda each: st.lists(each) | st.dictionaries(SCALARS, each), max_leaves=4),
        max_size=2,
    )
)
def test_any_stored_card_is_read_or_refused(changes):
    try:
        card = catalog._CARD.validate_python(json.loads(json.dumps(CARD.to_json() | changes)))
    except ValueError:
        return
    assert isinstance(card.limits.context, int)


def test_loading_one_tokenizer_keeps_no_other_model_waiting(start, monkeypatch, meanwhile):
    def resolve(name):
        try:
            return catalog.resolve(name).name
        finally:
            connection.close()

    def held(tokenizer, card, encoder=catalog.PromptEncoder):
        if card.max_length == 7:
            entered.set()
            released.wait()
        return encoder(tokenizer, card)

    start(max_length=7), start("other")
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(catalog, "PromptEncoder", held)
    slow = meanwhile(resolve, "m")
    try:
        assert entered.wait(30)
        assert meanwhile(resolve, "other").result(30) == "other"
    finally:
        released.set()
    assert slow.result() == "m"


def test_a_record_names_the_weights_of_the_engine_that_answers_it(world, start):
    first = start(commit="aaa", quantization="fp8")
    admit(world, 5), claimed(world, first), admit(world, 5)
    assert Request.objects.latest("pk").weights == "commit aaa, fp8"
    claimed(world, start(commit="bbb", quantization="fp8"))
    assert list(Request.objects.order_by("pk").values_list("weights", flat=True)) == [
        "commit aaa, fp8",
        "commit bbb, fp8",
    ]


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("llamacpp", {"presence_penalty": 0.5}),
        ("llamacpp", {"frequency_penalty": 0.5, "repetition_penalty": 1.1}),
        ("llamacpp", {"min_tokens": 2}),
        ("sglang", {"repetition_penalty": 2.5}),
    ],
)
def test_a_setting_that_an_upstream_cannot_honour_is_refused_unless_another_engine_can(world, start, kind, params):
    def engine_of(kind):
        return start(features=UpstreamModel("m", kind, None, None).features(CARD.features))

    unable = engine_of(kind)
    with pytest.raises(ApiError) as refused:
        admit(world, 5, **params)
    assert (refused.value.code, refused.value.param) == ("unsupported_feature", next(iter(params)))
    able, request = engine_of("vllm"), admit(world, 5, **params)
    assert (claimed(world, unable), claimed(world, able)) == ([], [request])


def test_the_first_commit_that_loads_is_pinned_for_its_revision_alone(start):
    assert pins.applied(EngineOptions("m")).commit is None
    start(commit="aaa"), start(commit="bbb")
    assert [pins.applied(EngineOptions("m", revision=r)).commit for r in (None, "main", "v2")] == ["aaa", "aaa", None]
