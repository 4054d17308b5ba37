"""Constrains an output, or its calls, to a grammar. The model loop calls this, so the work is in `matchers`."""

import threading
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy import ndarray
from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.text.call_grammars import Source
from inference.text.formats import think_tags_of
from inference.text.matchers import Cursor, Matchers
from inference.text.parsers import OpenCall
from inference.text.vocabulary import Vocabulary

_kept_indexes: dict[tuple[Any, ...], LLTokenizer | str] = {}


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
    """One choice's state in its grammar, which starts once any thinking is over."""

    constrains = True  # whether the next token needs a mask

    def __init__(self, request: EngineRequest, matchers: Matchers, vocabulary: Vocabulary, card: ModelCard) -> None:
        params = request.params
        self._matchers, self._vocabulary, self._card = matchers, vocabulary, card
        self._cursor = Cursor(params.constraint or params.schema or {}, request.owner)
        self._end = None if params.constraint else JsonEnd()  # Only an end token ends an output that is not JSON.
        self._thought: bytes | None = b"" if params.thinking == "open" else None  # its last bytes, while thinking
        opener, self._closer = think_tags_of(card)
        self._opener = vocabulary.tokenizer.token_to_id(opener) if params.thinking == "possible" else None

    @property
    def is_ready(self) -> bool:
        """Whether `allowed` would answer at once. If not, the mask is being computed."""
        self._matchers.ask(self._cursor)
        return self._thought is not None or _is_answered(self._cursor, self._matchers)

    def allowed(self) -> ndarray:
        """A boolean for each token. It blocks unless `is_ready`."""
        size = self._card.vocabulary_size
        if self._thought is not None:
            mask = np.ones(size, bool)
            mask[self._card.end_tokens] = False
            return mask
        mask = _mask(self._cursor, self._matchers, size)
        if self._opener is not None:
            mask[self._opener] = True
        return mask

    def accept(self, token: int) -> bool:
        """Advances by a token. Returns whether the JSON is complete, so that nothing can follow."""
        opens, self._opener = token == self._opener, None
        if self._thought is not None:
            closer, thought = self._closer.encode(), self._thought + self._vocabulary.bytes_of(token)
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
        if self._end is None:
            if not is_replay:
                self._matchers.ask(cursor)
            return False
        self._end.read(self._vocabulary.bytes_of(token))
        if is_replay or self._end.is_reached:
            return self._end.is_reached
        self._matchers.ask(cursor)
        # If the matcher is too slow to say that a bare value is complete, its mask allows only the end token.
        return self._end.is_bare and self.is_ready and bool(cursor.answer and cursor.answer.is_complete)


class CallGrammar:
    """Leaves the output free, except inside a tool call. The choice's parser tells it where those are."""

    def __init__(self, request: EngineRequest, matchers: Matchers, card: ModelCard) -> None:
        self._request, self._matchers, self._size = request, matchers, card.vocabulary_size
        self._cursor: Cursor | None = None
        self._call_number = 0

    @property
    def constrains(self) -> bool:
        """A token can run past a call's opener, into text that no grammar allows. That call is checked at its end."""
        return self._cursor is not None and not (self._cursor.answer and self._cursor.answer.is_off)

    @property
    def is_ready(self) -> bool:
        if self._cursor is None:
            return True
        self._matchers.ask(self._cursor)
        return _is_answered(self._cursor, self._matchers)

    def allowed(self) -> ndarray:
        return _mask(self._cursor, self._matchers, self._size) if self._cursor else np.ones(self._size, bool)

    def accept(self, token: int) -> bool:
        """Advances by a token, and returns False, since a tool call never completes the output."""
        if self._cursor:
            self._cursor.tokens.append(token)
        return False

    def follow(self, call: OpenCall | None, unparsed: str) -> None:
        """Call it after each token has been parsed. `unparsed` is the text that the parser has not been given yet."""
        if call is None:
            self._cursor = None
        elif call.number != self._call_number:
            source: Source = [call.syntax.name, self._request.params.call_schemas]
            self._cursor, self._call_number = Cursor(source, self._request.owner, call.text + unparsed), call.number


def _is_answered(cursor: Cursor, matchers: Matchers) -> bool:
    if cursor.answer:  # The first mask takes compiling, which is not worth waiting for.
        matchers.wait(cursor, briefly=True)
    return cursor.is_answered


def _mask(cursor: Cursor, matchers: Matchers, size: int) -> ndarray:
    matchers.ask(cursor)
    matchers.wait(cursor, briefly=False)
    assert cursor.answer
    if cursor.answer.error:
        raise cursor.answer.error
    if cursor.answer.is_off:
        return np.ones(size, bool)
    return np.unpackbits(np.frombuffer(cursor.answer.bits, np.uint8), bitorder="little")[:size].view(bool)


class GrammarCompiler:
    """Starts a model's grammars."""

    def __init__(self, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._vocabulary, self._card = vocabulary, card
        self._index = _TokenIndex(vocabulary.tokenizer, card)
        self._matchers = Matchers(self._index.get)

    def warm_up(self) -> None:
        """Indexes the tokenizer. That holds the GIL for up to seconds, so an engine does it before it serves."""
        self._index.build()

    def start(self, request: EngineRequest) -> Grammar | CallGrammar:
        """Starts a choice's grammar without waiting for it.

        Whatever goes wrong later is a SequenceError from `allowed`.
        """
        if not request.params.is_constrained:
            return CallGrammar(request, self._matchers, self._card)
        return Grammar(request, self._matchers, self._vocabulary, self._card)


def keep_index(tokenizer: Tokenizer, card: ModelCard) -> None:
    """Indexes the tokenizer now, for a GrammarCompiler that is later given this very object."""
    _kept_indexes[_index_key(tokenizer, card)] = _TokenIndex(tokenizer, card).build()


def _index_key(tokenizer: Tokenizer, card: ModelCard) -> tuple[Any, ...]:
    return tokenizer, card.vocabulary_size, *card.end_tokens


class _TokenIndex:
    """The tokenizer in llguidance's form, or the reason why it has none."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        self._tokenizer, self._card = tokenizer, card
        self._lock = threading.Lock()
        self._built: LLTokenizer | str | None = _kept_indexes.pop(_index_key(tokenizer, card), None)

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
