import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.text.template import render_chat

_HALF_PAIR = re.compile("[\ud800-\udfff]")


class PromptEncoder:
    """Turns each kind of prompt into token ids that the engine is sure to accept."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.card = card
        self._tokenizer = tokenizer
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._bos = tokenizer.token_to_id(card.special_tokens.get("bos_token", ""))

    def chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], tools: Sequence[dict[str, Any]] = ()
    ) -> list[int]:
        # The template writes whatever special tokens the model expects.
        return self.ids(
            self._encode(render_chat(self.card, messages, variables, list(tools)), add_special_tokens=False)
        )

    def text(self, text: str) -> list[int]:
        return self.ids(self.tokens(text, add_special_tokens=True) if text else [])

    def tokens(self, text: str, add_special_tokens: bool, is_prompt: bool = True) -> list[int]:
        ids = self._encode(text, add_special_tokens=add_special_tokens, is_prompt=is_prompt)
        if ids[:2] == [self._bos, self._bos] and not text.startswith(self.card.special_tokens["bos_token"] * 2):
            del ids[0]
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def thinking_after(self, prompt: list[int]) -> Literal["open", "possible"] | None:
        """Whether the reply to a chat prompt starts inside the model's thinking, or may start with it."""
        opener, closer = self.card.think_tags
        if closer not in (self.card.chat_template or "") and self._tokenizer.token_to_id(closer) is None:
            return None
        end = self.decode(prompt[-16:]).rstrip()
        return "open" if end.endswith(opener) else None if end.endswith(closer) else "possible"

    def ids(self, ids: list[int]) -> list[int]:
        if not ids:
            raise PromptError("The prompt is empty.")
        if len(ids) >= self.card.max_length:
            raise self._too_long(str(len(ids)))
        self.check_tokens(ids)
        return ids

    def check_tokens(self, tokens: Collection[int]) -> None:
        size = self.card.vocabulary_size
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < size:
                raise PromptError(f"Token id {token} is outside the vocabulary (0 to {size - 1}).")

    def _encode(self, text: str, *, add_special_tokens: bool, is_prompt: bool = True) -> list[int]:
        fewest_tokens = len(text) // self._longest_token
        if is_prompt and fewest_tokens >= self.card.max_length:
            raise self._too_long(f"at least {fewest_tokens}")
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        encodings = self._tokenizer.encode_batch_fast(
            [_HALF_PAIR.sub("\ufffd", text)], add_special_tokens=add_special_tokens
        )
        return list(encodings[0].ids)

    def _too_long(self, size: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"This model's maximum context length is {self.card.max_length} tokens, "
            f"and the prompt has {size} tokens, which leaves no room for output."
        )
