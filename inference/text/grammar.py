"""Constrains an output to a JSON schema, with llguidance."""

import json
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy import ndarray

from inference.interface.backend import EngineRequest
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from inference.text.vocabulary import Vocabulary

# White space is fixed, because a model that may write any amount of it can do so until it runs out of tokens.
_STYLE: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


def compile_error(schema: dict[str, Any]) -> str | None:
    """Why the schema cannot be compiled. Check its size first: a long chain of `$ref` overflows the stack."""
    try:
        return _brief(LLMatcher.validate_grammar(_grammar(json.dumps(schema)))) or None
    except ValueError as error:
        return _brief(str(error))


class Grammar:
    """One choice's place in its grammar, which starts once any thinking is over."""

    def __init__(self, matcher: LLMatcher, params: SamplingParams, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._matcher, self._vocabulary, self._card = matcher, vocabulary, card
        self._thought: bytes | None = b"" if params.thinking == "open" else None  # its last bytes, while thinking
        self._opener = vocabulary.tokenizer.token_to_id(card.think_tags[0]) if params.thinking == "possible" else None

    @property
    def is_ready(self) -> bool:
        """Whether `allowed` would answer at once."""
        return True

    def allowed(self) -> ndarray:
        """A boolean for each token."""
        size = self._card.vocabulary_size
        if self._thought is not None:
            mask = np.ones(size, bool)
            mask[self._card.end_tokens] = False
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, bitorder="little")[:size].view(bool)
        if self._matcher.is_error():
            cause = _brief(self._matcher.get_error())
            raise SequenceError("invalid_value", f"The schema allows no way to go on, or is too complex: {cause}")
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
            return self._matcher.consume_token(token) and self._matcher.is_stopped() and not self._matcher.is_error()
        return False


class GrammarCompiler:
    """Compiles and caches a model's grammars. The first one also indexes the tokenizer, which takes about a second."""

    def __init__(self, vocabulary: Vocabulary, card: ModelCard) -> None:
        self._vocabulary, self._card = vocabulary, card
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def start(self, request: EngineRequest) -> Grammar:
        params = request.params
        return Grammar(self._compiled(json.dumps(params.schema)).deep_copy(), params, self._vocabulary, self._card)

    def _compile(self, schema: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, _grammar(schema), log_level=0)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer = self._vocabulary.tokenizer
        size = max(self._card.vocabulary_size, tokenizer.get_vocab_size())
        try:
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._card.end_tokens or None)
        except ValueError as error:
            message = f"This model's tokenizer cannot be held to a schema: {_brief(str(error))}"
            raise SequenceError("unsupported_feature", message) from error


def _grammar(schema: str) -> str:
    return LLMatcher.grammar_from_json_schema(schema, overrides=_STYLE)


def _brief(message: str) -> str:
    """Shortens an error of llguidance. What follows `<state>` is cut, because it quotes the output."""
    return " ".join(message.partition("<state>")[0].split())[:300]
