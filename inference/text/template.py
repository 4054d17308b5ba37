import inspect
import re
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError
from inference.text.tool_prompts import fit_to

# A caller's variable with one of these names would steer the renderer, or replace the template itself.
RESERVED_VARIABLES = frozenset(inspect.signature(render_jinja_template).parameters) | {"messages", "self"}


def render_chat(
    card: ModelCard, messages: list[dict[str, Any]], variables: dict[str, Any], tools: list[dict[str, Any]]
) -> str:
    """The text that asks the model for the assistant's next turn."""
    if card.chat_template is None:
        raise PromptError("This model has no chat template. Send a `prompt` to /v1/completions instead.")
    if not re.search("""["']developer["']""", card.chat_template):
        messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    try:
        rendered, _ = render_jinja_template(
            conversations=[fit_to(card.chat_template, messages, tools)],
            tools=tools or None,
            chat_template=card.chat_template,
            add_generation_prompt=True,
            **card.special_tokens | variables,
        )
    except Exception as error:  # a template is the model's own program, and can fail in any way
        raise PromptError(f"The model's chat template refused these messages: {error}") from error
    return str(rendered[0])
