from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tokenizers import Tokenizer

from inference.interface.errors import SequenceError
from inference.interface.output import EngineOutput
from inference.text.processor import OutputProcessor
from inference.upstream.wire import Chunk


class Relay:
    """One choice's call to the upstream. It turns the call's chunks into pieces.

    A resumed choice adds its stored pieces to the prompt. But an upstream cannot start in the middle of a grammar, so
    under a schema the call starts again with the same seed, and what it repeats is checked and skipped.
    """

    def __init__(self, processor: OutputProcessor, tokenizer: Tokenizer) -> None:
        self.processor = processor
        self.key, self.owner, self.rank = processor.request.key, processor.request.owner, (0, 0, 0)
        self.prompt = list(processor.prompt)
        self._repeats: deque[int | str] = deque()  # the stored pieces that the upstream has yet to repeat
        if processor.params.schema is None:
            for kind, pieces in groupby(processor.choice.pieces, type):
                if kind is int:
                    self.prompt += map(int, pieces)
                else:
                    self.prompt += tokenizer.encode("".join(map(str, pieces)), add_special_tokens=False).ids
            self.max_tokens, self._counted = processor.max_tokens - processor.token_count, 0
        else:
            self._repeats.extend(piece for piece in processor.choice.pieces if piece != "")
            self.max_tokens, self._counted = processor.max_tokens, processor.token_count
        self._gives_ids = False
        self._awaits_echo = bool(processor.params.echoes) and not processor.pieces

    def take(self, chunk: Chunk) -> Iterator[EngineOutput]:
        """The last chunk must carry the call's final count, if there is one."""
        processor, params = self.processor, self.processor.params
        if chunk.cached_tokens is not None:
            processor.cached_tokens = min(chunk.cached_tokens, len(processor.prompt))
        logprobs = deque((token, logprob, top[: params.top_logprobs]) for token, logprob, top in chunk.logprobs)
        text = chunk.text
        self._gives_ids = self._gives_ids or chunk.ids is not None
        if self._awaits_echo and logprobs:
            processor.logprobs += (logprobs.popleft() for _ in range(min(len(processor.prompt), len(logprobs))))
            self._awaits_echo, text = False, text.removeprefix(processor.echo)
        if params.max_tokens == 0:
            yield from [processor.append(0)] if chunk.finish_reason else []
            return

        for token in chunk.ids or ():
            own = [logprobs.popleft()] if logprobs else []
            if not self._is_repeat(token) and not processor.finish_reason:
                processor.logprobs += own
                yield processor.append(token)
        if not self._gives_ids:
            processor.logprobs += [] if self._repeats else (each for each in logprobs if each[0] or params.echoes)
            yield from self._take_text(replace(chunk, text=self._after_repeats(text)))
        elif chunk.finish_reason and not processor.finish_reason:
            yield processor.append_text("", 0, self._reason(chunk))

    def _take_text(self, chunk: Chunk) -> Iterator[EngineOutput]:
        """If the upstream gives no count, each chunk with text is taken for one token."""
        count = self._counted + bool(chunk.text) if chunk.count is None else min(max(0, chunk.count), self.max_tokens)
        if chunk.finish_reason or (not self._repeats and (chunk.text or count > self._counted)):
            output = self.processor.append_text(chunk.text, count - self._counted, self._reason(chunk))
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
