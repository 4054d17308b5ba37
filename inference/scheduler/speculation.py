"""Drafts a sequence's next tokens, so that one step can verify several.

A draft is what followed the last time that the sequence's newest tokens occurred. Only the sequence's own prompt,
output and prediction are searched.
"""

from bisect import bisect_right
from dataclasses import dataclass

MATCH_LENGTHS = (2, 3, 4, 6, 8, 16)  # the lengths that are searched for, and for which hits are counted apart
PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.7, 0.85, 0.93)  # that a match of each length goes on
MEMORY = 12  # a chance follows about this many of the latest outcomes
PREDICTED_MATCH = 8  # the start of a prediction is trusted like a match of this length

_BORDER = chr(0x10FFFF)  # no vocabulary is this large


@dataclass(frozen=True, slots=True)
class DraftLimit:
    """When drafting pays on a device."""

    tokens: int  # the most in a step that has drafts
    full_batch: int  # this many tokens take about as long as reading the weights
    least_chance: float  # of a draft token, beside however few others

    def chance_needed(self, sequences: int) -> float:
        """A draft has to be worth what it costs all the sequences of the step. At 1, none is."""
        return max(self.least_chance, sequences / self.full_batch)


ON_A_CPU, ON_A_GPU = DraftLimit(16, 8, 0.35), DraftLimit(128, 32, 0.1)
LEAST_GAIN = 0.35  # expected tokens for each sequence of a step. On a GPU, a step with drafts is not planned ahead
LONGEST_DRAFT = 31


class Drafter:
    """Follows one sequence. It learns from each of its predictions, whether or not a step verifies it."""

    def __init__(self, prediction: list[int]) -> None:
        # Each token is one character, so `str.find` does the searching.
        self._text = _as_text(prediction) + _BORDER
        self._start = len(self._text)  # of the sequence's own tokens
        self._source = 0  # the position of the token that is expected next, or of the last one that was
        self._matched = PREDICTED_MATCH if prediction else 0  # how many tokens before it match the newest ones
        self._chances = list(PRIOR_CHANCES)

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        known = len(self._text) - self._start
        self._text += _as_text(tokens[known:])
        for at in range(self._start + max(known, prompt_length), len(self._text)):
            if not self._matched:
                break
            is_hit, kind = self._text[at] == self._text[self._source], _kind(self._matched)
            self._chances[kind] += (is_hit - self._chances[kind]) / MEMORY
            self._matched, self._source = (self._matched + 1) * is_hit, self._source + is_hit
        if self._matched < MATCH_LENGTHS[-1] and len(tokens) > known:
            self._search()

    def draft(self, pending: int, most: int, least_chance: float) -> tuple[list[int], float]:
        """The tokens after `pending` unknown ones, while they are likely enough, and how many should prove right."""
        tokens: list[int] = []
        chance, expected, period = 1.0, 0.0, len(self._text) - self._source
        for ahead in range(pending + most if self._matched else 0):
            chance *= self._chances[_kind(self._matched + ahead)]
            token = self._text[self._source + ahead % period]  # a match that reaches the end is a repetition
            if chance < least_chance or token == _BORDER:
                break
            if ahead >= pending:
                tokens.append(ord(token))
                expected += chance
        return tokens, expected

    def _search(self) -> None:
        """Finds a longer match, if there is one. An edited text usually goes on soon after the last match."""
        text, last = self._text, len(self._text) - 1
        for length in MATCH_LENGTHS[bisect_right(MATCH_LENGTHS, self._matched) :]:
            newest = text[-length:]
            found = text.find(newest, max(0, self._source - length), last) if self._source else -1
            if found < 0 and (found := text.rfind(newest, 0, last)) < 0:
                return
            self._source, self._matched = found + length, length


def _kind(matched: int) -> int:
    return bisect_right(MATCH_LENGTHS, matched) - 1


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
