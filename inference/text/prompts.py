"""Turns texts and conversations into token ids. A web process does this, before it admits a request."""

import inspect
import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Literal

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.text.tool_prompts import adapt_to_template

_HALF_PAIR = re.compile("[\ud800-\udfff]")


def _renderer() -> Any:
    """Importing transformers takes about a second, so a process does it only when it first renders a chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


@cache
def reserved_variables() -> frozenset[str]:
    """A caller's variable with one of these names would control the renderer, or replace the template itself."""
    return frozenset(inspect.signature(_renderer()).parameters) | {"messages", "self"}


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
        return self.ids(self._encode(self.render(messages, variables, tools), add_special_tokens=False))

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any], tools: Sequence[dict[str, Any]]) -> str:
        """The text that asks the model for the assistant's next turn."""
        template = self.card.chat_template
        if template is None:
            raise PromptError("This model has no chat template. Send a `prompt` to /v1/completions instead.")
        if not re.search("""["']developer["']""", template):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            if tools or any(
                each["role"] == "tool" or each.keys() & {"tool_calls", "tool_call_id"} for each in messages
            ):
                messages = adapt_to_template(template, messages, list(tools))
            rendered, _ = _renderer()(
                conversations=[messages],
                tools=list(tools) or None,
                chat_template=template,
                add_generation_prompt=True,
                **self.card.special_tokens | variables,
            )
        except Exception as error:  # a template is the model's own program, and can fail in any way
            raise PromptError(f"The model's chat template refused these messages: {error}") from error
        return str(rendered[0])

    def text(self, text: str) -> list[int]:
        return self.ids(self.tokens(text, add_special_tokens=True) if text else [])

    def tokens(self, text: str, add_special_tokens: bool, is_prompt: bool = True) -> list[int]:
        ids = self._encode(text, add_special_tokens=add_special_tokens, is_prompt=is_prompt)
        # A text that starts with the BOS token keeps one, although the tokenizer has added another.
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
        """Checks a prompt of token ids, and returns it."""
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
        # A text that cannot fit is refused before any time is spent on tokenizing it.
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
