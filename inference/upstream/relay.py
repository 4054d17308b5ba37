from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tokenizers import Tokenizer

from inference.interface.errors import SequenceError
from inference.interface.output import Output
from inference.scheduler.sequence import Sequence
from inference.upstream.wire import Chunk


class Relay:
    """Turns one call's chunks into a sequence's pieces.

    A call goes on from the stored pieces, which join its prompt. But an upstream cannot start a grammar in the middle,
    so under a schema it starts again with the same seed, and what it repeats is checked and passed over.
    """

    def __init__(self, sequence: Sequence, past: list[int | str], tokenizer: Tokenizer) -> None:
        self.sequence = sequence
        self.prompt = sequence.tokens[: sequence.prompt_length]
        room, counted = sequence.max_length - sequence.prompt_length, sequence.pieces + sequence.surplus
        self._repeats: deque[int | str] = deque()
        if sequence.params.schema is None:
            for kind, pieces in groupby(past, type):
                if kind is int:
                    self.prompt += map(int, pieces)
                else:
                    self.prompt += tokenizer.encode("".join(map(str, pieces)), add_special_tokens=False).ids
            self.max_tokens, self._counted = room - counted, 0
        else:
            self._repeats.extend(piece for piece in past if piece != "")
            self.max_tokens, self._counted = room, counted
        self._gives_ids = False
        self._unplaced_scores = 0 if sequence.pieces or not sequence.params.echoes else sequence.prompt_length

    def take(self, chunk: Chunk) -> Iterator[Output]:
        """The last chunk must carry the call's final count, if there is one."""
        sequence, most = self.sequence, self.sequence.params.top_logprobs
        if chunk.cached_tokens is not None:
            sequence.cached_tokens = min(chunk.cached_tokens, sequence.prompt_length)
        scores = deque((token, logprob, top[:most]) for token, logprob, top in chunk.scores)
        text = chunk.text
        self._gives_ids = self._gives_ids or chunk.ids is not None
        if self._unplaced_scores and scores:
            sequence.scores += (scores.popleft() for _ in range(min(self._unplaced_scores, len(scores))))
            self._unplaced_scores, text = 0, text.removeprefix(sequence.echo)
        if sequence.params.max_tokens == 0:
            yield from [sequence.append(0)] if chunk.finish_reason else []
            return

        for token in chunk.ids or ():
            own = [scores.popleft()] if scores else []
            if not self._is_repeat(token) and not sequence.finish_reason:
                sequence.scores += own
                yield sequence.append(token)
        if not self._gives_ids:
            sequence.scores += [] if self._repeats else (s for s in scores if s[0] or sequence.params.echoes)
            yield from self._take_text(replace(chunk, text=self._after_repeats(text)))
        elif chunk.finish_reason and not sequence.finish_reason:
            yield sequence.append_text("", 0, self._reason(chunk))

    def _take_text(self, chunk: Chunk) -> Iterator[Output]:
        """An upstream that tells no count is taken to send a token in each chunk."""
        count = self._counted + bool(chunk.text) if chunk.count is None else min(max(0, chunk.count), self.max_tokens)
        if chunk.finish_reason or (not self._repeats and (chunk.text or count > self._counted)):
            output = self.sequence.append_text(chunk.text, count - self._counted, self._reason(chunk))
            self._counted, output.is_estimate = count, chunk.count is None
            yield output

    def _reason(self, chunk: Chunk) -> str | None:
        if chunk.finish_reason and self._repeats:
            raise _divergence()
        return chunk.finish_reason and ("length" if chunk.finish_reason == "length" else "stop")

    def _is_repeat(self, token: int) -> bool:
        if self._repeats and self._repeats[0] != token:
            raise _divergence()
        return bool(self._repeats) and self._repeats.popleft() is not None

    def _after_repeats(self, text: str) -> str:
        while self._repeats and text:
            stored = str(self._repeats.popleft())
            if not (stored.startswith(text) or text.startswith(stored)):
                raise _divergence()
            self._repeats.extendleft([stored[len(text) :]] if len(stored) > len(text) else [])
            text = text[len(stored) :]
        return text


def _divergence() -> SequenceError:
    message = "The output was interrupted, and the upstream did not repeat it, so it cannot go on under its schema."
    return SequenceError("upstream_error", f"{message} Send it again.")
