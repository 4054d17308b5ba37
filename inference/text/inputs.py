"""Turns the texts to embed or rerank into token ids, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from tokenizers import Encoding

from inference.interface.errors import PromptError, PromptTooLongError
from inference.text.prompts import LONGEST_TEXT, PromptEncoder, whole_pairs

TEXTS_AT_ONCE = 64
CUT_TOKENS = 128  # cutting a text changes the tokens of its last word, which has fewer than this


class Frame(NamedTuple):
    """The special tokens around one text, or around a pair."""

    start: list[int]
    middle: list[int]
    end: list[int]
    second_type_from: int | None  # the index in `middle` from which tokens have the type 1, if any do

    @property
    def size(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)


class InputEncoder(PromptEncoder):
    """A `limit` counts the special tokens too. Without `truncates`, a longer input raises PromptTooLongError."""

    def single(self, tokens: list[int], limit: int, truncates: bool) -> list[int]:
        frame = self._single_frame
        room = _room(limit, frame)
        if len(tokens) > room and not truncates:
            raise _too_long(len(tokens) + frame.size, limit)
        if not (tokens or frame.size):
            raise PromptError("It has no tokens.")
        return frame.start + self.shortened(tokens, room) + frame.end

    def pair(self, first: list[int], second: list[int], limit: int, truncates: bool) -> tuple[list[int], int]:
        """Returns the tokens, and how many have the type 0. The longer text is the first to be shortened."""
        frame = self._pair_frame
        room = _room(limit, frame)
        if len(first) + len(second) > room:
            if not truncates:
                raise _too_long(len(first) + len(second) + frame.size, limit, "With the query, it")
            shorter = min(len(first), len(second), room // 2)
            own = shorter if len(first) <= len(second) else room - shorter
            first, second = self.shortened(first, own), self.shortened(second, room - own)
        if not (tokens := frame.start + first + frame.middle + second + frame.end):
            raise PromptError("It has no tokens.")
        place = frame.second_type_from
        return tokens, len(tokens) if place is None else len(frame.start) + len(first) + place

    def unframed(self, ids: list[int]) -> list[int]:
        """Takes ids that a caller has sent. Their special tokens show that they come from this model's tokenizer."""
        start, _, end, _ = self._single_frame
        if len(ids) < len(start) + len(end) or ids[: len(start)] != start or ids[len(ids) - len(end) :] != end:
            raise PromptError(f"These are not this model's token ids, which start with {start} and end with {end}.")
        self.check_tokens(ids)
        return ids[len(start) : len(ids) - len(end)]

    def prompt_length(self, prompt: str) -> int:
        return len(self._single_frame.start) + len(self._tokenize(prompt, False)) if prompt else 0

    def shortened(self, tokens: list[int], length: int) -> list[int]:
        return tokens[max(0, len(tokens) - length) :] if self._truncates_left else tokens[:length]

    def bare(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's tokens, with no special ones. A long text is read only until it is known not to fit."""
        first_size = 8 * (self.card.max_length + CUT_TOKENS)
        at_once = max(1, min(TEXTS_AT_ONCE, LONGEST_TEXT // 8 // first_size))
        for start in range(0, len(texts), at_once):
            some = texts[start : start + at_once]
            for text, tokens in zip(some, self._parts(some, first_size), strict=True):
                size = first_size
                while len(text) > size and len(tokens) <= self.card.max_length + CUT_TOKENS:
                    if size >= LONGEST_TEXT:
                        raise PromptTooLongError(f"It has more than the {size} characters that are tokenized.")
                    [tokens] = self._parts([text], size := min(4 * size, LONGEST_TEXT))
                yield tokens

    def _parts(self, texts: Sequence[str], size: int) -> list[list[int]]:
        parts = [whole_pairs(text[-size:] if self._truncates_left else text[:size]) for text in texts]
        return [each.ids for each in self._tokenizer.encode_batch_fast(parts, add_special_tokens=False)]

    @property
    def _truncates_left(self) -> bool:
        return bool(self.card.pooling and self.card.pooling.truncates_left)

    @cached_property
    def _single_frame(self) -> Frame:
        return self._frame(self._tokenizer.encode("a"), 1)

    @cached_property
    def _pair_frame(self) -> Frame:
        return self._frame(self._tokenizer.encode("a", "b"), 2)

    def _frame(self, example: Encoding, texts: int) -> Frame:
        parts, done, middle_at = [list[int]() for _ in range(3)], 0, 0
        for text, run in groupby(enumerate(example.sequence_ids), lambda each: each[1]):
            places = [place for place, _ in run]
            if text is None:
                parts[2 if done == texts else done] = [example.ids[place] for place in places]
            else:
                done, middle_at = done + 1, middle_at or places[-1] + 1
        second_type_from = example.type_ids.index(1) - middle_at if 1 in example.type_ids else None
        return Frame(parts[0], parts[1], parts[2], second_type_from)


def _room(limit: int, frame: Frame) -> int:
    if limit <= frame.size:
        raise PromptError(f"A limit of {limit} leaves no room beside the model's {frame.size} special tokens.")
    return limit - frame.size


def _too_long(tokens: int, limit: int, subject: str = "It") -> PromptTooLongError:
    size = f"{tokens}" if tokens <= limit + CUT_TOKENS else f"more than {limit}"
    cure = "Shorten it, or send `truncate: true`"
    return PromptTooLongError(f"{subject} has {size} tokens, and the model takes at most {limit}. {cure}.")
