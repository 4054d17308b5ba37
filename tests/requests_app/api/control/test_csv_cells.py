import csv
import io
import json
import re
from itertools import pairwise

from hypothesis import example, given, settings
from hypothesis import strategies as st

from requests_app.api.control import csv_cells
from requests_app.models.fields import compact_json, printable

# The rule for formulas in its shortest form, which takes quadratic time.
FORMULA = re.compile(r"^(?=[\t\r\n])|(?:^|(?<=[;\t]))(?=[\s\"]*+[-=+@\uff0d\uff1d\uff0b\uff20])")

tricky = [*'\t\r\n ";,:=-@\\u0a{é\0\x1f\x7f\u2003\uff1d😀', "\ud83d", "\ude00", "\\u00e9", "\\ud83d"]
texts = st.lists(st.sampled_from(tricky)).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=8,
)
cuts = st.none() | st.lists(st.integers(0, 200))


def cut(text, places):
    """With no places, it cuts after every character."""
    return list(text) if places is None else [text[a:b] for a, b in pairwise([0, *sorted(places), None])]


def expected(text):
    written = io.StringIO()
    csv.writer(written).writerow([FORMULA.sub("'", printable(text)), "next"])
    return written.getvalue()


@settings(settings.get_profile("seeded"), max_examples=200)
@given(texts, cuts)
@example(' ;\t \t" =1;;-', None)
def test_a_cell_is_the_same_wherever_its_text_is_cut(text, places):
    assert csv_cells.row([text, "next"]) + "\r\n" == expected(text)
    assert "".join(csv_cells.long_cell(cut(text, places))) + ",next\r\n" == expected(text)


@settings(settings.get_profile("seeded"), max_examples=200)
@given(values, cuts)
@example({"😀\\": ['\\"😀\ud83d', "\\u00e9é,:"]}, None)
def test_stored_json_cut_anywhere_becomes_what_parsing_and_dumping_it_gives(value, places):
    stored = compact_json(value)
    assert "".join(csv_cells.readable_json(cut(stored, places))) == json.dumps(json.loads(stored), ensure_ascii=False)


def test_a_million_tabs_are_not_scanned_once_for_each():
    assert "".join(csv_cells.long_cell(["\t" * 10**6])) == "'" + "\t" * 10**6
