import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from requests_app.core import notices


@given(runs=st.lists(st.text() | st.just("x" * 300)), ended=st.lists(st.text(max_size=5)))
def test_a_notice_is_split_into_parts_that_fit_and_loses_only_its_largest_items(runs, ended):
    with patch.object(notices, "NOTICE_BYTES", 200):
        parts = notices.split({"type": "progress", "runs": runs, "ended": ended})
    assert len(parts) <= notices.MAX_PARTS
    assert all(len(json.dumps(part)) <= 200 and part["type"] == "progress" for part in parts)
    sent = sorted(len(json.dumps(item)) for part in parts for item in part["runs"] + part["ended"])
    everything = sorted(len(json.dumps(item)) for item in runs + ended)
    assert sent == everything[: len(sent)]
    assert len(parts) == notices.MAX_PARTS or all(size > 150 for size in everything[len(sent) :])


def test_one_huge_run_does_not_cost_the_others_their_notice():
    notice = {"type": "progress", "runs": [["huge", "x" * 10**6], ["small", "x"]], "ended": ["done"]}
    assert notices.split(notice) == [notice | {"runs": [["small", "x"]]}]
