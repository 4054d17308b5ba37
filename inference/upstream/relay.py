import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from inference.interface.output import EngineOutput
from inference.text.processor import OutputProcessor, ProcessorFactory
from inference.upstream.errors import UpstreamError, cut_prompt
from inference.upstream.servers import SGLANG, UpstreamModel
from inference.upstream.wire import Chunk

SLICE_TOKENS = 4096
TOKEN_LENGTH = 1024  # more characters than any token has
LINE_BYTES = 2**22  # of an event, besides its logprobs and the prompt's token ids
LOGPROB_BYTES = 256
MOST_LINE_BYTES = 2**27


class Relay:
    """One choice, and its calls to the upstream, of which one is open at a time. It turns their chunks into pieces.

    A later call adds the pieces so far to the prompt. But an upstream cannot start in the middle of a grammar, so
    under a schema the call starts again with the same seed, and what it repeats is checked and skipped.
    """

    def __init__(self, processor: OutputProcessor, factory: ProcessorFactory, served: UpstreamModel) -> None:
        self.processor, self.params = processor, processor.params
        self.key, self.owner, self.rank = processor.request.key, processor.request.owner, (0, 0, 0)
        self.can_continue = served.can_continue(self.params)
        self._factory, self._served = factory, served
        self._pieces = list(processor.choice.pieces)
        self._is_estimate = False
        self._most_at_once = factory.card.max_length  # it falls when the upstream refuses a call as too long

    @property
    def has_progressed(self) -> bool:
        return len(self._pieces) > len(self.processor.choice.pieces)

    @property
    def can_yield(self) -> bool:
        """Whether its call can be closed, and made again later, with no harm to the output."""
        return not self.processor.finish_reason and (self.can_continue or not self.has_progressed)

    def begin_call(self) -> bytes | None:
        """Returns the body of the next call, or None if there is no room for another token."""
        processor, params = self.processor, self.params
        processor.prepare(len(self._pieces))  # now, when it counts towards the time for starting calls
        is_repeated = params.is_constrained
        output = [] if is_repeated else self._output_ids()
        self._repeats = deque(piece for piece in self._pieces if is_repeated and piece != "")
        self._prompt_tokens = len(processor.prompt) + len(output)
        self._counted = processor.token_count if is_repeated else 0  # of this call's tokens
        self._wanted = processor.max_tokens - processor.token_count + self._counted
        self._asked = min(self._wanted, self._most_at_once)
        if self._served.kind == SGLANG and self.can_continue:  # it reserves an unknown part of its context
            room = (self._served.max_length or self._factory.card.max_length) - len(processor.prompt) - len(output)
            self._asked = min(self._asked, SLICE_TOKENS, max(1, room // 2))
        self._gives_ids, self._text_length, self._was_estimate = False, 0, self._is_estimate and not is_repeated
        self._awaits_echo = bool(params.echoes) and not processor.pieces
        processor.logprobs = []
        if self._asked <= 0:
            return None
        markers = list(self._factory.markers.values()) if processor.parser else []
        return json.dumps(self._served.body(processor, output, self._asked, markers)).encode()

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self._awaits_echo and self.params.top_logprobs is not None

    @property
    def longest_line(self) -> int:
        """One event can have all the logprobs of an echoed prompt, or of the tokens that a slow reader has missed."""
        params, prompt = self.params, len(self.processor.prompt)
        scored = 0 if params.top_logprobs is None else self._asked + prompt * self._awaits_echo
        logprobs = scored * (2 + (params.top_logprobs or 0)) * LOGPROB_BYTES
        return min(MOST_LINE_BYTES, LINE_BYTES + 16 * (prompt + len(self._pieces)) + logprobs)

    def ask_for_less(self, error: UpstreamError) -> bool:
        """If SGLang has refused the call as too long, makes the next one shorter. Returns whether there is a next."""
        if self._served.kind != SGLANG or error.status != 400 or not re.search("token|length", error.cause):
            return False
        figures = re.search(r"length of (\d{1,9}) tokens. You requested a total of (\d{1,9})", error.cause)
        excess = int(figures[2]) - int(figures[1]) if figures else -1
        is_first_guess = excess >= 0 and self._most_at_once > self._asked
        self._most_at_once = self._asked - max(1, excess) if is_first_guess else self._asked // 2
        return self._most_at_once > 0 or (not self.params.is_constrained and bool(self._pieces))

    def take(self, chunk: Chunk) -> Iterator[EngineOutput]:
        """The last chunk must carry the call's final count, if there is one."""
        if chunk.prompt_tokens and chunk.prompt_tokens + (chunk.cached_tokens or 0) < self._prompt_tokens:
            raise cut_prompt(chunk.prompt_tokens, f"{self._prompt_tokens:,}")
        for output in self._take(chunk):
            output.hides_cached = bool(self.processor.request.cache_scope) and not self._served.takes_salt
            self._pieces += output.tokens
            yield output

    def text_before(self, stop_string: str | None) -> str:
        """The output so far, unparsed."""
        decode, stops = self._factory.tokenizer.decode, self.params.stop_token_ids
        runs = groupby((piece for piece in self._pieces if piece not in stops), type)
        text = "".join(decode([*map(int, run)]) if kind is int else "".join(map(str, run)) for kind, run in runs)
        return text.partition(stop_string)[0] if stop_string else text

    def _output_ids(self) -> list[int]:
        ids: list[int] = []
        for kind, pieces in groupby(self._pieces, type):
            if kind is int:
                ids += map(int, pieces)
            else:
                ids += self._factory.tokenizer.encode("".join(map(str, pieces)), add_special_tokens=False).ids
        return ids

    def _take(self, chunk: Chunk) -> Iterator[EngineOutput]:
        processor, params = self.processor, self.params
        if chunk.cached_tokens is not None and self._wanted == processor.max_tokens:  # a later call finds its own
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
                self._counted += 1
                yield processor.append(token)
        if not self._gives_ids:
            processor.logprobs += [] if self._repeats else (each for each in logprobs if each[0] or params.echoes)
            yield from self._take_text(replace(chunk, text=self._after_repeats(text)))
        elif not processor.finish_reason and (reason := self._reason(chunk, self._counted)):
            yield processor.append_text("", 0, reason)

    def _take_text(self, chunk: Chunk) -> Iterator[EngineOutput]:
        """If the upstream gives no count, each chunk with text is taken for one token."""
        if chunk.text and self.params.return_token_ids:
            raise UpstreamError("sent no token ids")
        self._text_length += len(chunk.text)
        if self._text_length > (self._asked + 1) * TOKEN_LENGTH:
            raise UpstreamError(f"sent more text than {self._asked} tokens can have")
        count = min(self._counted + bool(chunk.text) if chunk.count is None else chunk.count, self._asked)
        if chunk.finish_reason or (not self._repeats and (chunk.text or count > self._counted)):
            output = self.processor.append_text(chunk.text, count - self._counted, self._reason(chunk, count))
            self._counted = count
            self._is_estimate = output.is_estimate = self._was_estimate or chunk.count is None
            yield output

    def _reason(self, chunk: Chunk, count: int) -> str | None:
        """Why the choice ends, if it does. The end of a slice is not the end of the choice."""
        if chunk.finish_reason and self._repeats:
            raise _divergence()
        if chunk.finish_reason != "length":
            return chunk.finish_reason and "stop"
        return None if self.can_continue and self._asked <= count < self._wanted else "length"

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


def _divergence() -> UpstreamError:
    return UpstreamError("was interrupted, and did not repeat its output, so it cannot go on under its schema")
