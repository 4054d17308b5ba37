from hypothesis import given, settings
from hypothesis import strategies as st

from inference.text.stops import StopMatcher


@settings(settings.get_profile("seeded"), max_examples=200)
@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=4), st.lists(st.text("abc", max_size=4)))
def test_a_text_cut_anywhere_stops_at_its_first_stop_string_and_holds_back_only_what_may_start_one(stops, pieces):
    matcher, text, sent = StopMatcher(stops), "", ""
    for piece in pieces:
        text += piece
        released, stop = matcher.push(piece, is_last=False)
        sent += released
        if matches := [(text.find(each), each) for each in stops if each in text]:
            assert (len(sent), stop) == min(matches) and text.startswith(sent)
            return
        longest = next(text[at:] for at in range(len(text) + 1) if any(each.startswith(text[at:]) for each in stops))
        assert (sent + matcher.held, matcher.held, stop) == (text, longest, None)
    assert sent + matcher.push("", is_last=True)[0] == text


def test_held_text_is_not_searched_again_for_each_stop_string(monkeypatch):
    matcher, tried = StopMatcher(["a" * 999 + "b", *(f"a{number:0999}" for number in range(63))]), []
    monkeypatch.setattr(
        matcher, "_starts_a_stop", lambda text, real=matcher._starts_a_stop: tried.append(1) or real(text)
    )
    for _ in range(2000):
        matcher.push("a", is_last=False)
    assert len(matcher.held) == 999 and len(tried) <= 2 * 2000
