"""Turns the forms in which a script gives its prompts into the fields of bodies."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any


def listed(prompts: Any) -> list[Any]:
    """One prompt, or any iterable of them, as a list. An iterable of numbers is one prompt, of token ids."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    found = as_list(prompts)
    return [found] if found and _is_token_ids(found) else found


def as_list(values: Any) -> list[Any]:
    """The items of an array or a tensor become Python's own values."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) else [values]


def conversations(messages: Iterable[Any]) -> list[Any]:
    """One conversation, or any iterable of them, as a list."""
    if isinstance(messages, str | Mapping):
        raise TypeError('`messages` must be like [{"role": "user", "content": "Hello"}], or a list of such lists.')
    found = list(messages)
    return [found] if found and isinstance(found[0], Mapping) else found


def prompt_fields(prompt: Any, name: str) -> dict[str, Any]:
    """`name` is the body's field for the prompt. A body could hold several prompts there, so the form is checked."""
    fields = {}
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            hint = " Send images in a chat's messages." * ("multi_modal_data" in unknown)
            raise ValueError(f"A prompt may have `prompt` or `prompt_token_ids`, and not {unknown.pop()!r}.{hint}")
        fields = {"cache_salt": prompt["cache_salt"]} if "cache_salt" in prompt else {}
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not (isinstance(prompt, str) or _is_token_ids(prompt)):
        raise ValueError(f"A prompt must be a string or a list of token ids, not {prompt!r:.80}.")
    return fields | {name: prompt}


def chat_fields(messages: Any) -> dict[str, Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise ValueError(f"A conversation must be a list of messages, not {messages!r:.80}.")
    return {"messages": [_with_image_urls(message) for message in messages]}


def as_json(value: Any) -> Any:
    """What JSON is given in place of a value that it cannot write, such as an array or a tensor."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise ValueError(f"A value of the type {type(value).__name__} cannot be stored as JSON.")


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        hasattr(token, "__index__") and not _is_row(token) for token in value
    )


def _is_row(value: Any) -> bool:
    """Arrays and tensors have `__index__` whatever their shape."""
    return getattr(value, "ndim", 0) > 0


def _with_image_urls(message: Any) -> Any:
    """vLLM takes a Pillow image as the part `image_pil`."""
    if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list)):
        return message
    has_image = [isinstance(part, Mapping) and "image_pil" in part for part in parts]
    return {
        **message,
        "content": [_image_url(p["image_pil"]) if has else p for p, has in zip(parts, has_image, strict=True)],
    }


def _image_url(image: Any) -> dict[str, Any]:
    if not hasattr(image, "has_transparency_data"):
        raise ValueError(f"`image_pil` must be an image of Pillow's, not {image!r:.80}.")
    file = io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
