import json
from dataclasses import fields

from hypothesis import given, settings
from hypothesis import strategies as st

from inference.interface.params import SamplingParams

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("12a", max_size=2), inner, max_size=2),
    max_leaves=3,
)
NAMES = st.sampled_from([each.name for each in fields(SamplingParams)] + ["top_a"])


def test_parameters_come_back_from_json_as_they_were():
    odd = "\0\ud800"
    params = SamplingParams(
        0,
        logit_bias={7: -1.5},
        seed=2**64 - 1,
        stop=[odd],
        cache_salt=odd,
        echoes=[odd],
        tools=[{odd: odd}],
        schema={odd: [odd]},
    )
    assert SamplingParams.from_json(json.loads(json.dumps(params.to_json()))) == params


def test_a_stored_request_keeps_its_meaning_when_a_default_changes():
    assert SamplingParams().to_json().keys() == {each.name for each in fields(SamplingParams)}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES | st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_stored_value_gives_parameters_or_a_clear_error(data):
    try:
        params = SamplingParams.from_json(data)
    except ValueError as error:
        assert 0 < len(str(error)) < 120
    else:
        assert SamplingParams.from_json(json.loads(json.dumps(params.to_json(), allow_nan=False))) == params
