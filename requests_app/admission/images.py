"""The parts of a message's content. Only a chat upstream takes files, audio and video.

The content of a message that has one of those is a list of parts. Any other message's is one text. A part is a text,
or a dict with one of `KINDS` as a key. Under `carried`, a dict has the caller's fields that Reins does not read.
"""

import re
from collections.abc import Callable
from typing import Any

from requests_app.core.errors import ApiError
from requests_app.lifecycle.images import ADDRESS

Json = dict[str, Any]
Part = str | Json

# Each kind of part that is not text, as the chat route names it: what it is, and the field that has its data.
KINDS = {
    "image_url": ("an image", "url"),
    "file": ("a file", "file_data"),
    "input_audio": ("audio", "data"),
    "audio_url": ("audio", "url"),
    "video_url": ("a video", "url"),
}
_URL = re.compile("https?://|data:", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]{1,200}")
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by the first letters of a file's base64


def as_url(image: str) -> str:
    """Ollama's images are bare base64, and a chat upstream must be told their type."""
    if image.startswith("data:") or ADDRESS.fullmatch(image):
        return image
    return f"data:image/{_IMAGE_TYPES.get(image[:4], 'png')};base64,{image}"


def text_part(text: str, carried: Json) -> Part:
    return {"text": text, "carried": carried} if carried else text


def media_part(kind: str, source: Json, carried: Json, param: str) -> Json:
    """An upstream might read a `file:` URL from its own disk, and a file's id from an account that all users share."""
    what, field = KINDS[kind]
    data = source.get(field)
    others = _BASE64 if field != "url" else ADDRESS if kind == "image_url" else _URL
    if not (isinstance(data, str) and (_URL.match(data) or others.fullmatch(data[:200]))):
        raise ApiError("unsupported_feature", f"`{param}` must give {what} as an http, https or data URL.", param)
    if source.get("file_id"):
        raise ApiError("unsupported_feature", f"`{param}` must give {what} itself, and no `file_id`.", param)
    part = {kind: {name: value for name, value in source.items() if value is not None}, "param": param}
    return part | {"carried": carried} if carried else part


def kind_of(part: Part) -> str | None:
    """The kind of media that a content part has, or None for a text."""
    return None if isinstance(part, str) else next((kind for kind in KINDS if kind in part), None)


def text_of(part: Part) -> str:
    return part if isinstance(part, str) else part["text"]


def content_fields(parts: list[Part], join: Callable[[list[str]], str]) -> Json:
    """A message's `content`. If that does not tell all about the texts that it joins, `carried_parts` has them."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"content": parts[0]}
    if any(map(kind_of, parts)):
        return {"content": parts}
    return {"content": join(list(map(text_of, parts)))} | ({"carried_parts": parts} if parts else {})


def without_plain_parts(messages: list[Json]) -> list[Json]:
    """Texts go upstream joined, which every server takes, unless a part of some message has more than its text.

    A client moves its cache marks at each turn, so texts that were joined whenever unmarked would miss the cache.
    """
    if all(isinstance(part, str) for message in messages for part in message.get("carried_parts", ())):
        for message in messages:
            message.pop("carried_parts", None)
    return messages
