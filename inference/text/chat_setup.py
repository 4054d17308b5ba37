"""Settles, as an engine starts, which chat template a model has and how its replies are read."""

import logging
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.interface.errors import ModelError, PromptError
from inference.interface.options import EngineOptions
from inference.text.formats import format_of
from inference.text.prompts import render_whole
from inference.text.templates import ChatTemplate

log = logging.getLogger(__name__)


def one_template(templates: str | dict[str, str] | None) -> str | None:
    """Joins a model's named templates into one that uses `tool_use` when there are tools, as transformers does."""
    if not isinstance(templates, dict):
        return templates
    default, for_tools = templates.get("default"), templates.get("tool_use")
    if not default or not for_tools or default == for_tools:
        return default or for_tools
    # Jinja drops the newline that ends a template. The plus signs keep the white space beside these tags.
    default, for_tools = (each.removesuffix("\n") for each in (default, for_tools))
    return "{% if tools +%}" + for_tools + "{%+ else +%}" + default + "{%+ endif %}"


def with_turn_ends(card: ModelCard, tokenizer: Tokenizer) -> ModelCard:
    """Makes every token that ends a reply in the card's format an end token, and none that stands inside one."""
    known = format_of(card)
    inside = set(map(tokenizer.token_to_id, known.inner_markers))
    ends = [*(token for token in card.end_tokens if token not in inside), *map(tokenizer.token_to_id, known.turn_ends)]
    return replace(card, end_tokens=[t for t in dict.fromkeys(ends) if t is not None and t < card.vocabulary_size])


def set_up_chat(card: ModelCard, options: EngineOptions) -> ModelCard:
    """Chooses the card's chat template and reply format. `card` comes with the model's own templates."""
    if not (source := options.chat_template or card.chat_template):
        return card
    template = ChatTemplate(source, card.special_tokens)
    if options.chat_template:
        try:
            render_whole(template, [{"role": "user", "content": "Hello"}], {}, [], "reply")
        except PromptError as error:
            raise ModelError(f"--chat-template cannot be used. {error}") from None
    name = options.response_format or template.response_format
    response_template = None if options.response_format else card.response_template
    if name:
        log.info("Replies are read in the %s format", "tokenizer's own" if response_template else name)
    elif template.abilities.calls and not response_template:
        log.warning(
            "The chat template writes tool calls in a format that Reins cannot read, so they will come as content, "
            "unless `tool_choice` requires them. See --response-format."
        )
    chat: dict[str, Any] = {"chat_template": source, "response_template": response_template, "response_format": name}
    return replace(card, features=list(dict.fromkeys([*card.features, "chat"])), **chat)
