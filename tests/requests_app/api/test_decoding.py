import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.api import decoding
from requests_app.api.decoding import decode, one_call
from requests_app.core import limits
from requests_app.core.errors import ApiError, quoted

TEXTS = st.text('"\\[]{},:é😀\ud800 a1', max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=15)


def measure(value):
    """Returns its strings, keys, lists and objects, and its depth."""
    if not isinstance(value, list | dict):
        return int(isinstance(value, str)), 0
    inner = [measure(each) for each in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


def refusal(*arguments, **options):
    with pytest.raises(ApiError) as raised:
        decode(*arguments, **options)
    return raised.value


@settings(settings.get_profile("seeded"), max_examples=60)
@given(VALUES, st.booleans())
def test_the_scan_counts_exactly_what_the_parser_would_make(value, is_ascii):
    text, (objects, depth) = json.dumps([value], ensure_ascii=is_ascii), measure([value])
    with patch.object(limits, "JSON_OBJECTS", objects):
        assert decode(text, depth=depth) == [value]
        assert "levels deep" in refusal(text, depth=depth - 1).message
    with patch.object(limits, "JSON_OBJECTS", objects - 1):
        assert refusal(text).code == "body_too_large"


@settings(settings.get_profile("seeded"), max_examples=60)
@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]), st.integers(1, 9))
def test_bytes_that_are_cut_anywhere_decode_as_the_whole_does(value, encoding, size):
    data = json.dumps([value], ensure_ascii=False).encode(encoding, "surrogatepass")
    with patch.object(decoding, "_SLICE", size):
        assert decode(data) == json.loads(data)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(
    st.binary() | st.text('[]{}",:\\01e-.tN ').map(str.encode), st.sampled_from([None, "latin-1", "hex", "idna", "?"])
)
def test_any_bytes_give_a_value_or_a_clear_error(data, charset):
    try:
        decode(data, charset)
    except ApiError as error:
        assert error.code == "invalid_json"


def test_a_declared_charset_is_believed_and_a_body_that_does_not_fit_it_is_refused():
    assert decode('"Ã©"'.encode("latin-1"), "iso-8859-1") == "Ã©"
    with pytest.raises(ApiError, match="'ascii' codec can't decode"):
        decode('"é"'.encode(), "us-ascii")


@settings(settings.get_profile("seeded"), max_examples=60)
@given(VALUES)
def test_a_quoted_value_is_the_start_of_its_repr(value):
    assert quoted(value) == (repr(value) if len(repr(value)) <= 120 else repr(value)[:120] + "…")


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        ("[]", 600_000, "500000 strings"),
        ('""', 600_000, "500000 strings"),
        ("0", 2_600_000, "2500000 values"),
        ('{"a":0,"b":0,"c":0,"d":0}', 70_000, "250000 keys"),
    ],
)
def test_too_many_values_are_refused_without_being_parsed(monkeypatch, item, count, words):
    monkeypatch.delattr(json, "loads")
    assert words in refusal(f"[{','.join([item] * count)}]").message


def test_only_a_number_is_refused_for_its_digits():
    assert decode(json.dumps([int("9" * 500), "9" * 5000]))
    assert "500 digits" in refusal("9" * 501).message


def test_the_json_of_one_call_is_counted_together(monkeypatch):
    monkeypatch.setattr(limits, "JSON_OBJECTS", 5)
    with one_call():
        decode("[[], []]")
        assert refusal("[[], []]").code == "body_too_large"
    assert decode("[[], []]") == [[], []]
