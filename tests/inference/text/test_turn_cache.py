import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from inference.text import turn_cache
from inference.text.turn_cache import TurnCache

START = "<|im_start|>"
PARTS = st.sampled_from([START, START, "<s>", "＜s＞", "x<s", ">", "a", "b", " ", "\n", "<|im_end|>"])


@pytest.fixture(autouse=True)
def any_length(monkeypatch):
    monkeypatch.setattr(turn_cache, "LEAST_CHARACTERS", 0)


def tiny(*added):
    """It marks the start of a text, as SentencePiece does, and can make `<s>` out of other characters."""
    made = Tokenizer(models.Unigram([(each, -1.0) for each in ["?", "<s>", "▁", "▁a", *"abxs<>\n"]], 0))
    made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    made.add_tokens([AddedToken(content, **{"normalized": False} | options) for content, options in added])
    return made


def encoding(tokenizer, seen=None):
    def tokenize(text):
        (seen if seen is not None else []).append(text)
        return tokenizer.encode(text, add_special_tokens=False).ids

    return tokenize


@pytest.mark.parametrize(
    "added",
    [
        None,
        [("<s>", {})],
        [("<s>", {"rstrip": True})],
        [("<s>", {"lstrip": True})],
        [("<s>", {"single_word": True})],
        [("<s>", {}), ("x<s", {})],
        [("<s>", {}), ("<s>a", {})],
    ],
    ids=["real", "plain", "rstrip", "lstrip", "a whole word", "overlapped", "the start of another"],
)
def test_a_text_has_the_same_tokens_whatever_came_before_it(tokenizer, added):
    chosen = tiny(*added) if added else tokenizer
    cache, tokenize = TurnCache(chosen, f"{START}<s>"), encoding(chosen)

    @settings(settings.get_profile("seeded"), max_examples=60)
    @given(st.lists(PARTS, min_size=8, max_size=30))
    def check(parts):
        for text in "".join(parts[:-3]), "".join(parts), "".join(parts[2:]):
            assert cache.tokens(text, "ana", tokenize) == tokenize(text)

    check()


def test_a_conversation_that_grows_is_tokenized_only_where_it_is_new_and_only_for_its_sender(tokenizer):
    cache, seen = TurnCache(tokenizer, START), []
    earlier, new = f"{START}user\nHi{START}assistant\nHello", f"{START}user\nMore"
    for text, scope in (earlier, "ana"), (earlier + new, "ana"), (earlier + new, "ben"):
        cache.tokens(text, scope, encoding(tokenizer, seen))
    assert seen == [earlier, new, earlier + new]


def test_the_turns_that_were_used_longest_ago_are_forgotten(tokenizer, monkeypatch):
    monkeypatch.setattr(turn_cache, "MOST_TOKENS", 2 * turn_cache.ENTRY_TOKENS + 10)
    cache, seen = TurnCache(tokenizer, START), []
    for word in "abacab":
        cache.tokens(START + word, "ana", encoding(tokenizer, seen))
    assert [text[-1] for text in seen] == list("abcb")
