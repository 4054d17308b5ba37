"""Turns texts and conversations into token ids. A web process does this, before it admits a request."""

import re
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Literal

from tokenizers import Encoding, Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.interface.images import PromptImage
from inference.text.conversations import adapt
from inference.text.formats import format_of, think_tags_of
from inference.text.image_prompts import ChatPrompt, ImageTemplate, with_markers
from inference.text.infilling import infilling_of
from inference.text.template_limits import OverLimit, RenderLimits
from inference.text.templates import ChatTemplate, Ending, compiled
from inference.text.tool_prompts import Message, Tool
from inference.text.turn_cache import TurnCache

TEMPLATE_SECONDS = 10  # of processor time, for one chat
LONGEST_TEXT = 2**22  # characters, or 16 for each token of a larger context; tokenizing one takes 100 bytes of memory
_SLICE = 2**16  # characters that are tokenized at once to count a long text's tokens
_HUGE_BYTES = 2**21
_tokenizing_huge = threading.Lock()  # One such text can take 500 MB, so all users together get one at a time.
_HALF_PAIR = re.compile("[\ud800-\udfff]")


def reserved_variables() -> frozenset[str]:
    """A caller's variable with one of these names would take the place of what the renderer gives a template."""
    ours = "messages", "tools", "documents", "add_generation_prompt", "self"
    # These control transformers' renderer. Here they would do nothing, and the caller would not know.
    return frozenset(
        [*ours, "conversations", "chat_template", "continue_final_message", "return_assistant_tokens_mask"]
    )


def whole_pairs(text: str) -> str:
    """JSON can hold half a surrogate pair, which a tokenizer cannot take."""
    return text if text.isascii() else _HALF_PAIR.sub("\ufffd", text)


def _size(text: str) -> int:
    return len(text if text.isascii() else text.encode(errors="surrogatepass"))


def render_whole(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], tools: list[Tool], ending: Ending
) -> str:
    """Tries ever plainer forms of the conversation, until the template renders one and leaves nothing out."""
    if "reasoning_effort" in variables:
        variables = variables | {"reasoning_effort": template.nearest_effort(variables["reasoning_effort"])}
    refusal = None
    for abilities in template.abilities_to_try:
        try:
            rendered = template.render(*adapt(messages, tools, abilities), variables, ending)
        except Exception as error:  # a template is the model's own program, and can fail in any way
            refusal = refusal or f"refused these messages: {error}"
            continue
        if template.keeps(messages, bool(tools), abilities, ending):
            return rendered
    raise PromptError(f"The model's chat template {refusal or 'would leave some of these messages out.'}")


