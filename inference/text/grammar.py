"""Constrains an output to a JSON schema. The model loop calls this, so all of its work is in `matchers`."""

import threading

import numpy as np
from llguidance import LLTokenizer
from numpy import ndarray

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.text.matchers import Cursor, Matchers
from inference.text.vocabulary import Vocabulary


class JsonEnd:
    """Finds where a valid JSON text ends, so that an output can stop there without waiting for its matcher."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._is_escaped = self.is_reached = False

    @property
    def is_bare(self) -> bool:
        """Whether the text is a number, a boolean or null, whose end has no mark."""
        return not (self._depth or self._in_string or self.is_reached)

    def read(self, text: bytes) -> None:
        for byte in text:
            if self._is_escaped:
                self._is_escaped = False
            elif byte in b'"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = byte in b"\\"
            else:
                self._depth += (byte in b"[{") - (byte in b"]}")
            self.is_reached = byte in b'"]}' and not (self._depth or self._in_string)


class Grammar:
    """One choice's place in its grammar, which starts once any thinking is over."""

    def __init__(self, request: EngineRequest, matchers: Matchers, vocabulary: Vocabulary, card: ModelCard) -> None:
        params = request.params
        self._matchers, self._vocabulary, self._card = matchers, vocabulary, card
        self._cursor, self._end = Cursor(params.schema or {}, request.owner), JsonEnd()
        self._thought: bytes | None = b"" if params.thinking == "open" else None  # its last bytes, while thinking
        self._opener = vocabulary.tokenizer.token_to_id(card.think_tags[0]) if params.thinking == "possible" else None

    @property
    def is_ready(self) -> bool:
        """Whether `allowed` would answer at once. If not, the mask is being computed."""
        cursor = self._cursor
        self._matchers.ask(cursor)
        if self._thought is not None:
            return True
        if cursor.answer:  # The first mask takes compiling, which is not worth waiting for.
            self._matchers.wait(cursor, briefly=True)
        return cursor.is_answered

    def allowed(self) -> ndarray:
        """A boolean for each token. It blocks unless `is_ready`."""
        size, cursor = self._card.vocabulary_size, self._cursor
        if self._thought is not None:
            mask = np.ones(size, bool)
            mask[self._card.end_tokens] = False
            return mask
        self._matchers.ask(cursor)
        self._matchers.wait(cursor, briefly=False)
        assert cursor.answer
        if cursor.answer.error:
            raise cursor.answer.error
        mask = np.unpackbits(np.frombuffer(cursor.answer.bits, np.uint8), bitorder="little")[:size].view(bool)
        if self._opener is not None:
            mask[self._opener] = True
        return mask

    def accept(self, token: int) -> bool:
        """Advances by a token. Returns whether the JSON is complete, so that nothing can follow."""
        opens, self._opener = token == self._opener, None
        if self._thought is not None:
            closer, thought = self._card.think_tags[1].encode(), self._thought + self._vocabulary.bytes_of(token)
            self._thought = None if closer in thought else thought[-len(closer) :]
        elif opens:
            self._thought = b""
        else:
            return self._advance(token)
        return False

    def _advance(self, token: int) -> bool:
        cursor = self._cursor
        is_replay = not cursor.is_answered  # a token that was sampled had a mask
        cursor.tokens.append(token)
        self._end.read(self._vocabulary.bytes_of(token))
        if is_replay or self._end.is_reached:
            return self._end.is_reached
        self._matchers.ask(cursor)
        # If the matcher is too slow to say that a bare value is complete, its mask allows only the end token.
        return self._end.is_bare and self.is_ready and bool(cursor.answer and cursor.answer.is_complete)


class GrammarCompiler:
    """Starts a model's grammars."""

    def __init__(self, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._vocabulary, self._card = vocabulary, card
        self._index = _TokenIndex(vocabulary, card)
        self._matchers = Matchers(self._index.get)

    def warm_up(self) -> None:
        """Indexes the tokenizer. That holds the GIL for up to seconds, so an engine does it before it serves."""
        self._index.build()

    def start(self, request: EngineRequest) -> Grammar:
        """Returns at once. Whatever goes wrong later is a SequenceError from `Grammar.allowed`."""
        return Grammar(request, self._matchers, self._vocabulary, self._card)


class _TokenIndex:
    """The tokenizer in llguidance's form, or the reason why it has none."""

    def __init__(self, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._tokenizer, self._card = vocabulary.tokenizer, card
        self._lock = threading.Lock()
        self._built: LLTokenizer | str | None = None

    def build(self) -> LLTokenizer | str:
        with self._lock:
            if self._built is None:
                size, ends = max(self._card.vocabulary_size, self._tokenizer.get_vocab_size()), self._card.end_tokens
                try:
                    self._built = LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=ends or None)
                except (KeyboardInterrupt, SystemExit):
                    raise
                except BaseException as error:  # a panic in Rust is not an Exception
                    self._built = " ".join(str(error).split())[:300]
            return self._built

    def get(self) -> LLTokenizer:
        if isinstance(built := self.build(), str):
            raise SequenceError("unsupported_feature", f"This model's tokenizer cannot be held to a schema: {built}")
        return built
