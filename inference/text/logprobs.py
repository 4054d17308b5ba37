"""Turns scores, which are cheap to move, into the logprobs that are stored with each piece."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from inference.interface.output import BY_ID, EngineOutput, Logprob, Ranking
from inference.text.vocabulary import Vocabulary

NO_ID = -1  # fills a row of scores if the vocabulary has fewer tokens than were asked for


def write_logprobs(output: EngineOutput, latin1: Callable[[int], str]) -> None:
    """Moves the output's `scores` into its marks. `latin1` is as in Vocabulary."""
    if not output.scores:
        return
    scores, output.scores = np.frombuffer(output.scores, np.float32).reshape(-1, output.score_width), b""
    tokens = [token for token in output.tokens[: len(scores)] if isinstance(token, int)]
    for at, logprob in enumerate(as_logprobs(tokens, scores, by_id if output.scores_by_id else latin1)):
        if marks := output.marks[at]:
            marks.setdefault("logprobs", []).append(logprob)
        else:
            output.marks[at] = {"logprobs": [logprob]}


def as_logprobs(tokens: list[int], scores: np.ndarray, latin1: Callable[[int], str]) -> list[Logprob]:
    """`scores` has a row for each token, as in `EngineOutput.scores`."""
    end = 1 + 2 * np.count_nonzero(scores[0, 1::2] != NO_ID)
    columns = scores[:, 0].tolist(), scores[:, 1:end:2].astype(np.int64).tolist(), scores[:, 2:end:2].tolist()
    return [
        (latin1(token), own, list(zip(map(latin1, ids), logprobs, strict=True)))
        for token, own, ids, logprobs in zip(tokens, *columns, strict=True)
    ]


def as_rankings(tokens: list[int], scores: np.ndarray, ranks: list[int], latin1: Callable[[int], str]) -> list[Ranking]:
    """`ranks` counts the tokens that are at least as likely as each of `tokens`."""
    rankings = []
    for token, (own, *pairs), rank in zip(tokens, scores.tolist(), ranks, strict=True):
        likeliest = enumerate(zip(map(int, pairs[::2]), pairs[1::2], strict=True), 1)
        by_token = {token: (token, latin1(token), own, rank)}
        by_token |= {each: (each, latin1(each), logprob, at) for at, (each, logprob) in likeliest if each != NO_ID}
        rankings.append(list(by_token.values()))
    return rankings


def by_id(token: int) -> str:
    return f"{BY_ID}{token}"


class Spellings:
    """Tells a process that has no tokenizer how to write each token, the first time that a logprob needs it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._told: set[int | str] = {NO_ID, ""}

    def new_in(self, outputs: list[EngineOutput]) -> dict[int, str]:
        ids: set[int | str] = set()
        by_width = defaultdict(list)
        for output in outputs:
            if output.scores and not output.scores_by_id:
                ids.update(output.tokens)
                by_width[output.score_width].append(output.scores)
        for width, scores in by_width.items():
            likeliest = np.frombuffer(b"".join(scores), np.float32).reshape(-1, width)[:, 1::2]
            ids.update(np.unique(likeliest).astype(np.int64).tolist())
        ids -= self._told
        self._told |= ids
        return {token: self._vocabulary.latin1(token) for token in map(int, ids)}
