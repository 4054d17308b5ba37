import json
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.core import json_text

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=20)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(VALUES, st.integers(1, 4), st.integers(0, 40))
def test_json_in_pieces_is_the_same_json(value, run, length):
    whole = json.dumps(value, separators=(",", ":"))
    with patch.multiple(json_text, _RUN=run, SMALL=0):
        assert json_text.dumps(value) == whole
        assert "".join(json_text.pieces(value, json.JSONEncoder(sort_keys=True))) == json.dumps(value, sort_keys=True)
        assert json_text.start(value, length) == whole[:length]
        assert json_text.is_longer(value, length) == (len(whole) > length)
        assert repr(json_text.loads(whole)) == repr(value)


def test_no_piece_holds_much_of_a_large_value():
    value = {"a": [[list(range(5000))] * 3], "b": dict.fromkeys(range(5000)), "c": [{"d": [1] * 400}] * 400}
    pieces = list(json_text.pieces(value))
    assert "".join(pieces) == json.dumps(value, separators=(",", ":"))
    assert max(piece.count(",") for piece in pieces) <= 512
