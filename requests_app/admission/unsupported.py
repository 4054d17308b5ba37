"""Features of other servers that Reins cannot honour. Ignoring one would give a wrong answer that looks right."""

from typing import Any

from requests_app.admission.fields import StrictSerializer
from requests_app.core.errors import ApiError

# Each field, with the values that ask for nothing. Null never asks for anything.
HARMLESS: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}, {}],
    "top_logprobs": [0],
    "prompt_logprobs": [],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "n": [1],
    "conversation": [],
    "modalities": [["text"], []],
    "audio": [],
    "web_search_options": [],
    "chat_template": [],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "structured_outputs": [],
    "guided_json": [],
    "guided_regex": [],
    "guided_choice": [],
    "guided_grammar": [],
    "grammar": [""],
    "json_schema": [],
}


def refuse_unsupported(body: dict[str, Any], route: type[StrictSerializer]) -> None:
    """Some of these are another route's fields."""
    for name, harmless in HARMLESS.items():
        value = None if name in route._declared_fields else body.get(name)
        # The types must match too: `logprobs: 0` asks for the chosen token's, and `logprobs: false` for none.
        if value is not None and not any(type(value) is type(each) and value == each for each in harmless):
            raise ApiError("unsupported_feature", f"`{name}` is not supported on this route. Leave it out.", name)
