"""The schemas that pydantic and zod write: a grammar holds what it can, and a check catches the rest."""

import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.text.validation import find_mismatch
from requests_app.admission import schemas
from requests_app.admission.loosening import _without_assertions, loosened, needs_check
from tests.inference.text.test_grammar import SHARED, follow, generate, start


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    indoor: bool


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    indoor: bool


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None],
        dict[Size, bool],
        dict[Literal["x", "y"], bool],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=2)], bool],
        tuple[Path, bytes, pydantic.SecretStr],
        set[Size],
    ],
    ids=range(7),
)
def test_an_output_that_passes_is_one_that_pydantic_takes(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    whole = schemas.read(adapter.json_schema(), "response_format")
    texts = (generate(start(SHARED, loosened(whole)), seed, most=300) for seed in range(8))
    passed = [text for text in texts if text and not find_mismatch(whole, text, may_be_cut=False)]
    assert len(passed) >= 3
    for text in passed:
        adapter.validate_json(text)


def test_an_open_object_is_checked_since_an_escaped_key_can_repeat_a_listed_one():
    pet = {"type": "object", "properties": {"a": {"type": "integer"}}}
    assert needs_check({"type": "array", "items": pet}) and find_mismatch(pet, r'{"a": 1, "\u0061": "x"}', False)
    assert not needs_check(pet | {"additionalProperties": False}) and not needs_check({"type": "object"})


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "right", "only_checked", "held"),
    [
        ({"type": "string", "pattern": ZOD_EMAIL}, '"a@b.cd"', '".a@b.cd"', '"a@@'),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "[1, 2]", "[1, 1]", "[t"),
        ({"type": "array", "contains": {"const": 1}}, "[2, 1]", "[2]", "{"),
        ({"type": "object", "dependentRequired": {"id": ["format"]}}, "{}", '{"id": 1}', "["),
        ({"type": "string", "not": {"const": "a"}}, '"b"', '"a"', "1"),
        ({"oneOf": [{"type": "array"}, {"type": "array", "maxItems": 0}]}, "[1]", "[]", "{"),
        ({"type": "object", "propertyNames": {"pattern": r"^(?!ab)a"}}, '{"ac": 1}', '{"ab": 1}', '{"b'),
        ({"anyOf": [{"not": {}}, {"type": "string", "pattern": r"^(a)\1$"}]}, '"aa"', '"ab"', "1"),
    ],
)
def test_the_grammar_holds_what_it_can_and_the_check_catches_the_rest(schema, right, only_checked, held):
    whole = schemas.read(schema, "response_format")
    for text in right, only_checked:
        assert follow(start(SHARED, loosened(whole)), text)
        assert bool(find_mismatch(whole, text, may_be_cut=False)) == (text is only_checked)
    with pytest.raises(AssertionError):
        follow(start(SHARED, loosened(whole)), held)


def test_a_schema_that_a_grammar_holds_whole_needs_no_check():
    whole = schemas.read({"properties": {"not": {"type": "string", "format": "path", "pattern": r"[(?=]\\b"}}}, "p")
    assert loosened(whole) == whole


ATOMS = st.sampled_from(["a", "b", "[(]", "[^)]", r"\(", r"\b", "a*", "."])
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{}{}){}".format, st.sampled_from(["(", "(?:", "(?=", "(?!"]), inner, inner)
        | st.builds("{}|{}".format, inner, inner)
    ),
    max_leaves=6,
)


@settings(settings.get_profile("seeded"), max_examples=200)
@given(PATTERNS, st.text("ab()", max_size=4))
def test_a_pattern_without_its_assertions_matches_all_that_it_matched(pattern, text):
    loose = _without_assertions(pattern)
    assert not re.search(r"\(\?[=!]|\\b", loose)
    assert re.search(loose, text) or not re.search(pattern, text)