class PromptEncoder:
    """Turns each kind of prompt into token ids that the engine is sure to accept."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        self.card = card
        self._tokenizer = tokenizer
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._longest_text = max(LONGEST_TEXT, 16 * card.max_length)
        self._bos = tokenizer.token_to_id(card.special_tokens.get("bos_token", ""))
        self._template = ChatTemplate(card.chat_template, card.special_tokens) if card.chat_template else None
        self._image_template = ImageTemplate.of(self._template, card.images) if self._template and card.images else None
        self._turns = TurnCache(tokenizer, "".join([card.chat_template or "", *card.special_tokens.values()]))
        closer = think_tags_of(card)[1]
        self._can_think = closer in (card.chat_template or "") or tokenizer.token_to_id(closer) is not None
        self.infilling = infilling_of(tokenizer, card.vocabulary_size)

    def encode(self, prompt: ChatPrompt, scope: str = "") -> tuple[list[int], list[PromptImage]]:
        """The prompt's tokens, and the places of its images. Chats with the same `scope` share tokenized turns."""
        self._refuse_if_far_too_long(prompt.text)
        # The template writes whatever special tokens the model expects.
        encode = partial(self._encode, add_special_tokens=False, is_prompt=False)
        tokens, images = prompt.expand(self._turns.tokens(prompt.text, scope, encode))
        return self.ids(tokens), images

    def lay_out(
        self, messages: list[Message], variables: dict[str, Any], tools: Sequence[Tool], ending: Ending = "reply"
    ) -> ChatPrompt:
        """If the model takes images, a message's content may be a list of texts and `ShownImage`s."""
        card = self.card.images
        messages, images = with_markers(messages) if card else (messages, [])
        text = self._render(self._image_template if images else self._template, messages, variables, tools, ending)
        return ChatPrompt(text, images, card, self._tokenizer.token_to_id(card.token) if card else None)

    def _render(
        self,
        template: ChatTemplate | None,
        messages: list[Message],
        variables: dict[str, Any],
        tools: Sequence[Tool],
        ending: Ending,
    ) -> str:
        if template is None:
            raise PromptError("This model has no chat template. Send a `prompt` to /v1/completions instead.")
        with suppress(Exception):  # Rendering reports a template that cannot be compiled.
            compiled(template.source)  # The import that this needs must not count as the template's time.
        try:
            with RenderLimits(TEMPLATE_SECONDS, self._longest_text):
                text = render_whole(template, messages, variables, list(tools), ending)
        except OverLimit as error:
            if not error.is_time:
                raise self._too_much_text() from None
            message = f"The model's chat template may run for {TEMPLATE_SECONDS} s, and needs more for these messages."
            raise PromptError(f"{message} Send fewer.") from None
        bos = self.card.special_tokens["bos_token"] if self.card.adds_bos else ""
        return bos + text.removeprefix(bos)

    def text(self, text: str) -> list[int]:
        return self.ids(self.tokens(text, add_special_tokens=True) if text else [])

    def tokens(self, text: str, add_special_tokens: bool, is_prompt: bool = True) -> list[int]:
        ids = self._encode(text, add_special_tokens=add_special_tokens, is_prompt=is_prompt)
        # A text that starts with the BOS token keeps one, although the tokenizer has added another.
        if ids[:2] == [self._bos, self._bos] and not text.startswith(self.card.special_tokens["bos_token"] * 2):
            del ids[0]
        return ids

    def prediction(self, text: str) -> list[int]:
        """It is only a hint, so what the model could not write is left out, and is no error."""
        context = self.card.max_length
        ids = self._encode(text[: min(LONGEST_TEXT, 8 * context)], add_special_tokens=False, is_prompt=False)
        return [token for token in ids[:context] if token < self.card.vocabulary_size]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0]  # it lets other threads run

    def thinking_after(self, prompt: list[int]) -> Literal["open", "possible"] | None:
        """Whether the reply to a chat prompt starts inside the model's thinking, or may start with it."""
        if not self._can_think:
            return None
        opener, closer = think_tags_of(self.card)
        end = self.decode(prompt[-16:]).rstrip()
        return "open" if end.endswith(opener) else None if end.endswith(closer) else "possible"

    def is_thinking(self, prefill: str) -> bool:
        opener, closer = think_tags_of(self.card)
        return prefill.lstrip().startswith(opener) and closer not in prefill

    def before_answer(self, prompt: list[int]) -> list[int]:
        """A chat prompt for an answer that a schema constrains from its first token, so that it cannot think."""
        closing = f"{think_tags_of(self.card)[1]}\n\n" if self.thinking_after(prompt) == "open" else ""
        if more := closing + format_of(self.card).answer_prefix:
            return self.ids(prompt + self._tokenize(more, False).ids)
        return prompt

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
        if is_prompt:
            self._refuse_if_far_too_long(text)
        with _tokenizing_huge if _size(text) > _HUGE_BYTES else nullcontext():
            return self._tokenize(text, add_special_tokens).ids

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenizes little more than fills the context. An ordinary text that fits is not tokenized here at all."""
        context = self.card.max_length
        if (fewest := len(text) // self._longest_token) >= context:
            raise self._too_long(f"at least {fewest}")
        if len(text) > self._longest_text:
            raise self._too_much_text()
        if _size(text) > max(_SLICE, 6 * context):
            fewest = 0
            for start in range(0, len(text), _SLICE):
                # A cut may break one token into as many as it has characters.
                fewest += len(self._tokenize(text[start : start + _SLICE], False)) - self._longest_token
                if fewest >= context:
                    raise self._too_long(f"at least {fewest}")

    def _tokenize(self, text: str, add_special_tokens: bool) -> Encoding:
        """Unlike `encode`, the batch call lets other threads run. A batch of one uses no thread but the caller's."""
        texts = [whole_pairs(text)]
        return self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)[0]

    def _too_much_text(self) -> PromptTooLongError:
        return PromptTooLongError(
            f"This model's maximum context length is {self.card.max_length} tokens, "
            f"and the prompt has more than the {self._longest_text} characters that are tokenized for it."
        )

    def _too_long(self, size: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"This model's maximum context length is {self.card.max_length} tokens, "
            f"and the prompt has {size} tokens, which leaves no room for output."
        )
