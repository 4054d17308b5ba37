import json
import random
import threading
from contextlib import suppress
from enum import Enum

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLParserLimits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.services import until
from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from inference.text import compiling, matchers
from inference.text.grammar import GrammarCompiler, JsonEnd
from inference.text.validation import find_mismatch
from inference.text.vocabulary import Vocabulary
from requests_app.admission import schemas
from requests_app.admission.loosening import loosened
from requests_app.core.errors import ApiError
from tests.harness.costly_schemas import chain, doubling, optional, product_of_choices
from tests.harness.schemas import CITY, digits, strict

# A token for each byte, which is quick to index.
BYTES = Tokenizer(models.BPE({name: at for at, name in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
BYTES.add_special_tokens(["<end>"])
END = BYTES.token_to_id("<end>")
CLOSERS = BYTES.encode('"]}').ids


def new_compiler():
    return GrammarCompiler(Vocabulary(BYTES), ModelCard(9999, END + 1, [END], {}, None, {}, []))


@pytest.fixture
def compiler():
    return new_compiler()


def start(compiler, schema, owner=1):
    return compiler.start(EngineRequest("a", [[0]], SamplingParams(schema=schema), owner=owner))


def follow(grammar, text):
    """Returns whether the text completes the JSON."""
    for token in BYTES.encode(text).ids:
        assert grammar.allowed()[token]
        is_complete = grammar.accept(token)
    return is_complete


def generate(grammar, seed=0, most=2000):
    """Returns a random output, or None if it does not end."""
    rng, tokens = random.Random(seed), []
    while len(tokens) < most:
        allowed = grammar.allowed().nonzero()[0].tolist()
        closers = [token for token in (*CLOSERS, END) if token in allowed]
        tokens.append(rng.choice(closers if closers and rng.random() < 0.4 else allowed))
        if tokens[-1] == END or grammar.accept(tokens[-1]):
            return BYTES.decode(tokens)
    return None


@pytest.fixture
def hold(monkeypatch):
    """Holds the thread that compiles DIGITS until it is set, and lists the schemas that were compiled."""
    release, compile_schema = threading.Event(), compiling.compile_schema
    release.compiled = []

    def held(schema, *rest):
        release.compiled.append(json.loads(schema))
        assert threading.current_thread() is not threading.main_thread()
        if release.compiled[-1] == DIGITS:
            release.wait()
        return compile_schema(schema, *rest)

    monkeypatch.setattr(compiling, "compile_schema", held)
    yield release
    release.set()


DIGITS = digits(3)


def test_a_user_whose_grammar_is_slow_holds_up_neither_the_caller_nor_another_user(compiler, hold):
    slow = [start(compiler, DIGITS) for _ in range(50)]
    assert not any(grammar.is_ready for grammar in slow)
    jsonschema.validate(json.loads(generate(start(compiler, CITY, owner=2))), CITY)
    assert not any(grammar.is_ready for grammar in slow)
    hold.set()
    until(lambda: all(grammar.is_ready for grammar in slow))
    assert hold.compiled.count(DIGITS) == 1


def test_a_grammar_that_is_dropped_while_it_waits_is_never_compiled(compiler, hold):
    first, aborted, last = (start(compiler, schema) for schema in (DIGITS, {"const": "aborted"}, CITY))
    assert not (first.is_ready or aborted.is_ready or last.is_ready)
    del aborted
    hold.set()
    until(lambda: last.is_ready)
    assert hold.compiled == [DIGITS, CITY]


def test_stored_tokens_are_replayed_away_from_the_caller(compiler, hold):
    grammar = start(compiler, DIGITS)
    assert not any(grammar.accept(token) for token in BYTES.encode('{"digits": [1, 2, 3').ids)
    assert not grammar.is_ready
    hold.set()
    assert BYTES.decode(grammar.allowed().nonzero()[0].tolist()) == "]"
    assert follow(grammar, "]}")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(4000), "overflows the stack"),
        ({"$ref": "#"}, "nothing can follow"),
        ({"$ref": "#/" + "é" * 200, "minimum": "é" * 200}, "cannot be compiled"),
        pytest.param(product_of_choices(6), "too complex", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_admission_did_not_check_fails_alone(compiler, schema, cause):
    bad, good = start(compiler, schema), start(compiler, CITY)
    until(lambda: bad.is_ready)
    with pytest.raises(SequenceError, match=cause):
        bad.allowed()
    assert follow(good, '{"city": "Paris"}')


def test_a_panic_fails_its_choice_and_the_users_thread_goes_on(compiler, monkeypatch):
    def panic(*_):
        raise BaseException("panicked")

    with monkeypatch.context() as patch, pytest.raises(SequenceError, match="could not follow"):
        patch.setattr(compiling, "compile_schema", panic)
        start(compiler, CITY).allowed()
    assert follow(start(compiler, CITY), '{"city": "Paris"}')


@pytest.mark.parametrize(
    "schema",
    [
        doubling(40),
        {"type": "array", "items": {"const": "x" * 5000}, "minItems": 10**9},
        {"allOf": [{"type": "array", "minItems": 10**9}, {"items": {"const": 1}}]},
        {"type": "string", "pattern": "^((ab){1000}){1000}$"},
        {"const": "x" * 200_000},
    ],
    ids=range(5),
)
def test_text_that_is_forced_without_end_is_not_worked_out_ahead(compiler, schema):
    assert not compiling.examine(json.dumps(schema), matchers.COMPILE_SECONDS, 1).forces_text
    assert generate(start(compiler, schema), most=50) is None


def test_forced_text_is_tokenized_as_the_model_would(tokenizer):
    card = ModelCard(99, tokenizer.get_vocab_size(), [2], {}, None, {}, [])
    grammar = start(GrammarCompiler(Vocabulary(tokenizer), card), strict(temperature={"type": "integer"}))
    for token in tokenizer.encode('{"temperature').ids:
        assert grammar.allowed().nonzero()[0].tolist() == [token]
        grammar.accept(token)


def test_choices_that_use_up_a_lexers_states_break_no_other(compiler, monkeypatch, hold):
    monkeypatch.setattr(compiling, "_LIMITS", LLParserLimits(max_lexer_states=700))
    schema = {"type": "string", "pattern": "^[ab]*a[ab]{20}$"}
    waiting, rng = start(compiler, schema), random.Random(0)
    follow(waiting, '"a')
    for _ in range(30):
        assert follow(start(compiler, schema), '"' + "".join(rng.choices("ab", k=30)) + "a" * 21 + '"')
    assert len(hold.compiled) > 1
    assert follow(waiting, "b" * 20 + '"')


def test_the_cache_is_bounded_and_a_choice_whose_grammar_was_evicted_goes_on(compiler, monkeypatch, hold):
    monkeypatch.setattr(matchers, "CACHE_BYTES", 3 * 2**20)
    monkeypatch.setattr(matchers, "GROWTH_BYTES_PER_SECOND", 0)
    monkeypatch.setattr(compiling, "examine", lambda *_: compiling.Verdict(memory=2**20))
    neighbour, flood = start(compiler, CITY, owner=2), [start(compiler, {"const": [n, n]}) for n in range(5)]
    follow(neighbour, '{"city": "P')
    for n, grammar in enumerate(flood):
        follow(grammar, f"[{n},")
    assert all(follow(grammar, f" {n}]") for n, grammar in enumerate(flood))
    assert follow(neighbour, 'aris"}')
    assert (hold.compiled.count(CITY), hold.compiled.count({"const": [0, 0]})) == (1, 2)


@pytest.mark.parametrize(("schema", "text"), [({"enum": [1, 22]}, "22"), ({"type": "boolean"}, "true")])
def test_a_bare_value_ends_when_nothing_can_follow(compiler, monkeypatch, schema, text):
    monkeypatch.setattr(matchers._Queue, "wait_briefly", lambda queue, cursor: queue.wait(cursor, None))
    assert follow(start(compiler, schema), text)


@pytest.mark.slow
def test_each_of_the_most_optional_properties_can_be_written(compiler):
    assert follow(start(compiler, optional(2000)), json.dumps({f"p{n}": "" for n in (*range(50), 1000, 1999)}))


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Tree(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(pattern=r"^[a-z]{2,8}$")
    colour: Colour | None
    weight: float = pydantic.Field(gt=0, le=10)
    corner: tuple[bool, int]
    children: list["Tree"] = pydantic.Field(max_length=1)


def test_a_recursive_pydantic_model_gets_outputs_that_it_accepts(compiler):
    for seed in range(5):
        Tree.model_validate_json(generate(start(compiler, Tree.model_json_schema()), seed))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.text('a"\\[]{}é', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"}', max_size=2), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES, st.integers(0, 60))
def test_the_end_of_json_is_found_wherever_it_is_cut(value, cut):
    text, end = json.dumps(value, ensure_ascii=False).encode(), JsonEnd()
    cut %= len(text)
    end.read(text[:cut])
    assert not end.is_reached
    end.read(text[cut:])
    assert (end.is_reached, end.is_bare) == (has_mark := isinstance(value, str | list | dict), not has_mark)


def keywords(inner):
    counts = ("minItems", "maxItems", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "multipleOf")
    values = dict.fromkeys(counts, st.integers(1, 4)) | {
        "type": st.sampled_from(["object", "array", "string", "integer"]),
        "const": VALUES,
        "enum": st.lists(VALUES, min_size=1, max_size=3),
        "pattern": st.sampled_from(["a", "^[ab]{2}$", "("]),
        "required": st.just(["a"]),
        "properties": st.dictionaries(st.sampled_from(["a", "id"]), inner, max_size=2),
        "items": inner,
        "additionalProperties": inner,
        **dict.fromkeys(("anyOf", "allOf", "oneOf", "prefixItems"), st.lists(inner, min_size=1, max_size=2)),
    }
    pairs = st.sampled_from(sorted(values)).flatmap(lambda name: st.tuples(st.just(name), values[name]))
    return st.lists(pairs, max_size=4).map(dict)


SHARED = new_compiler()
JUNK = st.dictionaries(st.sampled_from(["$ref", "enum", "items", "properties", "minItems", "allOf", "pattern"]), VALUES)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(keywords(st.recursive(st.booleans(), keywords, max_leaves=4)) | JUNK)
def test_any_schema_is_refused_or_else_enforced(schema):
    with suppress(ApiError):
        admitted = schemas.checked(schema, "response_format")
        schemas.CompileLimit(1).check(held := loosened(admitted), "response_format")
        if (text := generate(start(SHARED, held), most=200)) is not None:
            is_taken = held == admitted or not find_mismatch(admitted, text, may_be_cut=False)
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)) == is_taken, text
