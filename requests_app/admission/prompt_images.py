"""Reads the images of a chat for a model of Reins' own engine. It looks only at each file's header."""

import binascii
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError
from inference.text import image_files
from inference.text.image_files import ImageFile
from inference.text.image_prompts import ShownImage
from requests_app.admission.fetching import EMPTY, Fetched, Unfetched, Wanted, is_remote, stored_image
from requests_app.admission.images import KINDS, Json, Part, as_url, kind_of, text_of
from requests_app.admission.requests import GenerationRequest
from requests_app.auth.callers import Caller
from requests_app.core import json_text, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import images

DETAILS = ("auto", "low", "high", "original")
_SMALLEST = ImageFile("0" * 64, "image/png", 28, 28, 0)  # stands in for one that has yet to be fetched


@dataclass
class ChatImages:
    messages: list[Json]  # in which each content that is a list has texts and ShownImages
    files: dict[str, ImageFile] = field(default_factory=dict)  # by the URL that the caller gave

    def for_the_record(self, request: GenerationRequest) -> GenerationRequest:
        """The request with each image's address in place of its data, in all that will be stored."""
        addresses = {
            url: images.PATH + file.digest + f"?from={url}" * is_remote(url)
            for url, file in self.files.items()
            if not images.ADDRESS.fullmatch(url)
        }
        if not addresses:
            return request
        context, passage = replace(request.context, body=_replaced(request.context.body, addresses)), request.passage
        if passage:
            text = json_text.dumps(_replaced(json_text.loads(passage.text), addresses))
            passage = passage._replace(text=text, messages=_replaced(passage.messages, addresses))
        return replace(
            request, context=context, passage=passage, conversation=_replaced(request.conversation, addresses)
        )


def read_images(messages: list[Json], card: ModelCard, caller: Caller, fetched: Fetched) -> ChatImages:
    """Raises Unfetched if one has a URL that `fetched` lacks."""
    if not (parts := list(_image_parts(messages, card))):
        return ChatImages(messages)
    if len(parts) > limits.IMAGES:
        rule = f"A request may have at most {limits.IMAGES} images, and this one has {len(parts)}."
        raise ApiError("invalid_value", rule, parts[limits.IMAGES]["param"])
    params = {part["image_url"]["url"]: part["param"] for part in reversed(parts)}
    if wanted := [url for url in reversed(params) if is_remote(url) and url not in fetched]:
        raise Unfetched({url: Wanted("image_url", params[url]) for url in wanted})
    stored = images.find([found[1] for url in params if (found := images.ADDRESS.fullmatch(url))], caller)
    files = {url: _read(url, fetched, stored, params[url]) for url in reversed(params)}

    def shown(part: Part) -> str | ShownImage:
        if isinstance(part, str) or not kind_of(part):
            return text_of(part)
        if (detail := part["image_url"].get("detail", "auto")) not in DETAILS:
            raise invalid(part["param"], f"must have a `detail` of auto, low or high, not {quoted(detail)}")
        return ShownImage(files[part["image_url"]["url"]], detail == "low")

    own = [m | {"content": list(map(shown, m["content"]))} if isinstance(m["content"], list) else m for m in messages]
    return ChatImages(own, files)


def _image_parts(messages: list[Json], card: ModelCard) -> Iterator[Json]:
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if (kind := kind_of(part)) == "image_url" and card.images:
                yield part
            elif kind:
                supported = "only text and images are" if card.images else "only text is"
                refusal = f"`{part['param']}` is {KINDS[kind][0]}; {supported} supported by this model."
                raise ApiError("unsupported_feature", refusal, part["param"])


def _read(url: str, fetched: Fetched, stored: dict[str, ImageFile], param: str) -> ImageFile:
    if images.ADDRESS.fullmatch(url):
        return stored_image(url, stored, param)
    if fetched.get(url) == EMPTY:
        return _SMALLEST
    header, _, encoded = fetched.get(url, url).partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise PromptError("must be in base64, as in data:image/png;base64,…")
        if len(data := binascii.a2b_base64(encoded + "==")) > limits.IMAGE_BYTES:
            raise PromptError(f"has {len(data)} bytes, and the limit is {limits.IMAGE_BYTES} bytes. Compress it")
        return image_files.inspect(data, limits.IMAGE_PIXELS)
    except (PromptError, ValueError) as error:
        cause = error if isinstance(error, PromptError) else "is not valid base64"
        raise ApiError("invalid_value", f"`{param}`: the image {cause}.", param) from None


def _replaced(value: Any, addresses: dict[str, str], name: str = "") -> Any:
    """`name` is that of the field which has the value."""
    if isinstance(value, list):
        return [_replaced(each, addresses, name) for each in value]
    if isinstance(value, str):
        return addresses.get(as_url(value) if name == "images" else value, value) if name in images.FIELDS else value
    if not isinstance(value, dict):
        return value
    if name == "source" and (address := addresses.get(f"data:{value.get('media_type')};base64,{value.get('data')}")):
        return {"type": "url", "url": address}  # Anthropic's form
    return {own: _replaced(each, addresses, own) for own, each in value.items()}
