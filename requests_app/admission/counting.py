"""Tokenizes a chat for a caller who only wants to know its tokens."""

from typing import Any

from inference.text.prompts import PromptEncoder
from requests_app.admission.fetching import Unfetched
from requests_app.admission.prepare import prompt_errors
from requests_app.admission.prompt_images import read_images
from requests_app.admission.requests import Chat
from requests_app.auth.callers import Caller
from requests_app.core.errors import invalid, too_long


def chat_tokens(
    chat: Chat, tools: list[Any], encoder: PromptEncoder, caller: Caller, most: int, add_special_tokens: bool = False
) -> list[int]:
    """`most` bounds the characters of its text. The tokens may be more than the model's context holds."""
    try:
        messages = read_images(chat.messages, encoder.card, caller, {}).messages
    except Unfetched as error:
        raise invalid(error.param or "messages", "must be a data URL here, since counting fetches nothing") from None
    with prompt_errors("messages"):
        prompt = encoder.lay_out(messages, chat.template_variables, tools, chat.ending)
        if len(prompt.text) > most:
            raise too_long("messages", prompt.text, most)
        return prompt.expand(encoder.tokens(prompt.text, add_special_tokens, is_prompt=False))[0]
