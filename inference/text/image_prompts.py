"""Puts images into a chat's prompt.

While a conversation is adapted and rendered, each image is a marker in its message's text. A marker is random, so a
caller's text that spells a model's own placeholder or image token takes no image's place.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from inference.interface.errors import PromptError
from inference.interface.images import GRID, ImageCard, PromptImage
from inference.text.image_files import ImageFile
from inference.text.image_layouts import Layout, lay_out
from inference.text.templates import ChatTemplate, Ending
from inference.text.tool_prompts import Message, Tool

_SLOT = f"image{secrets.token_hex(12)}x"  # The template writes this for any image, in place of its placeholder.
_MARKER = re.compile(f"{_SLOT}([0-9]+)x")


class ShownImage(NamedTuple):
    """A part of a message whose content is a list. Its other parts are texts."""

    file: ImageFile
    is_low_detail: bool = False


def with_markers(messages: list[Message]) -> tuple[list[Message], list[ShownImage]]:
    """Makes each content one text. Neighbouring texts are joined as they are in a message without images."""
    images: list[ShownImage] = []

    def pieces(parts: list[str | ShownImage]) -> Iterator[str]:
        for are_texts, run in groupby(parts, lambda part: isinstance(part, str)):
            own: list[Any] = list(run)
            if are_texts:
                yield "\n".join(own)
            else:
                yield from (_marker(number) for number, _ in enumerate(own, len(images)))
                images.extend(own)

    marked = [m | {"content": "".join(pieces(m["content"]))} if isinstance(m["content"], list) else m for m in messages]
    return marked, images


def _marker(number: int | str) -> str:
    return f"{_SLOT}{number}x"


@dataclass(frozen=True, eq=False)
class ImageTemplate(ChatTemplate):
    """Takes messages that have markers, and renders a text that has each where the template puts its image."""

    around: tuple[str, str]  # what the model's own template writes on both sides of its placeholder

    @classmethod
    def of(cls, template: ChatTemplate, card: ImageCard) -> "ImageTemplate":
        special = {name: _SLOT if text == card.placeholder else text for name, text in template.special_tokens.items()}
        around = (card.opener, card.closer) if card.layout == GRID else ("", "")
        return cls(template.source.replace(card.placeholder, _SLOT), special, around)

    def render(
        self, messages: list[Message], tools: list[Tool], variables: dict[str, Any], ending: Ending = "reply"
    ) -> str:
        """Many templates take no image in a tool's result, and some none at all. There, an image stays in the text."""
        numbers = [number for message in messages for number in _MARKER.findall(_text_of(message))]
        for roles in (("user", "tool"), ("user",), ()) if numbers else ((),):
            shaped = [self._shaped(message, message["role"] in roles) for message in messages]
            try:
                first, *others = super().render(shaped, tools, variables, ending).split(_SLOT)
            except Exception:  # a template is the model's own program, and can fail in any way
                if not roles:
                    raise
                continue
            if len(others) == len(numbers):
                return first + "".join(_marker(number) + text for number, text in zip(numbers, others, strict=True))
        raise ValueError("it does not write each image once")

    def _shaped(self, message: Message, has_parts: bool) -> Message:
        first, *others = _MARKER.split(_text_of(message))[::2]
        if not others:
            return message
        if not has_parts:
            text = _SLOT.join(self.around).join([first, *others])
            return message | {"content": text if isinstance(message["content"], str) else [_text_part(text)]}
        parts = [_text_part(first), *(part for text in others for part in ({"type": "image"}, _text_part(text)))]
        return message | {"content": [part for part in parts if part.get("text") != ""]}


def _text_of(message: Message) -> str:
    """The conversation has been adapted, so a content that is a list has one text."""
    content = message["content"] or ""
    return content if isinstance(content, str) else content[0]["text"]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class ChatPrompt:
    """A rendered chat. Its `text` has a single token for each run of an image's, until `expand` repeats those."""

    def __init__(self, rendered: str, images: list[ShownImage], card: ImageCard | None, token: int | None) -> None:
        """`token` is the id of the card's."""
        self.text, self._card, self._token = rendered, card, token
        # Each image, with how many such tokens the text before it has as well.
        self._images: list[tuple[ShownImage, Layout, int]] = []
        if not (card and images):
            return
        pieces = _MARKER.split(rendered)
        if sorted(map(int, pieces[1::2])) != list(range(len(images))):
            raise PromptError("The model's chat template would leave some of these images out.")
        for at in range(1, len(pieces), 2):
            image = images[int(pieces[at])]
            layout = lay_out(card, image.file.width, image.file.height, image.is_low_detail)
            self._images.append((image, layout, pieces[at - 1].count(card.token)))
            pieces[at] = layout.text
        self.text = "".join(pieces)

    def expand(self, ids: list[int]) -> tuple[list[int], list[PromptImage]]:
        """Takes the tokens of `text`, and returns the prompt and the places of its images."""
        if not (self._card and self._images):
            return ids, []
        places = [at for at, token in enumerate(ids) if token == self._token]
        if len(places) != self.text.count(self._card.token):
            raise PromptError(f"The model's tokenizer does not keep {self._card.token} as one token.")
        prompt, placed, taken, remaining = list[int](), [], 0, iter(places)
        for image, layout, others in self._images:
            for _ in range(others):
                next(remaining)
            runs = []
            for length, at in zip(layout.runs, remaining, strict=False):
                prompt += ids[taken:at]
                runs.append((len(prompt), len(prompt) + length))
                prompt += [ids[at]] * length
                taken = at + 1
            placed.append(
                PromptImage(image.file.digest, image.is_low_detail, runs, layout.columns, self._card.is_bidirectional)
            )
        if taken == len(ids):
            raise PromptError("The prompt may not end with an image.")
        return prompt + ids[taken:], placed
