"""Remembers the tokens of a conversation's turns, so that its next call tokenizes only what is new.

A tokenizer first cuts a text at its added tokens, and then treats each part by itself. So the text from one such
token to the next has the same ids wherever it stands.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable
from itertools import groupby

from tokenizers import Tokenizer

LEAST_CHARACTERS = 2000  # A shorter text is tokenized whole, since looking for its turns would save too little.
MOST_TOKENS = 2**22  # of four bytes each
ENTRY_TOKENS = 64  # what an entry takes besides its tokens


class TurnCache:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """`template` is any text that has the tokens which may start a turn."""
        self._separators = _separators(tokenizer, template)
        self._turns: OrderedDict[bytes, array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def tokens(self, text: str, scope: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Equals `tokenize(text)`. Only calls with the same `scope` share turns, or a quick reply would reveal them."""
        if len(text) < LEAST_CHARACTERS or not self._separators:
            return tokenize(text)
        separator = max(self._separators, key=text.count)
        first, *others = text.split(separator)
        ids = tokenize(first) if first else []
        turns = [(turn, _digest(scope, turn)) for turn in map(separator.__add__, others)]
        with self._lock:
            known = {key: self._use(key) for _, key in turns if key in self._turns}
        for is_known, group in groupby(turns, lambda turn: turn[1] in known):
            texts, keys = zip(*group, strict=True)
            if is_known:
                for key in keys:
                    ids += known[key]
            else:
                ids += (new := tokenize("".join(texts)))
                self._store(keys, new, self._separators[separator])
        return ids

    def _use(self, key: bytes) -> "array[int]":
        self._turns.move_to_end(key)
        return self._turns[key]

    def _store(self, keys: tuple[bytes, ...], ids: list[int], separator: int) -> None:
        if ids.count(separator) != len(keys):  # A normalizer has made the separator out of other characters.
            return
        start = 0
        for number, key in enumerate(keys, 1):
            end = ids.index(separator, start + 1) if number < len(keys) else len(ids)
            turn, start = array("I", ids[start:end]), end
            with self._lock:
                if key not in self._turns:
                    self._turns[key] = turn
                    self._size += len(turn) + ENTRY_TOKENS
                while self._size > MOST_TOKENS:
                    self._size -= len(self._turns.popitem(last=False)[1]) + ENTRY_TOKENS


def _digest(scope: str, turn: str) -> bytes:
    return hashlib.sha256(f"{len(scope)} {scope}{turn}".encode(errors="surrogatepass")).digest()


def _separators(tokenizer: Tokenizer, template: str) -> dict[str, int]:
    """The ids of the template's added tokens at which the tokenizer is sure to cut, whatever comes before them."""
    added = tokenizer.get_added_tokens_decoder()
    found = {
        token.content: number
        for number, token in added.items()
        if token.content in template
        and not (token.lstrip or token.single_word or token.normalized or token.content[0].isspace())
    }
    firsts = {content[0] for content in found}
    # Another added token could take the separator's characters, if its end or its middle is the separator's start.
    tails = [(each, at) for each in (t.content for t in added.values()) for at, c in enumerate(each) if c in firsts]

    def is_overlapped(content: str) -> bool:
        return any(
            (at or other != content) and (other.startswith(content, at) or content.startswith(other[at:]))
            for other, at in tails
        )

    return {content: number for content, number in found.items() if not is_overlapped(content)}
